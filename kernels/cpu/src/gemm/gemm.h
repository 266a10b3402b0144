// Matrix products of any strides and floating-point dtypes, summed in float32 and rounded once.
#pragma once

#include "gemm/coded.h"
#include "gemm/matrix.h"

namespace hmops {

// c = a·b + bias, or c += a·b. With no depth, a·b is zero.
struct Product {
  Matrix a, b, c;
  Matrix bias = {};          // one row, or none
  bool accumulates = false;  // needs no bias
  CodedMatrix coded_b = {};  // in the place of b, for a product with some depth
};

// Runs the products on every thread. Their bits do not depend on the number of threads.
void multiply(std::vector<Product> products);

// Below is the inner part, for kernels that pack their own operands.

// A tile of sums fills the registers: 12 of 16 or 32 on x86, and 24 of 32 on NEON.
constexpr int kTileRows = 6, kTileVectors = kLanes == 4 && kRegisters == 32 ? 4 : 2;
constexpr Index kPanel = kTileVectors * kLanes;  // a tile's columns
// Floats of b that the first cache keeps while a streams through it.
constexpr Index kResident = 4096;

// start + a·b in float32. Keep depth·columns near kResident or below.
template <class B>
struct InnerProduct {
  Index rows, depth, columns;  // the columns are whole panels
  Rows<float> a;
  Rows<B> b;
  Rows<float> start = {};  // none for zero; it may be the target

  InnerProduct row_range(Index begin, Index end) const {
    return {end - begin, depth, columns, a.from(begin, 0), b, start.from(begin, 0)};
  }

  // How often multiplying it calls Prefetcher::step.
  static constexpr Index kDepthOfStep = 4;
  Index steps(Index panel = kPanel) const {
    return ceil_div(rows, kTileRows) * ceil_div(columns, panel) * (depth / kDepthOfStep);
  }
};
using PackedProduct = InnerProduct<float>;

// On the calling thread. T is float, BFloat16 or Float16.
template <class T>
void multiply(const PackedProduct& product, Rows<T> target, Prefetcher& prefetcher);

}  // namespace hmops
