// Products of two bfloat16 matrices, where one instruction multiplies and adds a pair of numbers in each lane.
//
// Two neighbours along the depth are packed in the place of one float. The instruction takes subnormal numbers for
// zero, so packing notes the smallest exponent, and blocks that could meet one are summed by fma, in the same order.
#pragma once

#include "gemm/gemm.h"

namespace hmops {

#ifdef HMOPS_AVX512_BF16
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;  // and the functions below do not exist
#endif

constexpr Index kPairPanel = 4 * kLanes, kResidentPairs = 8192;  // as kPanel and kResident

inline bool can_pair(const Matrix& m) {
  return kHasPairs && m.dtype == DType::BFloat16 && (m.row_step == 1 || m.column_step == 1);
}

// These pack as `pack` does, and give the smallest biased exponent of a number that is not zero.
int pack_left_pairs(const Matrix& a, Rows<float> target);
int pack_right_pairs(const Matrix& b, Rows<float> target, Index width);

// Its depth counts pairs, and its columns are a multiple of kPairPanel.
struct PairedProduct : PackedProduct {
  int a_exponent, b_exponent;
};

// On the calling thread. T is float or BFloat16.
template <class T>
void multiply_pairs(const PairedProduct& product, Rows<T> target, Prefetcher& prefetcher);

}  // namespace hmops
