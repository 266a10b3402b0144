// Products with so few rows that packing b would cost as much as the sums. They read b in place, once.
#pragma once

#include "gemm/gemm.h"

namespace hmops {

// target = start + a·b, where a has `rows` packed rows. `start` and `target` have room for whole panels.
struct ThinProduct {
  Index rows;
  Rows<float> a;
  Matrix b;
  Rows<float> start, target;
};

// For a b whose rows are consecutive, and whole panels.
void multiply_by_rows(const ThinProduct& product, Prefetcher& prefetcher);

// For a b whose columns are consecutive. It does its own prefetching, and ends with the first columns of `next`.
void multiply_by_columns(const ThinProduct& product, const Matrix& next);

}  // namespace hmops
