// FP8 and FP4 codes as floats, a run of 32 at a time. Nothing here passes through a subnormal float32.
#pragma once

#include <array>

#include "simd/vec.h"

namespace hmops {

constexpr int kRun = 32, kRunVectors = kRun / kLanes;  // FP4 has one scale for each run
using Run = Vec[kRunVectors];

struct E8M0 {
  uint8_t bits;
};

constexpr std::array<float, 256> e8m0_values() {
  std::array<float, 256> values{0x1p-127f};
  for (int bits = 1; bits < 255; ++bits) values[bits] = 2 * values[bits - 1];
  values[255] = kNaN;
  return values;
}
inline constexpr std::array<float, 256> kE8M0 = e8m0_values();
HMOPS_INLINE float to_float(E8M0 scale) { return kE8M0[scale.bits]; }

// e4m3 is a float16 with a shorter exponent, so the processor's own conversion serves, subnormal codes included.

constexpr float kE4M3OverFloat16 = 256;

// From sign-extended codes, one or a vector of them. Only NaN's seven ones carry into the exponent's first bit.
template <class U>
HMOPS_INLINE U e4m3_as_float16(U code) {
  const U shifted = code << 7;
  return shifted ^ ((shifted + 0x80) & 0x4000);
}

inline float e4m3_value(uint8_t code) {
  return kE4M3OverFloat16 * to_float(Float16{e4m3_as_float16<uint16_t>(static_cast<int8_t>(code))});
}

typedef uint16_t TwoHalves __attribute__((vector_size(sizeof(Vec))));

HMOPS_INLINE TwoHalves sign_extended(const uint8_t* bytes) {
#if defined(HMOPS_AVX512)
  return TwoHalves(_mm512_maskz_cvtepi8_epi16(~0u, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes))));
#elif defined(HMOPS_AVX2)
  return TwoHalves(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
#else
  typedef int8_t Bytes __attribute__((vector_size(2 * kLanes), aligned(1), may_alias));
  return __builtin_convertvector(*reinterpret_cast<const Bytes*>(bytes), TwoHalves);
#endif
}

// `factor` is the scale times kE4M3OverFloat16.
HMOPS_INLINE void decode_e4m3(const uint8_t* codes, float factor, Run& run) {
  unrolled<kRunVectors / 2>([&](int i) HMOPS_INLINE_LAMBDA {
    const TwoHalves both = e4m3_as_float16(sign_extended(codes + 2 * kLanes * i));
#if defined(HMOPS_AVX2)  // GCC would split them through memory
    const Halves halves[] = {Halves(_mm256_castsi256_si128(__m256i(both))),
                             Halves(_mm256_extracti128_si256(__m256i(both), 1))};
#else
    Halves halves[2];
    std::memcpy(halves, &both, sizeof both);
#endif
    run[2 * i] = factor * from_float16(halves[0]), run[2 * i + 1] = factor * from_float16(halves[1]);
  });
}

// e2m1 has sixteen values, which a shuffle looks up. A byte's low four bits come first.

inline constexpr float kE2M1[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0f, -0.5, -1, -1.5, -2, -3, -4, -6};

#if defined(HMOPS_AVX2) || defined(HMOPS_NEON)
// The two bytes of each value in bfloat16, which holds them exactly under every e8m0 scale.
struct alignas(32) E2M1Bytes {
  uint8_t low[16], high[16];
};
extern const std::array<E2M1Bytes, 256> kE2M1BytesByScale;
#endif

#if defined(HMOPS_AVX512)

template <class Scale>
HMOPS_INLINE void decode_e2m1(const uint8_t* codes, Scale scale, Run& run) {
  const __m512i words = _mm512_maskz_loadu_epi32(0xf, codes);
  const Vec values = to_float(scale) * load(kE2M1);
  unrolled<kRunVectors>([&](int i) HMOPS_INLINE_LAMBDA {
    const Ints place = lane_numbers() + kLanes * i;
    const Ints nibbles = Ints(_mm512_maskz_permutexvar_epi32(kAll, __m512i(place >> 3), words)) >> 4 * (place & 7);
    run[i] = _mm512_maskz_permutexvar_ps(kAll, __m512i(nibbles), values);  // which reads the low four bits
  });
}

#elif defined(HMOPS_AVX2)

HMOPS_INLINE void decode_e2m1(const uint8_t* codes, E8M0 scale, Run& run) {
  const auto in_both_halves = [](const uint8_t* bytes) HMOPS_INLINE_LAMBDA {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes)));
  };
  // The order from which the unpacking and widening below, which keep to 16 bytes, end in the codes' own.
  const __m256i order = _mm256_setr_epi8(0, 4, 0, 4, 1, 5, 1, 5, 8, 12, 8, 12, 9, 13, 9, 13,  //
                                         2, 6, 2, 6, 3, 7, 3, 7, 10, 14, 10, 14, 11, 15, 11, 15);
  const __m256i bytes = _mm256_shuffle_epi8(in_both_halves(codes), order);
  const __m256i nibbles = _mm256_blend_epi16(bytes, _mm256_srli_epi16(bytes, 4), 0xaa) & _mm256_set1_epi8(15);
  const E2M1Bytes& table = kE2M1BytesByScale[scale.bits];
  const __m256i low = _mm256_shuffle_epi8(in_both_halves(table.low), nibbles);
  const __m256i high = _mm256_shuffle_epi8(in_both_halves(table.high), nibbles);
  const Bits first = Bits(_mm256_unpacklo_epi8(low, high)), second = Bits(_mm256_unpackhi_epi8(low, high));
  run[0] = Vec(first << 16), run[1] = Vec(first & 0xffff0000u);
  run[2] = Vec(second << 16), run[3] = Vec(second & 0xffff0000u);
}

#elif defined(HMOPS_NEON)

HMOPS_INLINE void decode_e2m1(const uint8_t* codes, E8M0 scale, Run& run) {
  const E2M1Bytes& table = kE2M1BytesByScale[scale.bits];
  const uint8x16_t bytes = vld1q_u8(codes);
  const uint8x16x2_t nibbles = vzipq_u8(vandq_u8(bytes, vdupq_n_u8(15)), vshrq_n_u8(bytes, 4));
  unrolled<2>([&](int i) HMOPS_INLINE_LAMBDA {
    const uint8x16x2_t numbers =
        vzipq_u8(vqtbl1q_u8(vld1q_u8(table.low), nibbles.val[i]), vqtbl1q_u8(vld1q_u8(table.high), nibbles.val[i]));
    unrolled<2>([&](int j) HMOPS_INLINE_LAMBDA {
      const uint16x8_t eight = vreinterpretq_u16_u8(numbers.val[j]);
      run[4 * i + 2 * j] = from_bfloat16(vget_low_u16(eight));
      run[4 * i + 2 * j + 1] = from_bfloat16(vget_high_u16(eight));
    });
  });
}

#else

// SSE2 has no shuffle of bytes, so the table is in memory, with both values of a byte.
constexpr std::array<std::array<float, 2>, 256> e2m1_pairs() {
  std::array<std::array<float, 2>, 256> pairs{};
  for (int byte = 0; byte < 256; ++byte) pairs[byte] = {kE2M1[byte % 16], kE2M1[byte / 16]};
  return pairs;
}
inline constexpr std::array<std::array<float, 2>, 256> kE2M1Pairs = e2m1_pairs();

template <class Scale>
HMOPS_INLINE void decode_e2m1(const uint8_t* codes, Scale scale, Run& run) {
  typedef uint64_t TwoPairs __attribute__((vector_size(sizeof(Vec))));
  const float factor = to_float(scale);
  unrolled<kRunVectors>([&](int i) HMOPS_INLINE_LAMBDA {
    const auto pair = [&](int j) HMOPS_INLINE_LAMBDA { return bit_cast<uint64_t>(kE2M1Pairs[codes[2 * i + j]]); };
    run[i] = factor * Vec(TwoPairs{pair(0), pair(1)});
  });
}

#endif

#if defined(HMOPS_AVX2) || defined(HMOPS_NEON)
HMOPS_INLINE void decode_e2m1(const uint8_t* codes, float scale, Run& run) {
  constexpr E8M0 kOne{127};
  decode_e2m1(codes, kOne, run);
  unrolled<kRunVectors>([&](int i) HMOPS_INLINE_LAMBDA { run[i] *= scale; });
}
#endif

}  // namespace hmops
