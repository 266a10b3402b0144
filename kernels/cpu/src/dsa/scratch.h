// A limit on the scratch memory of all threads together.
//
// A thread's may have a row for every key, or pad a single head to a whole vector. On a host with many cores that would
// add up to hundreds of times the operands, so such a call uses fewer threads.
#pragma once

#include "kernel.h"

namespace hmops::dsa {

constexpr double kFreeScratchFloats = 1 << 23;  // 32 MiB, which any call may take

// For how many of `wanted` workers there is room, at `floats_each`, beside operands of so many numbers. Two always fit.
inline int workers_with_room(int wanted, double floats_each, double operand_numbers) {
  const double room = (kFreeScratchFloats + 2 * operand_numbers) / std::max(floats_each, 1.0);
  return static_cast<int>(std::min<double>(wanted, std::max(room, 2.0)));
}

}  // namespace hmops::dsa
