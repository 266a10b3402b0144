// Routing to experts that the caller has chosen.
#include "gate/scores.h"

namespace hmops {
namespace {

void mega_gate_route_given(const Tensor& logits, const Tensor& given, float scaling_factor,
                           const std::string& scoring_func, bool normalize, const Output& weights,
                           const Output& indices, const Output& kept) {
  const Scoring scoring = scoring_named(scoring_func);
  const bool is_softmax = scoring == Scoring::Softmax;
  const Index experts = logits.size[1], top_k = indices.size[1], scored = kept.size[1];
  parallel_for(logits.size[0], kCostOfScore * round_up(scored, kLanes), [&](Index begin, Index end) {
    const Buffer<float> s(round_up(scored, kLanes));
    for (Index row = begin; row < end; ++row) {
      Index* const chosen = indices.at<Index>(row);
      float *const z = kept.at<float>(row), *const w = weights.at<float>(row);
      for (Index k = 0; k < top_k; ++k) {
        chosen[k] = given.integer(row, k);
        if (chosen[k] < 0 || chosen[k] >= experts) throw ValueError("mega_gate: expert_indices is out of range");
        if (!is_softmax) widen(logits, logits.offset(row, chosen[k]), 1, 1, z + k);
      }
      if (is_softmax) widen_rows(logits, row, row + 1, z);
      compute_scores(scoring, z, scored, s);
      double total = kGateEpsilon;
      for (Index k = 0; k < top_k; ++k) total += w[k] = s[is_softmax ? chosen[k] : k];
      const double factor = normalize ? scaling_factor / total : scaling_factor;
      for (Index k = 0; k < top_k; ++k) w[k] = static_cast<float>(factor * w[k]);
    }
  });
}
HMOPS_EXPORT_SAMPLED(mega_gate_route_given, 2);

}  // namespace
}  // namespace hmops
