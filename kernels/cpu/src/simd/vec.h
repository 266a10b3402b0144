// Loads, stores, shuffles and reductions of a Vec. No pointer needs more than its element's alignment.
//
// max(a, b) and min(a, b) give b if either is NaN, on every instruction set.
#pragma once

#include <type_traits>
#include <utility>

#include "simd/isa.h"

namespace hmops {

HMOPS_INLINE Vec splat(float x) { return x - Vec{}; }
HMOPS_INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7fffffffu); }
HMOPS_INLINE Vec fma(float a, Vec b, Vec c) { return fma(splat(a), b, c); }
HMOPS_INLINE Vec fma(Vec a, Vec b, float c) { return fma(a, b, splat(c)); }

template <int... Lane>
HMOPS_INLINE Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}
using EveryLane = std::make_integer_sequence<int, kLanes>;
HMOPS_INLINE Ints lane_numbers() { return lane_numbers(EveryLane{}); }
HMOPS_INLINE Mask first_lanes(int count) { return lane_numbers() < count; }

// Memory. Loads widen to float32 and stores round to nearest, ties to even.

// Unlike memcpy these tell the compiler that a store leaves pointers and sizes alone.
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef uint16_t UnalignedHalves __attribute__((vector_size(2 * kLanes), aligned(2)));

HMOPS_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
HMOPS_INLINE Vec load(const BFloat16* from) { return from_bfloat16(*reinterpret_cast<const UnalignedHalves*>(from)); }
HMOPS_INLINE Vec load(const Float16* from) { return from_float16(*reinterpret_cast<const UnalignedHalves*>(from)); }

HMOPS_INLINE void store(float* to, Vec x) { *reinterpret_cast<UnalignedVec*>(to) = x; }
HMOPS_INLINE void store(BFloat16* to, Vec x) {
  *reinterpret_cast<UnalignedHalves*>(to) = high_halves(bfloat16_in_high_half<Bits>(x));
}
HMOPS_INLINE void store(Float16* to, Vec x) { *reinterpret_cast<UnalignedHalves*>(to) = to_float16(x); }

// Two consecutive vectors.
template <class T>
HMOPS_INLINE void store_pair(T* to, Vec a, Vec b) {
  store(to, a);
  store(to + kLanes, b);
}
#if defined(HMOPS_AVX2)
// Rounding all sixteen at once, on their 16-bit halves, takes two thirds of the instructions.
// A signalling NaN could come out as infinity, so store_pair replaces NaNs first.
HMOPS_INLINE void store_sums(BFloat16* to, Vec a, Vec b) {
  const __m256i order =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  const __m256i left = _mm256_shuffle_epi8(__m256i(a), order), right = _mm256_shuffle_epi8(__m256i(b), order);
  const __m256i low = _mm256_unpacklo_epi64(left, right), high = _mm256_unpackhi_epi64(left, right);
  // The average's top bit is the carry out of low + 0x7fff + (high & 1).
  const __m256i addend = (high & _mm256_set1_epi16(1)) | _mm256_set1_epi16(0x7ffe);
  const __m256i carry = _mm256_srli_epi16(_mm256_avg_epu16(low, addend), 15);
  // Saturating, and then the maximum, keep the NaNs 0x7fff and 0xffff from carrying into zeros.
  const __m256i rounded = _mm256_max_epu16(_mm256_adds_epi16(high, carry), high);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permute4x64_epi64(rounded, 0b11011000));
}
HMOPS_INLINE void store_pair(BFloat16* to, Vec a, Vec b) {
  if (__builtin_expect(_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q)), 0)) {
    a = a == a ? a : splat(kNaN);
    b = b == b ? b : splat(kNaN);
  }
  store_sums(to, a, b);
}
#elif defined(HMOPS_AVX512_BF16)
HMOPS_INLINE void store_pair(BFloat16* to, Vec a, Vec b) {
  constexpr int kSubnormal = 0x20;  // which the instruction would round to zero
  const bool none = _kortestz_mask16_u8(_mm512_fpclass_ps_mask(a, kSubnormal), _mm512_fpclass_ps_mask(b, kSubnormal));
  if (__builtin_expect(none, 1)) return _mm512_storeu_si512(to, __m512i(_mm512_cvtne2ps_pbh(b, a)));
  store_pair<BFloat16>(to, a, b);
}
#endif

// The same for results of arithmetic, whose NaNs are quiet: they show in the high half alone.
template <class T>
HMOPS_INLINE void store_sums(T* to, Vec a, Vec b) {
  store_pair(to, a, b);
}

// The first `count` lanes only, from 0 to kLanes. Nothing past them is touched, and a load gives zeros there.
#ifdef HMOPS_AVX512
HMOPS_INLINE __mmask16 first_bits(int count) { return (1u << count) - 1; }
template <class T>
HMOPS_INLINE Vec load(const T* from, int count) {
  if constexpr (std::is_same_v<T, float>) return _mm512_maskz_loadu_ps(first_bits(count), from);
  const Halves halves = Halves(_mm256_maskz_loadu_epi16(first_bits(count), from));
  return std::is_same_v<T, BFloat16> ? from_bfloat16(halves) : from_float16(halves);
}
template <class T>
HMOPS_INLINE void store(T* to, Vec x, int count) {
  if constexpr (std::is_same_v<T, float>) return _mm512_mask_storeu_ps(to, first_bits(count), x);
  const Halves halves = std::is_same_v<T, BFloat16> ? high_halves(bfloat16_in_high_half<Bits>(x)) : to_float16(x);
  _mm256_mask_storeu_epi16(to, first_bits(count), __m256i(halves));
}
#else
// Out of line, because tails are rare and their code would be repeated at every use.
template <class T>
__attribute__((noinline)) Vec load(const T* from, int count) {
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}
template <class T>
__attribute__((noinline)) void store(T* to, Vec x, int count) {
  T padded[kLanes];
  store(padded, x);
  std::memcpy(to, padded, count * sizeof(T));
}
#endif

// A lane count known to be kLanes, so that one generic lambda serves whole vectors and the tail.
using Whole = std::integral_constant<int, kLanes>;
template <class T>
HMOPS_INLINE Vec load(const T* from, Whole) {
  return load(from);
}
template <class T>
HMOPS_INLINE void store(T* to, Vec x, Whole) {
  store(to, x);
}

// Keeps the compiler from loading x afresh at each use, which makes a tile of sums wait for its loads.
HMOPS_INLINE Vec in_register(Vec x) {
#if defined(__x86_64__)
  asm("" : "+v"(x));
#endif
  return x;
}

// Steps a pointer where the compiler cannot follow. It would otherwise work out every unrolled address beforehand, far
// more of them than there are registers, or gather single stores into a vector.
template <class T>
HMOPS_INLINE void advance(T*& pointer, int64_t step) {
  pointer += step;
  asm("" : "+r"(pointer));
}

// x, with `fill` past the first `count` lanes.
HMOPS_INLINE Vec padded(Vec x, int count, float fill) { return first_lanes(count) ? x : splat(fill); }
HMOPS_INLINE Vec padded(Vec x, Whole, float) { return x; }

// Calls body(i, lanes) for i = 0, kLanes, ... below `count`. `lanes` is Whole, or an int for the tail.
template <class Body>
HMOPS_INLINE void for_vectors(int64_t count, Body&& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, Whole{});
  if (i < count) body(i, static_cast<int>(count - i));
}

// Fills `count` elements with the vectors that value(i, lanes) gives.
template <class T, class Value>
HMOPS_INLINE void store_each(T* to, int64_t count, Value&& value) {
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) store_pair(to + i, value(i, Whole{}), value(i + kLanes, Whole{}));
  for_vectors(count - i,
              [&](int64_t j, auto lanes) HMOPS_INLINE_LAMBDA { store(to + i + j, value(i + j, lanes), lanes); });
}

// Calls body(0) to body(Count - 1) with no loop left, so that arrays indexed by them can stay in registers.
template <int Count, class Body>
HMOPS_INLINE void unrolled(Body&& body) {
#pragma GCC unroll 32
  for (int i = 0; i < Count; ++i) body(i);
}

// Shuffles. Lane i of the result is lane Pattern::source(i) of a, followed by b.

template <class Pattern, int... Lane>
HMOPS_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pattern::source(Lane)...});
#endif
}
template <class Pattern>
HMOPS_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pattern>(a, b, EveryLane{});
}

template <int Distance>
struct Butterfly {
  static constexpr int source(int lane) { return lane ^ Distance; }
};

// Within each `Span` lanes: runs of `Run` lanes from a and b in turn, taken from the span's low or high half.
template <int Run, int Span, int High>
struct Interleave {
  static constexpr int source(int lane) {
    const int run = lane % Span / Run;
    return run % 2 * kLanes + lane / Span * Span + High * Span / 2 + run / 2 * Run + lane % Run;
  }
};

template <int Run, int Span>
HMOPS_INLINE void interleave(Vec& a, Vec& b) {
  const Vec low = shuffle<Interleave<Run, Span, 0>>(a, b);
  b = shuffle<Interleave<Run, Span, 1>>(a, b);
  a = low;
}

template <int Block>
HMOPS_INLINE void transpose_blocks(Vec* rows) {
  if constexpr (Block < kLanes) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (!(i & Block)) interleave<Block, 2 * Block>(rows[i], rows[i + Block]);
    }
    transpose_blocks<2 * Block>(rows);
  }
}

// Transposes kLanes vectors in place: first 4 by 4 blocks, where shuffles are cheapest, then the blocks themselves.
HMOPS_INLINE void transpose(Vec* rows) {
#pragma GCC unroll 4
  for (int i = 0; i < kLanes; i += 4) {
    interleave<1, 4>(rows[i], rows[i + 1]);
    interleave<1, 4>(rows[i + 2], rows[i + 3]);
    interleave<2, 4>(rows[i], rows[i + 2]);
    interleave<2, 4>(rows[i + 1], rows[i + 3]);
    std::swap(rows[i + 1], rows[i + 2]);
  }
  transpose_blocks<4>(rows);
}

// Reductions. fold leaves its result in every lane.

template <int Distance = kLanes / 2, class Combine>
HMOPS_INLINE Vec fold(Vec x, Combine combine) {
  x = combine(x, shuffle<Butterfly<Distance>>(x, x));
  if constexpr (Distance > 1) return fold<Distance / 2>(x, combine);
  return x;
}

HMOPS_INLINE float sum_lanes(Vec x) {
  return fold(x, [](Vec a, Vec b) { return a + b; })[0];
}
// With a NaN among the lanes, the result is any of them.
HMOPS_INLINE float max_lanes(Vec x) {
  return fold(x, [](Vec a, Vec b) { return max(a, b); })[0];
}
HMOPS_INLINE uint32_t lanes_below(Vec x, float bound) {
#ifdef HMOPS_AVX512
  return _mm512_cmp_ps_mask(x, splat(bound), _CMP_LT_OQ);  // GCC would go through a vector of masks
#else
  return lane_bits(x < bound);
#endif
}
HMOPS_INLINE bool any(Mask mask) { return lane_bits(mask) != 0; }

}  // namespace hmops
