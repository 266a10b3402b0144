// out[j] = h_post[j]·x + Σᵢ h_res[i, j]·residual[i]. With x as one more stream, that is an n+1 by n mixing matrix.
#include "mhc/mhc.h"

namespace hmops {
namespace {

constexpr Index kMostWeights = (kMaxStreams + 1) * kMaxStreams;
constexpr Index kChunk = 1024;  // the backward reads d_y twice, the second time from the cache

void read_weights(const Tensor& h_post, const Tensor& h_res, Index token, float* weights) {
  widen_rows(h_res, token, token + 1, weights);
  widen_rows(h_post, token, token + 1, weights + h_res.size[1] * h_res.size[2]);
}

void mhc_post(const DenseRows& x, const DenseRows& residual, const Tensor& h_post, const Tensor& h_res,
              const Output& y) {
  const Index n = h_post.size[1], width = x.size[1];
  parallel_for(x.size[0], (n + 1) * n * width, [&](Index begin, Index end) {
    for (Index token = begin; token < end; ++token) {
      float weights[kMostWeights];
      read_weights(h_post, h_res, token, weights);
      Streams inputs(residual, token, n);
      inputs.append(x, token);
      mix_rows(inputs, weights, Streams(y, token, n), width);
    }
  });
}
HMOPS_EXPORT(mhc_post);

void mhc_post_backward(const DenseRows& d_y, const DenseRows& x, const DenseRows& residual, const Tensor& h_post,
                       const Tensor& h_res, const Output& d_x, const Output& d_residual, const Output& d_h_post,
                       const Output& d_h_res) {
  const Index n = h_post.size[1], width = x.size[1];
  const Index first = d_residual ? 0 : n, count = (d_x ? n + 1 : n) - first;  // of the streams that want a gradient
  parallel_for(x.size[0], 2 * (n + 1) * n * width, [&](Index begin, Index end) {
    for (Index token = begin; token < end; ++token) {
      float weights[kMostWeights], transposed[kMostWeights], d_weights[kMostWeights];
      read_weights(h_post, h_res, token, weights);
      for (Index j = 0; j < n; ++j) {
        for (Index i = 0; i < count; ++i) transposed[j * count + i] = weights[(first + i) * n + j];
      }
      std::fill_n(d_weights, (n + 1) * n, 0.0f);
      for_pieces(0, width, kChunk, [&](Index column, Index length) {
        const Streams seeds(d_y, token, n, column);
        if (d_h_post || d_h_res) {
          Streams inputs(residual, token, n, column);
          inputs.append(x, token, column);
          add_dots(inputs, seeds, length, d_weights);
        }
        if (count == 0) return;
        Streams gradients = d_residual ? Streams(d_residual, token, n, column) : Streams(d_x, token, 1, column);
        if (d_residual && d_x) gradients.append(d_x, token, column);
        mix_rows(seeds, transposed, gradients, length);
      });
      if (d_h_res) narrow(d_weights, n * n, d_h_res, d_h_res.offset(token));
      if (d_h_post) narrow(d_weights + n * n, n, d_h_post, d_h_post.offset(token));
    }
  });
}
HMOPS_EXPORT(mhc_post_backward);

}  // namespace
}  // namespace hmops
