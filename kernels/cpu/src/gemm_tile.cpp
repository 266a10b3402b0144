// Products of packed operands.
#include "gemm_tile.h"

namespace hmops {
namespace {

// Rounds `count` floats, a whole number of panels.
template <class T>
HMOPS_INLINE void round_panels(const float* from, Index count, T* to) {
  for (Index i = 0; i < count; i += kLanes) store(to + i, load(from + i));
}

#ifdef HMOPS_AVX2
// Rounding costs a shallow product as much as its sums. With the halves of sixteen numbers apart it takes fewer steps.
HMOPS_INLINE void round_panels(const float* from, Index count, BFloat16* to) {
  const __m256i halves_apart =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  __m256 nans = {};
  for (Index i = 0; i < count; i += 2 * kLanes) {
    const Vec x = load(from + i), y = load(from + i + kLanes);
    nans = _mm256_or_ps(nans, _mm256_cmp_ps(x, y, _CMP_UNORD_Q));
    const __m256i first = _mm256_shuffle_epi8(__m256i(x), halves_apart);
    const __m256i second = _mm256_shuffle_epi8(__m256i(y), halves_apart);
    const __m256i low = _mm256_unpacklo_epi64(first, second), high = _mm256_unpackhi_epi64(first, second);
    // The carry out of low + 0x7fff + high's last bit is the top bit of this average.
    const __m256i average =
        _mm256_avg_epu16(low, _mm256_or_si256(_mm256_and_si256(high, _mm256_set1_epi16(1)), _mm256_set1_epi16(0x7ffe)));
    const __m256i rounded = _mm256_add_epi16(high, _mm256_srli_epi16(average, 15));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + i), _mm256_permute4x64_epi64(rounded, 0b11'01'10'00));
  }
  if (_mm256_movemask_ps(nans)) round_panels<BFloat16>(from, count, to);  // the carry could turn a NaN into a number
}
#endif

void multiply_into(const PackedProduct& product, Rows<float> target, Prefetcher& prefetcher) {
  for_strips(product, [&](auto height, const PackedProduct& strip, Index row) {
    multiply_strip<height>(strip, target.from(row, 0), prefetcher);
  });
}

template <class T>
void multiply_into(const PackedProduct& product, Rows<T> target, Prefetcher& prefetcher) {
  constexpr Index kChunk = 128, kLine = 64 / sizeof(T);
  alignas(64) float sums[kTileRows][kChunk];
  for_strips(product, [&](auto height, const PackedProduct& strip, Index first) {
    for (Index column = 0; column < strip.columns; column += kChunk) {
      const Index width = std::min(kChunk, strip.columns - column);
      const Rows<T> to = target.from(first, column);
      for (Index i = 0; i < width; i += kLine) {
        for_rows<height>(to.from(0, i), [](int, T* line) { __builtin_prefetch(line, 1); });
      }
      const PackedProduct chunk{
          height, strip.depth, width, strip.a, strip.b.from(0, column), strip.start.from(0, column)};
      multiply_strip<height>(chunk, Rows<float>{sums[0], kChunk}, prefetcher);
      for (int row = 0; row < strip.rows; ++row) round_panels(sums[row], width, to[row]);
    }
  });
}

}  // namespace

template <class T>
void multiply(const PackedProduct& product, Rows<T> target, Prefetcher& prefetcher) {
  multiply_into(product, target, prefetcher);
}

template void multiply(const PackedProduct&, Rows<float>, Prefetcher&);
template void multiply(const PackedProduct&, Rows<BFloat16>, Prefetcher&);
template void multiply(const PackedProduct&, Rows<Float16>, Prefetcher&);

}  // namespace hmops
