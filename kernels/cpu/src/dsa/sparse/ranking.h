// The places of the highest of many scores, in falling order. NaN ranks highest, and ties go to the lower place.
#pragma once

#include "gate/top_k.h"

namespace hmops::dsa::sparse {

// Bisection leaves little more than the wanted number of candidates, which a radix sort then orders. Neither has a
// branch to mispredict.
class Ranking {
 public:
  static constexpr Index kFloatsOfScore = 5;  // its buffers, in units of four bytes

  explicit Ranking(Index most) : orders_(most + kLanes), items_(most + 1), spare_(most) {}

  // Fills `wanted` places, with −1 where the `count` scores run out. No score may be −0.
  void rank(const float* scores, Index count, Index wanted, int32_t* places) {
    for_vectors(count, [&](Index i, auto lanes) {
      const Ints orders = first_lanes(lanes) ? TopK::orders_of(load(scores + i, lanes)) : Ints{} + INT32_MIN;
      std::memcpy(orders_ + i, &orders, sizeof orders);
    });
    const int32_t bound = lower_bound(count, wanted);
    Index found = 0;
    for (Index i = 0; i < count; ++i) {
      items_[found] = uint64_t{static_cast<uint32_t>(orders_[i] ^ INT32_MAX)} << 32 | i;  // which rises as scores fall
      found += orders_[i] >= bound;
    }
    sort(found);
    for (Index i = 0; i < wanted; ++i) places[i] = i < found ? static_cast<int32_t>(items_[i]) : -1;
  }

 private:
  // An order that at least `wanted` reach, if there are so many.
  int32_t lower_bound(Index count, Index wanted) const {
    int64_t low = INT32_MIN, high = int64_t{INT32_MAX} + 1;
    for (Index reaching = count; reaching > wanted + wanted / 16 + 2 && high - low > 1;) {
      const int32_t middle = static_cast<int32_t>(low + (high - low) / 2);
      Ints counts = {}, orders;
      for (Index i = 0; i < count; i += kLanes)
        std::memcpy(&orders, orders_ + i, sizeof orders), counts -= orders >= middle;
      Index total = 0;
      for (int lane = 0; lane < kLanes; ++lane) total += counts[lane];
      total >= wanted ? (low = middle, reaching = total) : high = middle;
    }
    return static_cast<int32_t>(low);
  }

  // By the high half, a byte at a time. Equal ones keep their order.
  void sort(Index count) {
    if (count < 48) return std::sort(items_.get(), items_ + count);
    uint32_t starts[4][256] = {};
    for (Index i = 0; i < count; ++i)
      unrolled<4>([&](int pass) { ++starts[pass][items_[i] >> (32 + 8 * pass) & 255]; });
    uint32_t before[4] = {};
    for (int digit = 0; digit < 256; ++digit) {
      unrolled<4>([&](int pass) { before[pass] += std::exchange(starts[pass][digit], before[pass]); });
    }
    uint64_t *from = items_, *to = spare_;
    for (int pass = 0; pass < 4; ++pass, std::swap(from, to)) {
      for (Index i = 0; i < count; ++i) to[starts[pass][from[i] >> (32 + 8 * pass) & 255]++] = from[i];
    }
  }

  Buffer<int32_t> orders_;
  Buffer<uint64_t> items_, spare_;
};

}  // namespace hmops::dsa::sparse
