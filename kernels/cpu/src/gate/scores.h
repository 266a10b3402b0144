// The gate's scoring functions and their derivatives. Every array here is padded to whole vectors.
#pragma once

#include "kernel.h"

namespace hmops {

enum class Scoring { SqrtSoftplus, Sigmoid, Softmax };

inline Scoring scoring_named(const std::string& name) {
  if (name == "sqrtsoftplus") return Scoring::SqrtSoftplus;
  if (name == "sigmoid") return Scoring::Sigmoid;
  if (name == "softmax") return Scoring::Softmax;
  throw ValueError("unknown scoring_func " + name);
}

// sqrt(softplus(z)) as scale·root. Below zero the scale is exp(z / 2), which is still there when exp(z) has
// underflowed.
struct SqrtSoftplus {
  Vec e, scale, root;  // e is exp(−|z|)

  // For a third of the cost. Infinity and NaN are exact, and from 1024 up the bits are those of value().
  static constexpr float kErrorOfEstimate = 0.006f;
  static HMOPS_INLINE Vec estimate(Vec z) {
    // sqrt(softplus(−|z|))
    const Vec tail = polynomial(min(abs(z), splat(9)), 0.8276802f, -0.3065822f, 0.04047165f, -0.001839634f);
    return sqrt(fma(tail, tail, max(Vec{}, z)));
  }

  static HMOPS_INLINE Vec half_exp(Vec z) { return exp_of_negative(abs(z) * -0.5f); }

  HMOPS_INLINE SqrtSoftplus(Vec z, Vec half_exp) : e(half_exp * half_exp), scale(z < 0 ? half_exp : splat(1)) {
    // log1p(e) / e on [0, 1], with a relative error of 5e-9.
    const Vec ratio = polynomial(e, 1.0f, -0.499999315f, 0.33330512f, -0.249585852f, 0.196953923f, -0.153553694f,
                                 0.106805108f, -0.0576640032f, 0.0202043485f, -0.00331842015f);
    root = sqrt(z < 0 ? ratio : fma(e, ratio, z));
  }
  HMOPS_INLINE Vec value() const { return scale * root; }
  HMOPS_INLINE Vec slope() const { return scale / (2 * (1 + e) * root); }
};

// Only the first `count` logits are read.
inline void compute_scores(Scoring scoring, const float* z, Index count, float* s) {
  if (scoring == Scoring::SqrtSoftplus) {
    // Two short chains of dependent operations overlap better than one long one.
    for_vectors(count, [=](Index i, auto lanes) { store(s + i, SqrtSoftplus::half_exp(load(z + i, lanes))); });
    for_vectors(count,
                [=](Index i, auto lanes) { store(s + i, SqrtSoftplus(load(z + i, lanes), load(s + i)).value()); });
  } else if (scoring == Scoring::Sigmoid) {
    for_vectors(count, [=](Index i, auto lanes) { store(s + i, sigmoid(load(z + i, lanes))); });
  } else {
    Vec peaks = splat(-kInfinity), sums = {};
    for_vectors(count, [&](Index i, auto lanes) { peaks = max(padded(load(z + i, lanes), lanes, -kInfinity), peaks); });
    const float peak = max_lanes(peaks);
    for_vectors(count, [&](Index i, auto lanes) {
      const Vec e = padded(exp(load(z + i, lanes) - peak), lanes, 0);
      store(s + i, e);
      sums += e;
    });
    const float total = sum_lanes(sums);
    for (Index i = 0; i < count; i += kLanes) store(s + i, load(s + i) / total);
  }
}

// Scores and their slopes, for the two functions that take each logit alone.
inline void compute_slopes(Scoring scoring, const float* z, Index count, float* s, float* slopes) {
  for_vectors(count, [=](Index i, auto lanes) {
    const Vec logits = load(z + i, lanes);
    if (scoring == Scoring::Sigmoid) {
      const auto [rising, falling] = sigmoids(logits);
      store(s + i, rising);
      store(slopes + i, rising * falling);
    } else {
      const SqrtSoftplus score(logits, SqrtSoftplus::half_exp(logits));
      store(s + i, score.value());
      store(slopes + i, score.slope());
    }
  });
}

constexpr double kCostOfScore = 16;
constexpr float kGateEpsilon = 1e-20f;

}  // namespace hmops
