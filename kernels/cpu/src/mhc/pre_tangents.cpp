// The passes over x that the tangents of mhc_pre and mhc_head need, beside the projection in pre.cpp. Each is a method
// of Projection in reference/mhc_tangents.py, which does the small work between them.
#include "gemm/gemm.h"
#include "mhc/mhc.h"

namespace hmops {
namespace {

constexpr Index kBlock = 4 * kTileRows;     // tokens that share one pass over the weights
constexpr Index kFloatsOfChunk = 24 << 10;  // of the weights

// `gates` is [tokens, 2n]: t_pre for x, then pre for t_x.
void mhc_collapse_tangent(const DenseRows& x, const DenseRows& t_x, const DenseRows& gates, const Output& t_y) {
  const Index n = gates.size[1] / 2;
  parallel_for(x.size[0], 2 * x.size[1], [&](Index begin, Index end) {
    for (Index token = begin; token < end; ++token) {
      mix_rows(Streams(x, token, n).append(t_x, token, n), gates.at<float>(token), Streams(t_y, token, 1), t_y.size[1]);
    }
  });
}
HMOPS_EXPORT(mhc_collapse_tangent);

// `dots` is [tokens, 2, 2, n]: d_y and t_d_y, each with the streams of x and of t_x.
void mhc_stream_dots(const DenseRows& d_y, const DenseRows& t_d_y, const DenseRows& x, const DenseRows& t_x,
                     const Output& dots) {
  const Index n = dots.size[3];
  parallel_for(x.size[0], 4 * x.size[1], [&](Index begin, Index end) {
    for (Index token = begin; token < end; ++token) {
      std::fill_n(dots.at<float>(token), 4 * n, 0.0f);
      add_dots(Streams(d_y, token, 1).append(t_d_y, token, 1), Streams(x, token, n).append(t_x, token, n), d_y.size[1],
               dots.at<float>(token));
    }
  });
}
HMOPS_EXPORT(mhc_stream_dots);

// t_d_x = mixes·weights − inv_rms·(t_pull·x + pull·t_x) + t_pre·d_y + pre·t_d_y + t_d_residual.
// `factors` is [tokens, 2n + 3]: t_pre, pre, t_pull, pull and inv_rms.
void mhc_input_gradient_tangent(const DenseRows& mixes, const Tensor& weights, const DenseRows& factors,
                                const DenseRows& x, const DenseRows& t_x, const DenseRows& d_y, const DenseRows& t_d_y,
                                const DenseRows& t_d_residual, const Output& t_d_x) {
  const Chunked packed = folded(weights, {}, kFloatsOfChunk);
  const Index depth = d_y.size[1], n = x.size[1] / depth;
  const auto write = [&](auto type, Index token, const float* projected) {
    using T = decltype(type);
    const float* own = factors.at<float>(token);
    const float t_pull = -own[2 * n], pull = -own[2 * n + 1], inv_rms = own[2 * n + 2];
    for (Index stream = 0, column = 0; stream < n; ++stream, column += depth, projected += depth) {
      const float t_pre = own[stream], pre = own[n + stream];
      const T *value = x.at<T>(token, column), *tangent = t_x.at<T>(token, column);
      const T *seed = d_y.at<T>(token), *t_seed = t_d_y.at<T>(token);
      const T* passed = t_d_residual ? t_d_residual.at<T>(token, column) : nullptr;
      store_each(t_d_x.at<T>(token, column), depth, [=](Index i, auto lanes) HMOPS_INLINE_LAMBDA {
        Vec sum = fma(t_pull, load(value + i, lanes) * inv_rms, load(projected + i, lanes));
        sum = fma(pull, load(tangent + i, lanes) * inv_rms, sum);
        sum = fma(t_pre, load(seed + i, lanes), fma(pre, load(t_seed + i, lanes), sum));
        return passed ? sum + load(passed + i, lanes) : sum;
      });
    }
  };
  parallel_for(x.size[0], (packed.rows + 8) * x.size[1], kTileRows, [&](Index begin, Index end) {
    // Whole rows, so that the five operands are then read in long runs.
    const Index step = packed_step(packed.chunks() * packed.columns);
    const Buffer<float> projected(std::min(kBlock, end - begin) * step);
    Prefetcher none;
    for_pieces(begin, end, kBlock, [&](Index first, Index tokens) {
      for (Index chunk = 0; chunk < packed.chunks(); ++chunk) {
        const Rows<float> left{mixes.at<float>(first), mixes.stride[0]},
            target{projected + chunk * packed.columns, step};
        multiply_by_panels({tokens, packed.rows, packed.columns, left, packed[chunk]}, target, none);
      }
      dispatch(x.dtype, [&](auto type) {
        for (Index t = 0; t < tokens; ++t) write(type, first + t, projected + t * step);
      });
    });
  });
}
HMOPS_EXPORT(mhc_input_gradient_tangent);

void mhc_over_tokens(const Tensor& d_mix, const Tensor& x, const Output& d_weight) {
  multiply({{matrix_of(d_mix, 1, 0), matrix_of(x, 0, 1), matrix_of(d_weight, 0, 1)}});
}
HMOPS_EXPORT(mhc_over_tokens);

}  // namespace
}  // namespace hmops
