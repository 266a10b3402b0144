// Routing within groups: the experts form equal runs, and only the best runs stay open.
#pragma once

#include "gate/top_k.h"

namespace hmops {

struct GroupOptions {
  Index count, open, summed;  // a run's merit is the sum of its `summed` largest keys
};

// For a block of `rows`.
class Groups {
 public:
  Groups(Index experts, const GroupOptions& options, Index rows)
      : options_(options),
        width_(experts / options.count),
        best_(options.count, options.open),
        merits_(options.count),
        orders_(options.count + kLanes),
        is_open_(options.count),
        starts_(rows * options.open) {}

  Index open_experts() const { return options_.open * width_; }

  // Moves the open runs' keys to the front, in order and padded with −∞.
  // Closing a run by giving it −∞ would not do, since an open expert may have that key too.
  void keep_open(Index row, float* keys) {
    Index* const starts = starts_ + row * options_.open;
    for (Index group = 0; group < options_.count; ++group) merits_[group] = merit(keys + group * width_);
    for_vectors(options_.count, [this](Index i, auto lanes) {
      const Ints orders = TopK::orders_of(load(merits_ + i, lanes));
      std::memcpy(orders_ + i, &orders, sizeof orders);
    });
    const Index* const best = best_.rank(orders_, options_.count);
    std::fill(is_open_.begin(), is_open_.end(), 0);
    for (Index i = 0; i < options_.open; ++i) is_open_[best[i]] = 1;
    for (Index group = 0, kept = 0; kept < options_.open; kept += is_open_[group++]) starts[kept] = group * width_;
    for (Index i = 0; i < options_.open; ++i) {
      // A run moves by at least its width or not at all, so nothing is overwritten before it is read.
      const float* const from = keys + starts[i];
      float* const to = keys + i * width_;
      for_vectors(width_, [=](Index j, auto lanes) { store(to + j, load(from + j, lanes), lanes); });
    }
    std::fill(keys + open_experts(), keys + round_up(open_experts(), kLanes), -kInfinity);
  }

  // From a position among the kept keys.
  Index expert_at(Index row, Index position) const {
    const uint32_t run = static_cast<uint32_t>(position) / static_cast<uint32_t>(width_);
    return starts_[row * options_.open + run] + position - run * width_;
  }

 private:
  // Takes the distinct keys in falling order, each as often as it occurs.
  float merit(const float* keys) const {
    Vec peaks = splat(-kInfinity);
    Mask is_nan = {};
    for_vectors(width_, [&](Index i, auto lanes) {
      const Vec x = padded(load(keys + i, lanes), lanes, -kInfinity);
      peaks = max(x, peaks), is_nan |= x != x;
    });
    if (any(is_nan)) return kNaN;
    float total = 0;
    for (Index taken = 0;;) {
      const float peak = max_lanes(peaks);
      if (taken + 1 == options_.summed) return total + peak;
      Index reaching = 0;
      peaks = splat(-kInfinity);
      for_vectors(width_, [&](Index i, auto lanes) {
        const Vec x = padded(load(keys + i, lanes), lanes, -kInfinity);
        reaching += kLanes - __builtin_popcount(lanes_below(x, peak));
        peaks = x < peak ? max(x, peaks) : peaks;
      });
      for (; taken < std::min(reaching, options_.summed); ++taken) total += peak;
      if (taken == options_.summed) return total;
    }
  }

  const GroupOptions options_;
  const Index width_;
  TopK best_;
  const Buffer<float> merits_;
  const Buffer<int32_t> orders_;
  std::vector<char> is_open_;
  const Buffer<Index> starts_;  // the first expert of each row's open runs
};

}  // namespace hmops
