// silu(gate)·up, where gate and up are the two halves of a row of x.
#include "kernel.h"

namespace hmops {
namespace {

constexpr double kCostOfElement = 16;

void swiglu(const DenseRows& x, std::optional<float> limit, const Output& y) {
  const Vec bound = splat(limit.value_or(kInfinity));
  const Index width = y.size[1];
  dispatch(x.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for(x.size[0], kCostOfElement * width, [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        const T *gates = x.at<T>(row), *ups = gates + width;
        store_each(y.at<T>(row), width, [=](Index i, auto lanes) HMOPS_INLINE_LAMBDA {
          const Vec gate = min(bound, load(gates + i, lanes)), up = max(-bound, min(bound, load(ups + i, lanes)));
          return gate * sigmoid(gate) * up;
        });
      }
    });
  });
}
HMOPS_EXPORT(swiglu);

void swiglu_backward(const DenseRows& d_y, const DenseRows& x, std::optional<float> limit, const Output& d_x) {
  if (!d_x) return;
  const Vec bound = splat(limit.value_or(kInfinity));
  const Index width = d_y.size[1];
  dispatch(x.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for(x.size[0], kCostOfElement * width, [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        const T *gates = x.at<T>(row), *ups = gates + width, *seeds = d_y.at<T>(row);
        T *d_gates = d_x.at<T>(row), *d_ups = d_gates + width;
        for_vectors(width, [=](Index i, auto lanes) {
          const Vec raw_gate = load(gates + i, lanes), raw_up = load(ups + i, lanes), seed = load(seeds + i, lanes);
          const Vec gate = min(bound, raw_gate), up = max(-bound, min(bound, raw_up));
          const auto [rising, falling] = sigmoids(gate);
          store(d_gates + i, raw_gate > bound ? Vec{} : seed * up * rising * fma(gate, falling, 1.0f), lanes);
          store(d_ups + i, abs(raw_up) > bound ? Vec{} : seed * (gate * rising), lanes);
        });
      }
    });
  });
}
HMOPS_EXPORT(swiglu_backward);

}  // namespace
}  // namespace hmops
