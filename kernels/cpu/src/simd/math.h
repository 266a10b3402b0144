// Elementary functions of a Vec, within 2 ulp over all of float32: subnormals, infinities and NaN included.
#pragma once

#include "simd/vec.h"

namespace hmops {

// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// c0 + c1·x + c2·x² + ...
template <class... Rest>
HMOPS_INLINE Vec polynomial(Vec x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(c0);
  } else {
    return fma(polynomial(x, rest...), x, c0);
  }
}

// exp(x) is 2^exponent times the result, for |x| up to 150.
HMOPS_INLINE Vec exp_mantissa(Vec x, Bits& exponent) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vec shifted = fma(x, splat(1.44269504f), kRounder), n = shifted - kRounder;
  exponent = Bits(shifted) - bit_cast<uint32_t>(kRounder);
  const Vec r = fma(-kLn2Low, n, fma(-kLn2High, n, x));
  return polynomial(r, 1.0f, 1.0f, 0.49999994f, 0.166665211f, 0.041668389f, 0.00836873613f, 0.0013814558f);
}

HMOPS_INLINE Vec exp(Vec x) {
  Bits exponent;
  const Vec mantissa = exp_mantissa(min(splat(89), max(splat(-105), x)), exponent);
  // Two factors reach the subnormals and infinity, and round once.
  const Bits half = Bits(Ints(exponent) >> 1);
  return mantissa * Vec((half + 127) << 23) * Vec((exponent - half + 127) << 23);
}

// The same bits in fewer steps, for x up to 0.
HMOPS_INLINE Vec exp_of_negative(Vec x) {
  Bits exponent;
  const Vec mantissa = exp_mantissa(max(splat(-105), x), exponent);
  return mantissa * Vec((exponent + (127 + 64)) << 23) * 0x1p-64f;
}

// log(2^exponent · (1 + f)), for 1 + f between √½ and √2.
HMOPS_INLINE Vec log_reduced(Vec f, Vec exponent) {
  const Vec rest = polynomial(f, -0.5f, 0.333333313f, -0.250008225f, 0.200012267f, -0.166233569f, 0.142017618f,
                              -0.131601945f, 0.127615497f, -0.0763442963f);
  return fma(kLn2High, exponent, f + fma(f * f, rest, kLn2Low * exponent));
}

HMOPS_INLINE Vec log(Vec x) {
  constexpr uint32_t kSqrtHalf = 0x3f3504f3;
  const Mask subnormal = x < 0x1p-126f;
  const Bits bits = Bits(subnormal ? x * 0x1p23f : x) - kSqrtHalf;
  const Vec exponent = __builtin_convertvector((Ints(bits) >> 23) - (subnormal & 23), Vec);
  const Vec result = log_reduced(Vec((bits & 0x7fffffu) + kSqrtHalf) - 1, exponent);
  const Vec special = x == 0 ? splat(-kInfinity) : x < 0 ? splat(kNaN) : x;
  return (x > 0) & (x < kInfinity) ? result : special;
}

HMOPS_INLINE Vec log1p(Vec x) {
  const Vec sum = 1 + x, lost = x - (sum - 1);
  return log(sum) + ((sum > 0) & (sum < kInfinity) ? lost / sum : Vec{});
}

// σ(x) and σ(−x), each to full relative accuracy (3 ulp) however small it is.
struct Sigmoids {
  Vec of_x, of_minus_x;
};
HMOPS_INLINE Sigmoids sigmoids(Vec x) {
  const Vec e = exp_of_negative(-abs(x)), large = 1 / (1 + e), small = e * large;
  return {x < 0 ? small : large, x < 0 ? large : small};
}
HMOPS_INLINE Vec sigmoid(Vec x) {
  const Vec e = exp_of_negative(-abs(x));
  return (x < 0 ? e : splat(1)) / (1 + e);
}

}  // namespace hmops
