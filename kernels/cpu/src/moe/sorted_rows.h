// Between slots and their rows in the sort by expert. Slot t·K + k is token t's k-th expert.
#pragma once

#include "kernel.h"

namespace hmops {

// Each slot's row. The backward primitives can be called with anything, and a repeated row leaves another unwritten.
inline std::vector<Index> checked_rows(const char* op, const Tensor& sorted_indices) {
  const std::vector<Index> rows = integers(sorted_indices);
  const Index count = rows.size();
  std::vector<char> is_taken(count);
  for (const Index row : rows) {
    if (row < 0 || row >= count || std::exchange(is_taken[row], true)) {
      throw ValueError(std::string(op) + ": sorted_indices repeats or skips a row, expected a permutation of range(" +
                       std::to_string(count) + ")");
    }
  }
  return rows;
}

// Each row's slot. Rows are written in their order, so that each thread faults on its own pages.
inline std::vector<Index> slots_of_rows(const std::vector<Index>& rows) {
  std::vector<Index> slots(rows.size());
  for (size_t slot = 0; slot < rows.size(); ++slot) slots[rows[slot]] = slot;
  return slots;
}

}  // namespace hmops
