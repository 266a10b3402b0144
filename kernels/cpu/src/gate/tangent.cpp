// The routing's tangent, for the scoring functions that take each logit alone: only the K chosen ones count.
#include "gate/scores.h"

namespace hmops {
namespace {

constexpr Index kBlock = 64;  // rows whose slopes are computed together
constexpr double kCostOfSlot = 64;

void mega_gate_route_jvp(const Tensor& t_logits, const Tensor& indices, const Tensor& kept, float scaling_factor,
                         const std::string& scoring_func, bool normalize, const Output& t_weights,
                         const Output& t_kept) {
  const Scoring scoring = scoring_named(scoring_func);
  const Index top_k = indices.size[1], size = round_up(std::min(kBlock, kept.size[0]) * top_k, kLanes);
  parallel_for(kept.size[0], kCostOfSlot * top_k, [&](Index begin, Index end) {
    const Buffer<float> z(size), t_z(size), u(size), slopes(size);
    for_pieces(begin, end, kBlock, [&](Index first, Index rows) {
      dispatch(t_logits.dtype, [&](auto type) {
        for (Index row = 0; row < rows; ++row) {
          for (Index k = 0; k < top_k; ++k) {
            const Index expert = indices.integer(first + row, k);
            if (expert < 0 || expert >= t_logits.size[1]) throw ValueError("mega_gate_route: indices is out of range");
            t_z[row * top_k + k] = load(t_logits.at<decltype(type)>(first + row, expert), 1)[0];
          }
        }
      });
      if (t_kept) std::copy_n(t_z.get(), rows * top_k, t_kept.at<float>(first));
      if (!t_weights) return;
      widen_rows(kept, first, first + rows, z);
      compute_slopes(scoring, z, rows * top_k, u, slopes);
      // In double, since the difference cancels where one score dominates.
      const auto t_u = [&](Index i) { return double(slopes[i]) * t_z[i]; };
      for (Index start = 0; start < rows * top_k; start += top_k) {
        double total = kGateEpsilon, t_total = 0;
        for (Index i = start; normalize && i < start + top_k; ++i) total += u[i], t_total += t_u(i);
        const double factor = normalize ? scaling_factor / total : scaling_factor, growth = t_total / total;
        for (Index i = start; i < start + top_k; ++i) {
          t_weights.at<float>(first)[i] = static_cast<float>(factor * (t_u(i) - u[i] * growth));
        }
      }
    });
  });
}
HMOPS_EXPORT(mega_gate_route_jvp);

}  // namespace
}  // namespace hmops
