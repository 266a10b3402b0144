// Grouping slots by their expert.
#pragma once

#include <numeric>

#include "kernel.h"

namespace hmops {

// The positions of `experts`, which is not empty and may hold any integers, in a stable sort.
inline std::vector<Index> slots_by_expert(const std::vector<Index>& experts) {
  std::vector<Index> slots(experts.size());
  const auto [lowest, highest] = std::minmax_element(experts.begin(), experts.end());
  const uint64_t span = uint64_t(*highest) - uint64_t(*lowest);
  if (span > 16 * experts.size()) {  // counting would take longer than comparing
    std::iota(slots.begin(), slots.end(), 0);
    std::stable_sort(slots.begin(), slots.end(), [&](Index a, Index b) { return experts[a] < experts[b]; });
    return slots;
  }
  std::vector<Index> next(span + 2);
  for (const Index expert : experts) ++next[expert - *lowest + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (size_t slot = 0; slot < experts.size(); ++slot) slots[next[experts[slot] - *lowest]++] = slot;
  return slots;
}

}  // namespace hmops
