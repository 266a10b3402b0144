// silu(gate)·up, where gate and up are the two halves of a row of x.
#include "kernel.h"

namespace hmops {
namespace {

constexpr Index kChunk = 1024;  // columns at a time, so that the widened copies stay in the first cache
constexpr double kCostOfElement = 16;

// Calls body(row, column, count, gate, up) on float32 pieces of the two halves.
template <class Body>
void for_halves(const Tensor& x, const Body& body) {
  const Index width = x.size[1] / 2, chunks = ceil_div(width, kChunk);
  parallel_for(x.size[0] * chunks, kCostOfElement * width / chunks, [&](Index begin, Index end) {
    alignas(64) float gate[kChunk], up[kChunk];
    for (Index task = begin; task < end; ++task) {
      const Index row = task / chunks, column = task % chunks * kChunk, count = std::min(kChunk, width - column);
      body(row, column, count, widened(x, x.offset(row, column), x.stride[1], count, gate),
           widened(x, x.offset(row, width + column), x.stride[1], count, up));
    }
  });
}

void swiglu(const Tensor& x, std::optional<float> limit, const Output& y) {
  const Vec bound = splat(limit.value_or(kInfinity));
  dispatch(x.dtype, [&](auto type) {
    for_halves(x, [&](Index row, Index column, Index count, const float* gates, const float* ups) {
      auto* to = y.at<decltype(type)>(row, column);
      for_vectors(count, [=](Index i, auto lanes) {
        const Vec gate = min(bound, load(gates + i, lanes)), up = max(-bound, min(bound, load(ups + i, lanes)));
        store(to + i, gate * sigmoid(gate) * up, lanes);
      });
    });
  });
}
HMOPS_EXPORT(swiglu);

void swiglu_backward(const Tensor& d_y, const Tensor& x, std::optional<float> limit, const Output& d_x) {
  if (!d_x) return;
  const Vec bound = splat(limit.value_or(kInfinity));
  dispatch(x.dtype, [&](auto type) {
    for_halves(x, [&](Index row, Index column, Index count, const float* gates, const float* ups) {
      alignas(64) float spare[kChunk];
      const float* seeds = widened(d_y, d_y.offset(row, column), d_y.stride[1], count, spare);
      auto *d_gates = d_x.at<decltype(type)>(row, column), *d_ups = d_gates + d_y.size[1];
      for_vectors(count, [=](Index i, auto lanes) {
        const Vec raw_gate = load(gates + i, lanes), raw_up = load(ups + i, lanes), seed = load(seeds + i, lanes);
        const Vec gate = min(bound, raw_gate), up = max(-bound, min(bound, raw_up));
        const auto [rising, falling] = sigmoids(gate);
        store(d_gates + i, raw_gate > bound ? Vec{} : seed * up * rising * fma(gate, falling, 1.0f), lanes);
        store(d_ups + i, abs(raw_up) > bound ? Vec{} : seed * (gate * rising), lanes);
      });
    });
  });
}
HMOPS_EXPORT(swiglu_backward);

}  // namespace
}  // namespace hmops
