// Dual numbers: code written for a Vec, run on these, also gives the tangents of its results.
#pragma once

#include "simd/math.h"

namespace hmops {

struct Dual {
  Vec value, tangent;

  Dual() = default;
  Dual(Vec value, Vec tangent = Vec{}) : value(value), tangent(tangent) {}
};

HMOPS_INLINE Vec value_of(Vec x) { return x; }
HMOPS_INLINE Vec value_of(Dual x) { return x.value; }

HMOPS_INLINE Dual operator-(Dual a) { return {-a.value, -a.tangent}; }
HMOPS_INLINE Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.tangent + b.tangent}; }
HMOPS_INLINE Dual operator+(Dual a, float b) { return {a.value + b, a.tangent}; }
HMOPS_INLINE Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.tangent - b.tangent}; }
HMOPS_INLINE Dual operator*(Dual a, Dual b) {
  return {a.value * b.value, fma(a.tangent, b.value, a.value * b.tangent)};
}
HMOPS_INLINE Dual fma(Dual a, Dual b, Dual c) {
  return {fma(a.value, b.value, c.value), fma(a.tangent, b.value, fma(a.value, b.tangent, c.tangent))};
}

// Neither division forms the divisor's square, which could leave float32's range.
HMOPS_INLINE Dual operator/(Dual a, Dual b) {
  const Vec ratio = a.value / b.value;
  return {ratio, fma(-ratio, b.tangent, a.tangent) / b.value};
}
HMOPS_INLINE Dual operator/(float a, Dual b) {
  const Vec inverse = 1 / b.value, ratio = a * inverse;
  return {ratio, -ratio * (b.tangent * inverse)};
}

HMOPS_INLINE Dual& operator+=(Dual& a, Dual b) { return a = a + b; }
HMOPS_INLINE Dual& operator-=(Dual& a, Dual b) { return a = a - b; }
HMOPS_INLINE Dual& operator*=(Dual& a, Dual b) { return a = a * b; }
HMOPS_INLINE Dual& operator/=(Dual& a, Dual b) { return a = a / b; }

HMOPS_INLINE Dual exp_of_negative(Dual x) {
  const Vec value = exp_of_negative(x.value);
  return {value, value * x.tangent};
}

HMOPS_INLINE Vec zero_where(Mask mask, Vec x) { return mask ? Vec{} : x; }
HMOPS_INLINE Dual zero_where(Mask mask, Dual x) { return {zero_where(mask, x.value), zero_where(mask, x.tangent)}; }

}  // namespace hmops
