// Products of a few long rows, read where they lie. With so few, packing them for a matrix product would not pay.
#pragma once

#include "gemm/matrix.h"

namespace hmops {

// Where each of `count` rows of consecutive elements starts.
struct RowList {
  DType dtype;
  void* const* starts;
  Index count;
};

// targets[j] = Σᵢ weights[i·targets.count + j]·sources[i], over `width` columns, summed in float32 and rounded once.
// The dtypes may differ only if there is a single target. With no sources the result is zero.
void mix_rows(RowList sources, const float* weights, RowList targets, Index width);

// dots[i·b.count + j] += a[i]·b[j] over `width` columns. The two lists have one dtype.
void add_dots(RowList a, RowList b, Index width, float* dots, Prefetcher* prefetcher = nullptr);

// How often add_dots calls Prefetcher::step.
Index steps_of_dots(Index a_rows, Index b_rows, Index width);

}  // namespace hmops
