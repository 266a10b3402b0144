// The K largest keys of a row, in falling order. NaN ranks highest, and ties go to the lower position.
#pragma once

#include "kernel.h"

namespace hmops {

// A cheap bound leaves little more than K candidates, which are then ranked by counting, with no branch to mispredict.
class TopK {
 public:
  TopK(Index count, Index top_k)
      : count_(count),
        top_k_(top_k),
        groups_(round_up(std::min(2 * top_k + 4, count), kLanes)),
        positions_(count),
        orders_(Buffer<int32_t>::zeros(count + kLanes)) {}

  // `keys` is padded to whole vectors with −∞, and holds no −0.
  void select(const float* keys, Index* chosen) {
    const Index found = collect(keys, groups_ <= kMostToCount ? lower_bound(keys) : -kInfinity);
    for (Index i = 0; i < found; ++i) orders_[i] = order_of(keys[positions_[i]]);
    found <= kMostToCount ? rank_by_counting(found, chosen) : rank_by_sorting(found, chosen);
  }

 private:
  static constexpr Index kMostToCount = 64;  // counting is quadratic

  // An integer that compares as the key ranks.
  static int32_t order_of(float key) {
    const int32_t bits = bit_cast<int32_t>(key);
    return key != key ? INT32_MAX : bits ^ (bits >> 31 & INT32_MAX);
  }

  // The K-th largest of the maxima of interleaved groups: at least K keys reach it. It ignores NaN.
  float lower_bound(const float* keys) const {
    alignas(64) float maxima[kMostToCount];
    for (Index group = 0; group < groups_; group += kLanes) {
      Vec peaks = splat(-kInfinity);
      for (Index i = group; i < count_; i += groups_) peaks = max(load(keys + i), peaks);
      store(maxima + group, peaks);
    }
    Vec bounds = splat(-kInfinity);
    for (Index group = 0; group < groups_; group += kLanes) {
      const Vec peaks = load(maxima + group);
      Ints reaching = {};
      for (Index other = 0; other < groups_; other += kLanes) {
        unrolled<kLanes>([&](int lane) HMOPS_INLINE_LAMBDA { reaching -= peaks <= maxima[other + lane]; });
      }
      bounds = reaching >= static_cast<int32_t>(top_k_) ? max(peaks, bounds) : bounds;
    }
    return max_lanes(bounds);
  }

  // Lists the keys that are not below `bound`, which NaN is not.
  Index collect(const float* keys, float bound) {
    Index* next = positions_;
    for_pieces(0, count_, 64, [&](Index first, Index count) {
      uint64_t below = count < 64 ? ~uint64_t{0} << count : 0;
      for (Index i = 0; i < count; i += kLanes) below |= uint64_t{lane_bits(load(keys + first + i) < bound)} << i;
      for (uint64_t rest = ~below; rest; rest &= rest - 1) *next++ = first + __builtin_ctzll(rest);
    });
    return next - positions_;
  }

  void rank_by_counting(Index found, Index* chosen) const {
    Index ranked[kMostToCount];
    for (Index first = 0; first < found; first += kLanes) {
      Ints orders, ranks = {};
      std::memcpy(&orders, orders_ + first, sizeof orders);
      const Ints places = lane_numbers() + static_cast<int32_t>(first);
      for (int32_t other = 0; other < found; ++other) {
        ranks -= (orders < orders_[other]) | ((orders == orders_[other]) & (places > other));
      }
      for (Index i = first; i < std::min(found, first + kLanes); ++i) ranked[ranks[i - first]] = positions_[i];
    }
    std::copy_n(ranked, top_k_, chosen);
  }

  void rank_by_sorting(Index found, Index* chosen) {
    pairs_.resize(found);
    for (Index i = 0; i < found; ++i) pairs_[i] = {~orders_[i], positions_[i]};
    std::partial_sort(pairs_.begin(), pairs_.begin() + top_k_, pairs_.end());
    for (Index k = 0; k < top_k_; ++k) chosen[k] = pairs_[k].second;
  }

  Index count_, top_k_, groups_;
  Buffer<Index> positions_;
  Buffer<int32_t> orders_;
  std::vector<std::pair<int32_t, Index>> pairs_;
};

}  // namespace hmops
