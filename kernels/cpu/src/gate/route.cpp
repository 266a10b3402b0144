// Routing. z is logits and s scores, and a key is a score plus its bias.
#include <cmath>

#include "gate/groups.h"
#include "gate/scores.h"

namespace hmops {
namespace {

// Padded with −∞, which keeps the lanes past the last expert from being chosen.
Buffer<float> padded_bias(const Tensor& bias) {
  const Index experts = bias.size[0], size = round_up(experts, kLanes);
  Buffer<float> padded(size);
  widen_rows(bias, 0, experts, padded);
  std::fill(padded + experts, padded + size, -kInfinity);
  return padded;
}

struct Route {
  const Tensor &logits, &image_mask;
  const Buffer<float> text_bias, vision_bias;
  const float scaling_factor;
  const Scoring scoring;
  const bool normalize;
  const GroupOptions groups;
  const Output &weights, &indices, &kept;

  const float* bias(Index row) const { return vision_bias && *image_mask.at<uint8_t>(row) ? vision_bias : text_bias; }
};

// One thread's routing. Each stage is a chain of dependent steps, so it takes a block of rows, whose chains overlap.
//
// Among many experts, an estimate of sqrt(softplus) rules out most, and only the others get their true score.
class Router {
 public:
  static constexpr Index kBlock = 8;

  Router(const Route& route, Index rows)
      : route_(route),
        experts_(route.logits.size[1]),
        size_(round_up(experts_, kLanes)),
        top_k_(route.indices.size[1]),
        groups_(route.groups.open < route.groups.count ? std::make_unique<Groups>(experts_, route.groups, kBlock)
                                                       : nullptr),
        estimates_(route.scoring == Scoring::SqrtSoftplus && experts_ >= 4 * top_k_ && !groups_),
        best_(groups_ ? groups_->open_experts() : experts_, top_k_),
        room_(std::min(rows, kBlock) * size_ + kLanes),
        floats_(5 * room_),
        orders_(room_),
        candidates_(room_) {}

  // Rows up to `end` will follow.
  void run(Index first, Index rows, Index end) {
    first_ = first, end_ = end;
    for (Index r = 0; r < rows; ++r) make_keys(r);
    for (Index r = 0; groups_ && r < rows; ++r) groups_->keep_open(r, keys_ + r * size_);
    for (Index r = 0; r < rows; ++r) find_bound(r);
    for (Index r = 0; r < rows; ++r) list_candidates(r);
    order_candidates(starts_[rows]);
    for (Index r = 0; r < rows; ++r) choose(r);
  }

 private:
  void make_keys(Index r) {
    const Tensor& logits = route_.logits;
    const Index row = first_ + r;
    const float* const z = z_[r] = widened(logits, logits.offset(row), logits.stride[1], experts_, spare_ + r * size_);
    const float* const bias = route_.bias(row);
    float *const keys = keys_ + r * size_, *const s = s_ + r * size_;
    if (estimates_) {
      for_vectors(experts_, [=](Index i, auto lanes) {
        store(keys + i, SqrtSoftplus::estimate(load(z + i, lanes)) + load(bias + i));
      });
    } else {
      compute_scores(route_.scoring, z, experts_, s);
      for (Index i = 0; i < size_; i += kLanes) store(keys + i, load(s + i) + load(bias + i));
    }
    prefetch(r, 0);
  }

  void find_bound(Index r) {
    const float bound = best_.lower_bound(keys_ + r * size_);
    // Both the keys that set the bound and the key compared with it are off by the estimate's error and by rounding.
    bounds_[r] = estimates_ ? bound - 2 * (SqrtSoftplus::kErrorOfEstimate + 0x1p-22f * std::abs(bound)) : bound;
    prefetch(r, 1);
  }

  void list_candidates(Index r) {
    const Index start = starts_[r], end = start + best_.collect(keys_ + r * size_, bounds_[r], candidates_ + start);
    const float *const source = estimates_ ? z_[r] : s_ + r * size_, *const bias = route_.bias(first_ + r);
    for (Index i = start; groups_ && i < end; ++i) candidates_[i] = groups_->expert_at(r, candidates_[i]);
    for (Index i = start; i < end; ++i) scores_[i] = source[candidates_[i]], biases_[i] = bias[candidates_[i]];
    starts_[r + 1] = end;
    prefetch(r, 2);
  }

  void order_candidates(Index count) {
    if (estimates_) {
      std::copy_n(scores_, count, s_);
      compute_scores(route_.scoring, s_, count, scores_);
    }
    for_vectors(count, [this](Index i, auto lanes) {
      const Ints orders = TopK::orders_of(load(scores_ + i, lanes) + load(biases_ + i, lanes));
      std::memcpy(orders_ + i, &orders, sizeof orders);
    });
  }

  void choose(Index r) {
    const Index row = first_ + r, start = starts_[r];
    const Index* const places = best_.rank(orders_ + start, starts_[r + 1] - start);
    const float *const s = scores_ + start, *const z = z_[r];
    Index* const chosen = route_.indices.at<Index>(row);
    float *const weights = route_.weights.at<float>(row), *const kept = route_.kept.at<float>(row);

    double total = kGateEpsilon;
    for (Index k = 0; k < top_k_; ++k) {
      total += s[places[k]];
      chosen[k] = candidates_[start + places[k]];
      kept[k] = z[chosen[k]];
    }
    if (route_.scoring == Scoring::Softmax) std::copy_n(z, experts_, kept);
    const double factor = route_.normalize ? route_.scaling_factor / total : route_.scaling_factor;
    for (Index k = 0; k < top_k_; ++k) weights[k] = static_cast<float>(factor * s[places[k]]);
    prefetch(r, 3);
  }

  // Each stage asks for a quarter of the row one block ahead, so that memory is busy throughout.
  HMOPS_INLINE void prefetch(Index r, Index stage) const {
    const Tensor& logits = route_.logits;
    if (first_ + r + kBlock >= end_ || logits.stride[1] != 1) return;
    const char* const row = static_cast<const char*>(logits.address(first_ + r + kBlock));
    const Index quarter = round_up(ceil_div(experts_ * item_size(logits.dtype), 4), 64);
    for (Index i = 0; i < quarter; i += 64) __builtin_prefetch(row + stage * quarter + i);
  }

  const Route& route_;
  const Index experts_, size_, top_k_;
  const std::unique_ptr<Groups> groups_;  // none if all are open
  const bool estimates_;
  TopK best_;
  const Index room_;
  const Buffer<float> floats_;
  float *const spare_ = floats_, *const s_ = spare_ + room_, *const keys_ = s_ + room_;

  // Of all the block's candidates. Row r has those from starts_[r] up to starts_[r + 1].
  float *const scores_ = keys_ + room_, *const biases_ = scores_ + room_;
  const Buffer<int32_t> orders_;
  const Buffer<Index> candidates_;
  static_assert(TopK::kSpill <= kLanes);

  Index first_ = 0, end_ = 0, starts_[kBlock + 1] = {};
  const float* z_[kBlock];
  float bounds_[kBlock];
};

void mega_gate_route(const Tensor& logits, const Tensor& correction_bias, const Tensor& vision_bias,
                     const Tensor& image_mask, float scaling_factor, const std::string& scoring_func, bool normalize,
                     Index num_groups, Index top_k_groups, Index group_top_k, const Output& weights,
                     const Output& indices, const Output& kept) {
  const Route route{logits,
                    image_mask,
                    padded_bias(correction_bias),
                    vision_bias && image_mask ? padded_bias(vision_bias) : Buffer<float>(),
                    scaling_factor,
                    scoring_named(scoring_func),
                    normalize,
                    {num_groups, top_k_groups, group_top_k},
                    weights,
                    indices,
                    kept};
  parallel_for(logits.size[0], kCostOfScore * round_up(logits.size[1], kLanes), [&](Index begin, Index end) {
    Router router(route, end - begin);
    for_pieces(begin, end, Router::kBlock, [&](Index first, Index rows) { router.run(first, rows, end); });
  });
}
HMOPS_EXPORT_SAMPLED(mega_gate_route, 2);

}  // namespace
}  // namespace hmops
