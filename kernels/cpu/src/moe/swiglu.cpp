// silu(gate)·up, where gate and up are the two halves of a row of x.
#include "kernel.h"
#include "moe/sorted_rows.h"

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

// One vector of each half of a row.
class GateAndUp {
 public:
  HMOPS_INLINE GateAndUp(Vec raw_gate, Vec raw_up, Vec bound)
      : gate_(min(bound, raw_gate)),
        up_(max(-bound, min(bound, raw_up))),
        sigmoids_(sigmoids(gate_)),
        gate_is_clamped_(raw_gate > bound),
        up_is_clamped_(abs(raw_up) > bound) {}

  Vec activation() const { return silu() * up_; }
  Vec d_gate(Vec seed) const {
    return gate_is_clamped_ ? Vec{} : seed * up_ * sigmoids_.of_x * fma(gate_, sigmoids_.of_minus_x, 1.0f);
  }
  Vec d_up(Vec seed) const { return up_is_clamped_ ? Vec{} : seed * silu(); }

 private:
  Vec silu() const { return gate_ * sigmoids_.of_x; }

  Vec gate_, up_;
  Sigmoids sigmoids_;
  Mask gate_is_clamped_, up_is_clamped_;
};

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
          const GateAndUp halves(load(gates + i, lanes), load(ups + i, lanes), bound);
          const Vec seed = load(seeds + i, lanes);
          store(d_gates + i, halves.d_gate(seed), lanes);
          store(d_ups + i, halves.d_up(seed), lanes);
        });
      }
    });
  });
}
HMOPS_EXPORT(swiglu_backward);

// In each slot's row, with its weight w and a = swiglu(z): swiglu′(z)·(w·u), ⟨u, a⟩ and w·a. Any may be unwanted.
void moe_slot_gradients(const DenseRows& z, const DenseRows& u, const Tensor& probs, const Tensor& sorted_indices,
                        std::optional<float> limit, const Output& d_z, const Output& d_probs, const Output& weighted) {
  const std::vector<Index> slots = slots_of_rows(checked_rows("moe_slot_gradients", sorted_indices));
  const Vec bound = splat(limit.value_or(kInfinity));
  const Index width = z.size[1] / 2;
  const Buffer<float> weights(probs.numel()), dots(probs.numel());
  widen_rows(probs, 0, probs.size[0], weights);
  dispatch(z.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for(z.size[0], kCostOfElement * width, [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        const T *gates = z.at<T>(row), *ups = gates + width, *seeds = u ? u.at<T>(row) : nullptr;
        T *d_gates = d_z ? d_z.at<T>(row) : nullptr, *products = weighted ? weighted.at<T>(row) : nullptr;
        const float weight = weights[slots[row]];
        Vec dot{};
        for_vectors(width, [&](Index i, auto lanes) HMOPS_INLINE_LAMBDA {
          const GateAndUp halves(load(gates + i, lanes), load(ups + i, lanes), bound);
          const Vec seed = seeds ? load(seeds + i, lanes) : Vec{};
          dot = fma(seed, halves.activation(), dot);
          if (products) store(products + i, weight * halves.activation(), lanes);
          if (!d_gates) return;
          store(d_gates + i, halves.d_gate(weight * seed), lanes);
          store(d_gates + width + i, halves.d_up(weight * seed), lanes);
        });
        dots[slots[row]] = sum_lanes(dot);
      }
    });
  });
  if (d_probs) narrow(dots, probs.numel(), d_probs, 0);
}
HMOPS_EXPORT_SAMPLED(moe_slot_gradients, 2);

}  // namespace
}  // namespace hmops
