// Group lists and document lengths as ranges. Whatever the list holds, they follow one another and stay within `total`.
#pragma once

#include "kernel.h"

namespace hmops {

// The range after the one that ended at `begin`. `value` is its size or its running end.
inline Range next_range(Index begin, Index value, bool is_size, Index total) {
  return {begin, is_size ? begin + std::clamp<Index>(value, 0, total - begin) : std::clamp(value, begin, total)};
}

}  // namespace hmops
