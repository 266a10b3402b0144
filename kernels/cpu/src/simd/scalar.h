// The 16-bit floating-point formats, one number at a time. Narrowing rounds to nearest, ties to even.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

#define HMOPS_INLINE inline __attribute__((always_inline))
#define HMOPS_INLINE_LAMBDA __attribute__((always_inline))

namespace hmops {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class To, class From>
HMOPS_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// These formulas take one number or a vector: F holds floats and U as many uint32_t.

template <class U, class F>
HMOPS_INLINE U bfloat16_in_high_half(F x) {
  const U bits = bit_cast<U>(x);
  return x == x ? bits + 0x7fffu + (bits >> 16 & 1u) : U{} + 0x7fc00000u;  // the carry could turn a NaN into a number
}

template <class F, class U>
HMOPS_INLINE F float16_value(U half) {
  const U magnitude = (half & 0x7fffu) << 13;
  const U normal = magnitude + (112u << 23);
  const U subnormal = bit_cast<U>(bit_cast<F>(normal + (1u << 23)) - 0x1p-14f);
  const U finite = magnitude < (1u << 23) ? subnormal : normal;
  return bit_cast<F>((magnitude >= (31u << 23) ? magnitude | 0x7f800000u : finite) | (half & 0x8000u) << 16);
}

template <class U, class F>
HMOPS_INLINE U float16_bits(F x) {
  const U bits = bit_cast<U>(x), magnitude = bits & 0x7fffffffu;
  const U normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  const U subnormal = bit_cast<U>(bit_cast<F>(magnitude) + 0.5f) - 0x3f000000u;  // the sum rounds to a step of 2^-24
  const U finite = magnitude < (113u << 23) ? subnormal : normal;
  const U special = magnitude > 0x7f800000u ? U{} + 0x7e00u : U{} + 0x7c00u;
  return (magnitude >= (143u << 23) ? special : finite) | (bits >> 16 & 0x8000u);
}

HMOPS_INLINE float to_float(float x) { return x; }
HMOPS_INLINE float to_float(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
HMOPS_INLINE float to_float(Float16 x) { return float16_value<float>(uint32_t{x.bits}); }

HMOPS_INLINE void store(float* to, float x) { *to = x; }
HMOPS_INLINE void store(BFloat16* to, float x) { to->bits = uint16_t(bfloat16_in_high_half<uint32_t>(x) >> 16); }
HMOPS_INLINE void store(Float16* to, float x) { to->bits = uint16_t(float16_bits<uint32_t>(x)); }

}  // namespace hmops
