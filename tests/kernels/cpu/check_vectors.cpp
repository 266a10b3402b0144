// Checks the vector layer of one instruction set against scalar arithmetic in double. Exits with 1 at the first fault.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "simd/math.h"

namespace hmops {
namespace {

void require(bool holds, const char* what, double input) {
  if (holds) return;
  std::printf("%s is wrong at %a\n", what, input);
  std::exit(1);
}

bool same(float a, float b) { return std::isnan(a) ? std::isnan(b) : bit_cast<uint32_t>(a) == bit_cast<uint32_t>(b); }

Vec counting_from(float first) { return __builtin_convertvector(lane_numbers(), Vec) + first; }

// A sign, an exponent and `Fraction` bits, decoded from the definition. Infinity counts as the next power of two.
template <int Fraction>
double magnitude_of(uint32_t bits) {
  const int exponent = (bits & 0x7fff) >> Fraction, bias = (1 << (14 - Fraction)) - 1;
  const uint32_t digits = (bits & ((1 << Fraction) - 1)) | (exponent ? 1 << Fraction : 0);
  return std::ldexp(digits, std::max(exponent, 1) - bias - Fraction);
}

template <class T>
void require_rounds_to(float x, uint32_t expected) {
  T vector[kLanes], scalar, first[2 * kLanes], second[2 * kLanes];
  store_pair(first, splat(x), Vec{});
  store_pair(second, Vec{}, splat(x));
  store(vector, splat(x));
  store(&scalar, x);
  for (const T result : {vector[0], vector[kLanes - 1], scalar, first[1], second[kLanes + 1]}) {
    require(std::isnan(x) ? std::isnan(to_float(result)) : result.bits == expected, "narrowing", x);
  }
}

// Every value of the format, every midpoint between two, and the floats on either side of it.
template <class T, int Fraction>
void check_conversions() {
  constexpr uint32_t kInfinite = 0x7fff >> Fraction << Fraction;
  for (uint32_t bits = 0; bits < 0x10000; ++bits) {
    const uint32_t size = bits & 0x7fff;
    const float sign = bits >> 15 ? -1 : 1;
    const float value = size > kInfinite ? kNaN : sign * (size == kInfinite ? kInfinity : magnitude_of<Fraction>(bits));
    T stored[kLanes] = {};
    stored[bits % kLanes].bits = static_cast<uint16_t>(bits);
    require(same(load(stored)[bits % kLanes], value) && same(to_float(stored[bits % kLanes]), value), "widening", bits);
    require_rounds_to<T>(value, bits);
    if (size >= kInfinite) continue;
    const float middle = sign * (magnitude_of<Fraction>(bits) + magnitude_of<Fraction>(bits + 1)) / 2;
    require_rounds_to<T>(std::nextafter(middle, 0.0f), bits);
    require_rounds_to<T>(middle, bits + bits % 2);
    require_rounds_to<T>(std::nextafter(middle, sign * kInfinity), bits + 1);
  }
  require_rounds_to<T>(FLT_MAX, kInfinite);
  for (const uint32_t nan : {0x7f800001u, 0x7fffffffu, 0xffffffffu}) require_rounds_to<T>(bit_cast<float>(nan), 0);
}

// The elements end at a page that cannot be touched.
template <class T>
void check_tails() {
  const size_t page = sysconf(_SC_PAGESIZE);
  char* pages = static_cast<char*>(mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  require(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0, "the guard page", 0);
  for (int count = 0; count <= kLanes; ++count) {
    T* const start = reinterpret_cast<T*>(pages + page) - count;
    store(start, counting_from(1), count);
    const Vec x = load(start, count), filled = padded(x, count, -1);
    require(to_float(start[-1]) == 0, "a partial store", count);
    for (int lane = 0; lane < kLanes; ++lane) {
      require(x[lane] == (lane < count ? lane + 1 : 0), "a partial load", count);
      require(filled[lane] == (lane < count ? lane + 1 : -1), "padded", count);
    }
  }
}

template <class T>
void check_order() {
  T stored[4 * kLanes] = {};
  store_each(stored, 4 * kLanes - 1, [](int64_t i, auto) { return counting_from(i + 1); });
  for (int i = 0; i < 4 * kLanes; ++i) require(to_float(stored[i]) == (i + 1) % (4 * kLanes), "store_each", i);
}

void check_lanes() {
  Vec rows[kLanes];
  for (int i = 0; i < kLanes; ++i) rows[i] = counting_from(i * kLanes);
  transpose(rows);
  for (int i = 0; i < kLanes; ++i) {
    for (int j = 0; j < kLanes; ++j) require(rows[i][j] == j * kLanes + i, "transpose", i);
    const Mask only = lane_numbers() == i;
    require(lane_bits(only) == 1u << i && any(only), "lane_bits", i);
    require(max_lanes(only ? splat(-1) : splat(-2)) == -1, "max_lanes", i);
  }
  require(!any(Mask{}), "any", 0);
  require(sum_lanes(counting_from(1)) == kLanes * (kLanes + 1) / 2, "sum_lanes", 0);
  require(fma(splat(2), splat(3), splat(4))[kLanes - 1] == 10, "fma", 0);
  volatile float nan = kNaN;  // which keeps the compiler from answering for the processor
  require(max(splat(nan), splat(1))[0] == 1 && std::isnan(max(splat(1), splat(nan))[0]), "max", nan);
  require(min(splat(nan), splat(1))[0] == 1 && std::isnan(min(splat(1), splat(nan))[0]), "min", nan);
}

// Half a million floats spread over every exponent, and the special ones.
void check_function(const char* name, double most_ulps, Vec (*function)(Vec), double (*exact)(double)) {
  double worst = 0;
  const auto check = [&](Vec x) {
    const Vec y = function(x);
    for (int lane = 0; lane < kLanes; ++lane) {
      const double expected = exact(x[lane]);
      const float rounded = static_cast<float>(expected);
      if (!std::isfinite(rounded)) {
        require(same(y[lane], rounded), name, x[lane]);
        continue;
      }
      const double ulp = std::ldexp(1.0, std::max(std::ilogb(rounded), -126) - 23);
      const double error = std::abs(y[lane] - expected) / ulp;
      require(error <= most_ulps, name, x[lane]);
      worst = std::max(worst, error);
    }
  };
  constexpr uint32_t kStep = 8191;
  for (uint64_t bits = 0; bits < 1ull << 32; bits += kStep * kLanes)
    check(Vec(Bits(lane_numbers()) * kStep + uint32_t(bits)));
  for (const float x : {0.0f, 1.0f, FLT_TRUE_MIN, FLT_MIN, FLT_MAX, 88.72283f, 88.72284f, 103.9f, kInfinity, kNaN}) {
    check(splat(x));
    check(splat(-x));
  }
  std::printf("%s: at most %.2f ulp\n", name, worst);
}

double exact_sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

void check_all() {
  check_conversions<BFloat16, 7>();
  check_conversions<Float16, 10>();
  check_tails<float>();
  check_tails<BFloat16>();
  check_tails<Float16>();
  check_order<float>();
  check_order<BFloat16>();
  check_order<Float16>();
  check_lanes();
  check_function(
      "exp_of_negative", 2, [](Vec x) { return exp_of_negative(-abs(x)); },
      [](double x) { return std::exp(-std::abs(x)); });
  check_function(
      "sqrt", 0.5, [](Vec x) { return sqrt(x); }, std::sqrt);
  check_function(
      "exp", 2, [](Vec x) { return exp(x); }, std::exp);
  check_function(
      "log", 2, [](Vec x) { return log(x); }, std::log);
  check_function(
      "log1p", 2, [](Vec x) { return log1p(x); }, std::log1p);
  check_function(
      "sigmoid", 3, [](Vec x) { return sigmoid(x); }, exact_sigmoid);
  check_function(
      "sigmoids, of x", 3, [](Vec x) { return sigmoids(x).of_x; }, exact_sigmoid);
  check_function(
      "sigmoids, of -x", 3, [](Vec x) { return sigmoids(-x).of_minus_x; }, exact_sigmoid);
  std::printf("the vector layer of %d lanes is right\n", kLanes);
}

}  // namespace
}  // namespace hmops

int main() { hmops::check_all(); }
