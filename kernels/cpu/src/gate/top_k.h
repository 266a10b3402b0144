// The K largest keys of a row, in falling order. NaN ranks highest, and ties go to the lower position.
#pragma once

#include <numeric>

#include "kernel.h"

namespace hmops {

// A cheap bound leaves little more than K candidates, which are then ranked by counting, with few branches to
// mispredict. A row's keys are padded to whole vectors with −∞.
class TopK {
 public:
  static constexpr Index kSpill = 4;  // `collect` may write this far past its last candidate

  TopK(Index count, Index top_k)
      : count_(count), top_k_(top_k), groups_(round_up(std::min(2 * top_k + 4, count), kLanes)) {}

  // The K-th largest of the maxima of interleaved groups: at least K keys reach it. It ignores NaN.
  float lower_bound(const float* keys) const {
    if (groups_ > kMostToCount) return -kInfinity;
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

  // Lists the keys that are not below `bound`, which NaN is not, and gives their number.
  Index collect(const float* keys, float bound, Index* positions) const {
    Index* next = positions;
    const auto list = [&](Index first, auto count) HMOPS_INLINE_LAMBDA {
      uint64_t below = count < 64 ? ~uint64_t{0} << count % 64 : 0;
      for (Index i = 0; i < count; i += kLanes) below |= uint64_t{lanes_below(load(keys + first + i), bound)} << i;
      uint64_t rest = ~below;
      Index* to = next;
      next += __builtin_popcountll(rest);
      do {  // once, as a rule
        unrolled<kSpill>([&](int) HMOPS_INLINE_LAMBDA {
          *to = first + __builtin_ctzll(rest | uint64_t{1} << 63);
          advance(to, 1);
          rest &= rest - 1;
        });
      } while (rest);
    };
    const Index whole = count_ / 64 * 64;
    for (Index first = 0; first < whole; first += 64) list(first, std::integral_constant<Index, 64>{});
    if (whole < count_) list(whole, count_ - whole);
    return next - positions;
  }

  // Integers that compare as the keys rank. No key may be −0.
  static HMOPS_INLINE Ints orders_of(Vec keys) {
    return keys != keys ? Ints{} + INT32_MAX : Ints(keys) ^ (Ints(keys) >> 31 & INT32_MAX);
  }

  // The places of the K highest among `found` orders, after which a vector's worth must be readable.
  const Index* rank(const int32_t* orders, Index found) {
    return found <= kMostToCount ? rank_by_counting(orders, found) : rank_by_sorting(orders, found);
  }

 private:
  static constexpr Index kMostToCount = 64;  // counting is quadratic

  const Index* rank_by_counting(const int32_t* orders, Index found) {
    for (Index first = 0; first < found; first += kLanes) {
      Ints own, ranks = {}, later = lane_numbers() + static_cast<int32_t>(first);
      std::memcpy(&own, orders + first, sizeof own);
      // Against an earlier candidate a tie is a loss.
      for (Index other = 0; other < found; ++other, --later) ranks -= Ints(Bits(own) + Bits(later > 0)) < orders[other];
      for (Index i = first; i < std::min(found, first + kLanes); ++i) counted_[ranks[i - first]] = i;
    }
    return counted_;
  }

  const Index* rank_by_sorting(const int32_t* orders, Index found) {
    sorted_.resize(found);
    std::iota(sorted_.begin(), sorted_.end(), 0);
    std::partial_sort(sorted_.begin(), sorted_.begin() + top_k_, sorted_.end(),
                      [=](Index a, Index b) { return orders[a] != orders[b] ? orders[a] > orders[b] : a < b; });
    return sorted_.data();
  }

  Index count_, top_k_, groups_;
  Index counted_[kMostToCount];
  std::vector<Index> sorted_;
};

}  // namespace hmops
