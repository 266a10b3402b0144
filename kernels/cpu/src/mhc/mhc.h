// What the kernels of mHC share. A token x is n streams of D numbers, and its mix is phi·(x ⊙ gamma).
#pragma once

#include "gemm/gemm.h"
#include "gemm/row_products.h"

namespace hmops {

constexpr Index kMaxStreams = 16;

// The n streams of a token from `column` on, and then any others: up to a block's output, and the tangents of all.
class Streams {
 public:
  explicit Streams(DType dtype) : dtype_(dtype) {}
  Streams(const Tensor& x, Index token, Index n, Index column = 0) : dtype_(x.dtype) { append(x, token, n, column); }
  Streams& append(const Tensor& x, Index token, Index n, Index column = 0) {
    for (Index i = 0; i < n; ++i) starts_[count_++] = x.address(token, i * (x.size[1] / n) + column);
    return *this;
  }
  operator RowList() const { return {dtype_, starts_, count_}; }

 private:
  DType dtype_;
  Index count_ = 0;
  void* starts_[2 * (kMaxStreams + 1)];
};

// The rows of phi are the branches pre, post and res, of n, n and n² rows. The head has only the first.
struct Branches {
  Branches(const Tensor& branch_alpha, const Tensor& branch_beta, Index n)
      : n(n), rows(branch_beta.size[0]), alpha(rows), beta(rows) {
    float alphas[3];
    widen_rows(branch_alpha, 0, branch_alpha.size[0], alphas);
    for (Index row = 0; row < rows; ++row) alpha[row] = alphas[branch_of(row)];
    widen_rows(branch_beta, 0, rows, beta);
  }

  Index branch_of(Index row) const { return std::min<Index>(row / n, 2); }

  // α·v + β for each row of `tokens` tokens, where v is mix·inv_rms.
  void compute_logits(const float* mix, const float* inv_rms, Index tokens, float* logits) const {
    for (Index t = 0; t < tokens; ++t, mix += rows, logits += rows) {
      for (Index row = 0; row < rows; ++row) logits[row] = alpha[row] * (mix[row] * inv_rms[t]) + beta[row];
    }
  }

  Index n, rows;
  Buffer<float> alpha, beta;  // one for each row
};

// A float32 matrix of phi's shape, cut into chunks of columns that each fit in the second cache. Left whole, its rows
// would lie a power of two apart and compete for the same few places there.
class Chunked {
 public:
  static constexpr Index kMostColumns = 1024;

  // Chunks of about `floats` numbers.
  Chunked(Index rows, Index width, Index floats)
      : rows(rows),
        width(width),
        columns(columns_of_chunk(floats / rows, width)),
        step(packed_step(columns)),
        data_(chunks() * rows * step) {}

  Index chunks() const { return ceil_div(width, columns); }
  Index columns_in(Index chunk) const { return std::min(columns, width - chunk * columns); }
  Rows<float> operator[](Index chunk) const { return {data_ + chunk * rows * step, step}; }

  const Index rows, width, columns, step;

 private:
  static Index columns_of_chunk(Index wish, Index width) {
    constexpr Index kUnit = 32;  // the unit is whole vectors and panels on every instruction set
    const Index most = std::clamp(wish / kUnit * kUnit, kUnit, kMostColumns);
    return round_up(ceil_div(width, ceil_div(width, most)), kUnit);
  }

  Buffer<float> data_;
};

// phi ⊙ gamma, with zeros past the last column.
inline Chunked folded(const Tensor& phi, const Tensor& gamma, Index floats_of_chunk) {
  Chunked result(phi.size[0], phi.size[1], floats_of_chunk);
  parallel_for(result.chunks(), result.rows * result.columns, [&](Index begin, Index end) {
    alignas(64) float spare[Chunked::kMostColumns];
    for (Index chunk = begin; chunk < end; ++chunk) {
      const Index first = chunk * result.columns, count = result.columns_in(chunk);
      pack(matrix_of(phi, 0, 1).column_range(first, first + count), result[chunk], result.columns);
      if (!gamma) continue;
      const float* scales = widened(gamma, gamma.offset(first), gamma.stride[0], count, spare);
      for (Index row = 0; row < result.rows; ++row) {
        float* const values = result[chunk][row];
        for (Index i = 0; i < count; ++i) values[i] *= scales[i];
      }
    }
  });
  return result;
}

// A few panels at a time, so that they stay in the first cache for all the rows.
inline void multiply_by_panels(PackedProduct product, Rows<float> target, Prefetcher& prefetcher) {
  const Index width = std::max(kPanel, kResident / product.depth / kPanel * kPanel);
  for_pieces(0, product.columns, width, [&](Index column, Index count) {
    multiply({product.rows, product.depth, count, product.a, product.b.from(0, column), product.start.from(0, column)},
             target.from(0, column), prefetcher);
  });
}

}  // namespace hmops
