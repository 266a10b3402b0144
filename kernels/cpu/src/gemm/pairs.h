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

#ifdef HMOPS_AVX512_BF16
struct Pairs {
  static constexpr int kVectors = kPairPanel / kLanes;
  static HMOPS_INLINE Vec add(const float* a, Vec b, Vec sum) {
    return _mm512_dpbf16_ps(sum, __m512bh(b), __m512bh(Bits{} + bit_cast<uint32_t>(*a)));
  }
};

struct TinyPairs {
  static constexpr int kVectors = 2;
  static HMOPS_INLINE Vec add(const float* a, Vec b, Vec sum) {
    const Bits left = Bits{} + bit_cast<uint32_t>(*a), right = Bits(b);
    return fma(Vec(left << 16), Vec(right << 16), fma(Vec(left & 0xffff0000u), Vec(right & 0xffff0000u), sum));
  }
};

// Calls body with the one of those that suits operands with these smallest exponents.
template <class Body>
void with_pair_terms(int a_exponent, int b_exponent, const Body& body) {
  // A number's last bit is worth 2^(exponent − 134). If the product of two is normal, so is every sum but zero.
  const auto [low, high] = std::minmax(a_exponent, b_exponent);
  low > 0 && low + high - 2 * 134 >= -126 ? body(Pairs{}) : body(TinyPairs{});
}
#endif

// Its depth counts pairs, and its columns are a multiple of kPairPanel.
struct PairedProduct : PackedProduct {
  int a_exponent, b_exponent;
};

// On the calling thread. T is float or BFloat16.
template <class T>
void multiply_pairs(const PairedProduct& product, Rows<T> target, Prefetcher& prefetcher);

}  // namespace hmops
