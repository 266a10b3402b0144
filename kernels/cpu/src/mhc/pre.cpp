// The forward of mhc_pre and mhc_head. A block of tokens is read from memory once, to be projected, and is still in the
// last cache when its streams are collapsed.
#include "mhc/mhc.h"

namespace hmops {
namespace {

constexpr Index kFloatsOfChunk = 24 << 10;
constexpr Index kBlock = 32;  // tokens that share one pass over phi
constexpr Index kGroup = 4;   // tokens whose chunks stay in the first cache while phi's streams past

// Copies `count` elements as float32, padded with zeros to whole vectors, and gives the sum of their squares.
template <class T>
float widen_and_square(const T* from, Index count, float* to) {
  constexpr int kChains = 4;
  Vec sums[kChains] = {};
  const auto take = [&](Vec x, Index i, Vec& sum) HMOPS_INLINE_LAMBDA {
    store(to + i, x);
    sum = fma(x, x, sum);
  };
  Index i = 0;
  for (; i + kChains * kLanes <= count; i += kChains * kLanes) {
    unrolled<kChains>([&](int v) HMOPS_INLINE_LAMBDA { take(load(from + i + v * kLanes), i + v * kLanes, sums[v]); });
  }
  for_vectors(count - i, [&](Index j, auto lanes) { take(load(from + i + j, lanes), i + j, sums[0]); });
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

class Projector {
 public:
  Projector(const DenseRows& x, const Chunked& phi)
      : x_(x), phi_(phi), wide_(kGroup * phi.step), dots_(kBlock * phi.rows), phi_rows_(phi.rows) {}

  // Gives mix [tokens, rows] and the sums of squares of a block.
  void project(Index first, Index tokens, float* mix, double* squares) {
    const Index rows = phi_.rows;
    std::fill_n(dots_.get(), tokens * rows, 0.0f);
    std::fill_n(squares, tokens, 0.0);
    for (Index chunk = 0; chunk < phi_.chunks(); ++chunk) {
      for (Index row = 0; row < rows; ++row) phi_rows_[row] = phi_[chunk][row];
      for_pieces(0, tokens, kGroup, [&](Index t, Index count) {
        const bool is_last = t + count == tokens;
        const Matrix next = is_last ? group(first, chunk + 1) : group(first + t + count, chunk);
        add_group(first + t, count, chunk, next, dots_ + t * rows, squares + t);
      });
    }
    for_pieces(0, tokens, kGroup, [&](Index t, Index count) {
      for (Index i = 0; i < count; ++i) {
        for (Index row = 0; row < rows; ++row) mix[(t + i) * rows + row] = dots_[t * rows + row * count + i];
      }
    });
  }

 private:
  Matrix group(Index token, Index chunk) const {
    return chunk < phi_.chunks() ? matrix_of(x_, 0, 1).block(token, chunk * phi_.columns, kGroup, phi_.columns)
                                 : Matrix{};
  }

  // `dots` is [rows, count].
  void add_group(Index first, Index count, Index chunk, const Matrix& next, float* dots, double* squares) {
    const Index columns = phi_.columns_in(chunk);
    void* tokens[kGroup];
    dispatch(x_.dtype, [&](auto type) {
      for (Index i = 0; i < count; ++i) {
        tokens[i] = wide_ + i * phi_.step;
        squares[i] +=
            widen_and_square(x_.at<decltype(type)>(first + i, chunk * phi_.columns), columns, wide_ + i * phi_.step);
      }
    });
    Prefetcher prefetcher(next, {}, steps_of_dots(phi_.rows, count, columns));
    add_dots({DType::Float32, phi_rows_.data(), phi_.rows}, {DType::Float32, tokens, count}, round_up(columns, kLanes),
             dots, &prefetcher);
  }

  const DenseRows& x_;
  const Chunked& phi_;
  Buffer<float> wide_, dots_;
  std::vector<void*> phi_rows_;
};

// The head has no h_post and no res_logits.
void mhc_pre(const DenseRows& x, const Tensor& phi, const Tensor& branch_alpha, const Tensor& branch_beta,
             const Tensor& gamma, Index n, double norm_eps, float hc_eps, const Output& y, const Output& h_post,
             const Output& res_logits, const Output& mix, const Output& inv_rms) {
  const Branches branches(branch_alpha, branch_beta, n);
  const Chunked weights = folded(phi, gamma, kFloatsOfChunk);
  const Index rows = branches.rows, width = x.size[1];
  parallel_for(x.size[0], (rows + 4) * width, kGroup, [&](Index begin, Index end) {
    Projector projector(x, weights);
    const Buffer<float> logits(kBlock * rows), gates(round_up(kBlock * rows, kLanes));
    for_pieces(begin, end, kBlock, [&](Index first, Index tokens) {
      double squares[kBlock];
      float* const scales = inv_rms.at<float>(first);
      projector.project(first, tokens, mix.at<float>(first), squares);
      for (Index t = 0; t < tokens; ++t)
        scales[t] = static_cast<float>(1 / __builtin_sqrt(squares[t] / width + norm_eps));
      branches.compute_logits(mix.at<float>(first), scales, tokens, logits);
      for_vectors(tokens * rows, [&](Index i, auto lanes) { store(gates + i, sigmoid(load(logits + i, lanes))); });

      for (Index t = 0; t < tokens; ++t) {
        float* const pre = gates + t * rows;
        for (Index i = 0; i < n; ++i) pre[i] += hc_eps;
        mix_rows(Streams(x, first + t, n), pre, Streams(y, first + t, 1), width / n);
        if (!h_post) continue;
        for (Index i = 0; i < n; ++i) *h_post.at<float>(first + t, i) = 2 * pre[n + i];
        std::copy_n(logits + t * rows + 2 * n, n * n, res_logits.at<float>(first + t));
      }
    });
  });
}
HMOPS_EXPORT_SAMPLED(mhc_pre, 2);

// The tangent of mix = weight·x, and x·t_x, from which that of inv_rms follows.
void mhc_project_tangent(const DenseRows& x, const DenseRows& t_x, const Tensor& weight, const Tensor& t_weight,
                         const Output& t_mix, const Output& overlap) {
  const Chunked weights = folded(weight, {}, kFloatsOfChunk), t_weights = folded(t_weight, {}, kFloatsOfChunk);
  const Index rows = weights.rows, width = x.size[1];
  parallel_for(x.size[0], 2 * (rows + 4) * width, kGroup, [&](Index begin, Index end) {
    Projector of_tangent(t_x, weights), by_tangent(x, t_weights);
    const Buffer<float> other(kBlock * rows);
    for_pieces(begin, end, kBlock, [&](Index first, Index tokens) {
      double squares[kBlock];
      float* const sums = t_mix.at<float>(first);
      of_tangent.project(first, tokens, sums, squares);
      by_tangent.project(first, tokens, other, squares);
      for (Index i = 0; i < tokens * rows; ++i) sums[i] += other[i];
      for (Index token = first; token < first + tokens; ++token) {
        *overlap.at<float>(token) = 0;
        add_dots(Streams(x, token, 1), Streams(t_x, token, 1), width, overlap.at<float>(token));
      }
    });
  });
}
HMOPS_EXPORT(mhc_project_tangent);

}  // namespace
}  // namespace hmops
