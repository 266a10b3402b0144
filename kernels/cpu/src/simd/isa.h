// The vector types, and the few operations on them that each instruction set spells in its own way.
//
// Vec is the compiler's vector of floats: it has arithmetic (with scalars too), v[lane], comparisons that give a Mask,
// and `mask ? a : b`. Vec{} is zero.
#pragma once

#if defined(HMOPS_AVX512) || defined(HMOPS_AVX2)
#include <immintrin.h>
#elif defined(HMOPS_NEON)
#include <arm_neon.h>
#endif

#include "simd/scalar.h"

namespace hmops {

#if defined(HMOPS_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(HMOPS_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(HMOPS_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
using Mask = Ints;  // all ones in the lanes where it holds

// fma(a, b, c) is a·b + c, and rounds twice on the baseline. Bit i of lane_bits(mask) is lane i.

#if defined(HMOPS_AVX512)

// The masked forms, with every lane on, keep GCC from warning about its own headers.
constexpr __mmask16 kAll = 0xffff;
HMOPS_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
HMOPS_INLINE Vec sqrt(Vec x) { return _mm512_maskz_sqrt_ps(kAll, x); }
HMOPS_INLINE Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(kAll, a, b); }
HMOPS_INLINE Vec min(Vec a, Vec b) { return _mm512_maskz_min_ps(kAll, a, b); }
HMOPS_INLINE uint32_t lane_bits(Mask mask) { return _mm512_movepi32_mask(__m512i(mask)); }
HMOPS_INLINE Vec from_bfloat16(Halves x) { return Vec(Bits(_mm512_maskz_cvtepu16_epi32(kAll, __m256i(x))) << 16); }
HMOPS_INLINE Halves high_halves(Bits x) { return Halves(_mm512_maskz_cvtepi32_epi16(kAll, __m512i(x >> 16))); }
HMOPS_INLINE Vec from_float16(Halves x) { return _mm512_maskz_cvtph_ps(kAll, __m256i(x)); }
HMOPS_INLINE Halves to_float16(Vec x) { return Halves(_mm512_maskz_cvtps_ph(kAll, x, _MM_FROUND_TO_NEAREST_INT)); }

#elif defined(HMOPS_AVX2)

HMOPS_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
HMOPS_INLINE Vec sqrt(Vec x) { return _mm256_sqrt_ps(x); }
HMOPS_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
HMOPS_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
HMOPS_INLINE uint32_t lane_bits(Mask mask) { return _mm256_movemask_ps(__m256(mask)); }
HMOPS_INLINE Vec from_bfloat16(Halves x) {
  // One shuffle, where extending and shifting take two: the broadcast is part of the load.
  const Bits bytes = 0x01008080u + 0x02020000u * Bits{0, 1, 2, 3, 4, 5, 6, 7};
  return Vec(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(x)), __m256i(bytes)));
}
HMOPS_INLINE Halves high_halves(Bits x) {
  const __m256i low = __m256i(x >> 16);
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
HMOPS_INLINE Vec from_float16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
HMOPS_INLINE Halves to_float16(Vec x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

#elif defined(HMOPS_NEON)

HMOPS_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
HMOPS_INLINE Vec sqrt(Vec x) { return vsqrtq_f32(x); }
HMOPS_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
HMOPS_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
HMOPS_INLINE uint32_t lane_bits(Mask mask) { return vaddvq_u32(Bits(mask) & Bits{1, 2, 4, 8}); }
HMOPS_INLINE Vec from_bfloat16(Halves x) { return Vec(vshll_n_u16(x, 16)); }
HMOPS_INLINE Halves high_halves(Bits x) { return vshrn_n_u32(x, 16); }
HMOPS_INLINE Vec from_float16(Halves x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
HMOPS_INLINE Halves to_float16(Vec x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }

#else

HMOPS_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
HMOPS_INLINE Vec sqrt(Vec x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}
HMOPS_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
HMOPS_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
HMOPS_INLINE uint32_t lane_bits(Mask mask) {
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= mask[lane] & (1 << lane);
  return bits;
}
HMOPS_INLINE Vec from_bfloat16(Halves x) { return Vec(__builtin_convertvector(x, Bits) << 16); }
HMOPS_INLINE Halves high_halves(Bits x) { return __builtin_convertvector(x >> 16, Halves); }
HMOPS_INLINE Vec from_float16(Halves x) { return float16_value<Vec>(__builtin_convertvector(x, Bits)); }
HMOPS_INLINE Halves to_float16(Vec x) { return __builtin_convertvector(float16_bits<Bits>(x), Halves); }

#endif

}  // namespace hmops
