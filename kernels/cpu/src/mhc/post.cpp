// out[j] = h_post[j]·x + Σᵢ h_res[i, j]·residual[i]. With x as one more stream, that is an n+1 by n mixing matrix.
//
// The tangent of either direction is a sum of two such terms, each with some of the operands replaced by their
// tangents.
#include "mhc/mhc.h"

namespace hmops {
namespace {

constexpr Index kMostWeights = (kMaxStreams + 1) * kMaxStreams;
constexpr Index kChunk = 1024;  // the backward reads d_y twice, the second time from the cache

struct Term {
  const Tensor &x, &residual, &h_post, &h_res, &d_y;

  void read_weights(Index token, float* weights) const {
    widen_rows(h_res, token, token + 1, weights);
    widen_rows(h_post, token, token + 1, weights + h_res.size[1] * h_res.size[2]);
  }
};

template <int Count>
void forward(const Term (&terms)[Count], const Output& y) {
  const Index n = terms[0].h_post.size[1], width = terms[0].x.size[1];
  parallel_for(y.size[0], Count * (n + 1) * n * width, [&](Index begin, Index end) {
    for (Index token = begin; token < end; ++token) {
      float weights[Count * kMostWeights];
      Streams inputs(y.dtype);
      for (int k = 0; k < Count; ++k) {
        terms[k].read_weights(token, weights + k * (n + 1) * n);
        inputs.append(terms[k].residual, token, n).append(terms[k].x, token, 1);
      }
      mix_rows(inputs, weights, Streams(y, token, n), width);
    }
  });
}

template <int Count>
void backward(const Term (&terms)[Count], const Output& d_x, const Output& d_residual, const Output& d_h_post,
              const Output& d_h_res) {
  const Tensor& x = terms[0].x;
  const Index n = terms[0].h_post.size[1], width = x.size[1];
  const Index first = d_residual ? 0 : n, count = (d_x ? n + 1 : n) - first;  // of the streams that want a gradient
  parallel_for(x.size[0], 2 * Count * (n + 1) * n * width, [&](Index begin, Index end) {
    for (Index token = begin; token < end; ++token) {
      float weights[kMostWeights], transposed[Count * kMostWeights], d_weights[kMostWeights];
      for (int k = 0; k < Count; ++k) {
        terms[k].read_weights(token, weights);
        for (Index j = 0; j < n; ++j) {
          for (Index i = 0; i < count; ++i) transposed[(k * n + j) * count + i] = weights[(first + i) * n + j];
        }
      }
      std::fill_n(d_weights, (n + 1) * n, 0.0f);
      for_pieces(0, width, kChunk, [&](Index column, Index length) {
        Streams seeds(x.dtype), gradients(x.dtype);
        for (const Term& term : terms) {
          seeds.append(term.d_y, token, n, column);
          if (!d_h_post && !d_h_res) continue;
          add_dots(Streams(term.residual, token, n, column).append(term.x, token, 1, column),
                   Streams(term.d_y, token, n, column), length, d_weights);
        }
        if (d_residual) gradients.append(d_residual, token, n, column);
        if (d_x) gradients.append(d_x, token, 1, column);
        if (count > 0) mix_rows(seeds, transposed, gradients, length);
      });
      if (d_h_res) narrow(d_weights, n * n, d_h_res, d_h_res.offset(token));
      if (d_h_post) narrow(d_weights + n * n, n, d_h_post, d_h_post.offset(token));
    }
  });
}

void mhc_post(const DenseRows& x, const DenseRows& residual, const Tensor& h_post, const Tensor& h_res,
              const Output& y) {
  forward<1>({{x, residual, h_post, h_res, {}}}, y);
}
HMOPS_EXPORT(mhc_post);

void mhc_post_jvp(const DenseRows& x, const DenseRows& residual, const Tensor& h_post, const Tensor& h_res,
                  const DenseRows& t_x, const DenseRows& t_residual, const Tensor& t_h_post, const Tensor& t_h_res,
                  const Output& t_y) {
  if (t_y) forward<2>({{t_x, t_residual, h_post, h_res, {}}, {x, residual, t_h_post, t_h_res, {}}}, t_y);
}
HMOPS_EXPORT(mhc_post_jvp);

void mhc_post_backward(const DenseRows& d_y, const DenseRows& x, const DenseRows& residual, const Tensor& h_post,
                       const Tensor& h_res, const Output& d_x, const Output& d_residual, const Output& d_h_post,
                       const Output& d_h_res) {
  backward<1>({{x, residual, h_post, h_res, d_y}}, d_x, d_residual, d_h_post, d_h_res);
}
HMOPS_EXPORT(mhc_post_backward);

void mhc_post_hvp(const DenseRows& t_d_y, const DenseRows& x, const DenseRows& residual, const Tensor& h_post,
                  const Tensor& h_res, const DenseRows& d_y, const DenseRows& t_x, const DenseRows& t_residual,
                  const Tensor& t_h_post, const Tensor& t_h_res, const Output& t_d_x, const Output& t_d_residual,
                  const Output& t_d_h_post, const Output& t_d_h_res) {
  const Term curved{t_x, t_residual, t_h_post, t_h_res, d_y};
  if (!t_d_y) return backward<1>({curved}, t_d_x, t_d_residual, t_d_h_post, t_d_h_res);
  backward<2>({curved, {x, residual, h_post, h_res, t_d_y}}, t_d_x, t_d_residual, t_d_h_post, t_d_h_res);
}
HMOPS_EXPORT(mhc_post_hvp);

}  // namespace
}  // namespace hmops
