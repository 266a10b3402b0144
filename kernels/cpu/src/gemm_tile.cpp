// The innermost loops of a matrix product: a tile of sums in registers, fed one column of a and one row of b at a time.
#include "gemm.h"

namespace hmops {
namespace {

template <int Height>
struct Tile {
  Vec sums[Height][kTileVectors] = {};

  template <class Body>
  static HMOPS_INLINE void for_each(const Body& body) {
#pragma GCC unroll 8
    for (int row = 0; row < Height; ++row) {
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) body(row, v);
    }
  }

  HMOPS_INLINE void add_outer(const float* a, Index a_step, const float* b) {
    for_each([&](int row, int v)
                 HMOPS_INLINE_LAMBDA { sums[row][v] = fma(a[row * a_step], load(b + v * kLanes), sums[row][v]); });
  }
};

// `Height` rows of the product, from `first` on.
template <int Height, class T>
void multiply_strip(const PackedProduct& product, Index first, Rows<T> target, Prefetcher& prefetcher) {
  constexpr Index kUnroll = PackedProduct::kDepthOfStep;
  const Index a_step = product.a.step, b_step = product.b.step;
  for (Index column = 0; column < product.columns; column += kPanel) {
    const Rows<float> start = product.start.from(first, column);
    const Rows<T> to = target.from(first, column);
#pragma GCC unroll 8
    for (int row = 0; row < Height; ++row) {
      if (start.data) __builtin_prefetch(start[row]);
      __builtin_prefetch(to[row], 1);
    }

    Tile<Height> tile;
    const float *a = product.a[first], *b = product.b.data + column;
    for (Index steps = product.depth / kUnroll; steps > 0; --steps, a += kUnroll) {
      prefetcher.step();
#pragma GCC unroll 4
      for (int k = 0; k < kUnroll; ++k, b += b_step) tile.add_outer(a + k, a_step, b);
    }
#pragma GCC unroll 1
    for (Index rest = product.depth % kUnroll; rest > 0; --rest, ++a, b += b_step) tile.add_outer(a, a_step, b);

    // Added last, so that a long sum is one of short sums and loses fewer bits.
    if (start.data) {
      tile.for_each([&](int row, int v) HMOPS_INLINE_LAMBDA { tile.sums[row][v] += load(start[row] + v * kLanes); });
    }
    tile.for_each([&](int row, int v) HMOPS_INLINE_LAMBDA { store(to[row] + v * kLanes, tile.sums[row][v]); });
  }
}

}  // namespace

template <class T>
void multiply(const PackedProduct& product, Rows<T> target, Prefetcher& prefetcher) {
  static constexpr decltype(&multiply_strip<1, T>) kStrips[kTileRows] = {multiply_strip<1, T>, multiply_strip<2, T>,
                                                                         multiply_strip<3, T>, multiply_strip<4, T>,
                                                                         multiply_strip<5, T>, multiply_strip<6, T>};
  for (Index row = 0, height; row < product.rows; row += height) {
    // The last two strips share their rows evenly: a low one has too few sums to hide the latency of an fma.
    const Index left = product.rows - row;
    height = left <= kTileRows ? left : std::min<Index>(kTileRows, ceil_div(left, 2));
    kStrips[height - 1](product, row, target, prefetcher);
  }
}

template void multiply(const PackedProduct&, Rows<float>, Prefetcher&);
template void multiply(const PackedProduct&, Rows<BFloat16>, Prefetcher&);
template void multiply(const PackedProduct&, Rows<Float16>, Prefetcher&);

}  // namespace hmops
