// The innermost loops of a matrix product: a tile of sums in registers, fed a column of a and a row of b at a time.
#include "gemm.h"

namespace hmops {
namespace {

// Calls body(row, pointer to the row).
template <int Height, class T, class Body>
HMOPS_INLINE void for_rows(Rows<T> rows, const Body& body) {
#pragma GCC unroll 8
  for (int row = 0; row < Height; ++row, advance(rows.data, rows.step)) body(row, rows.data);
}

template <int Height>
struct Tile {
  Vec sums[Height][kTileVectors] = {};
  const float *a[Height], *b;

  // Moves on through `Depth` columns of a and rows of b.
  template <int Depth>
  HMOPS_INLINE void add_next(Index b_step) {
#pragma GCC unroll 8
    for (int k = 0; k < Depth; ++k, advance(b, b_step)) {
#pragma GCC unroll 8
      for (int row = 0; row < Height; ++row) {
#pragma GCC unroll 4
        for (int v = 0; v < kTileVectors; ++v) sums[row][v] = fma(a[row][k], load(b + v * kLanes), sums[row][v]);
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < Height; ++row) advance(a[row], Depth);
  }

  // Calls body(sum, its address in `rows`).
  template <class T, class Body>
  HMOPS_INLINE void for_sums(Rows<T> rows, const Body& body) {
    for_rows<Height>(rows, [&](int row, T* address) HMOPS_INLINE_LAMBDA {
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) body(sums[row][v], address + v * kLanes);
    });
  }
};

// A product of `Height` rows. It stores only float32: with a conversion in the same function, GCC spills the sums.
template <int Height>
void multiply_strip(const PackedProduct& strip, Rows<float> target, Prefetcher& prefetcher) {
  constexpr Index kUnroll = PackedProduct::kDepthOfStep;
  const Index b_step = strip.b.step;
  for (Index column = 0; column < strip.columns; column += kPanel) {
    const Rows<float> start = strip.start.from(0, column), to = target.from(0, column);
    if (start.data) for_rows<Height>(start, [](int, float* line) { __builtin_prefetch(line); });
    for_rows<Height>(to, [](int, float* line) { __builtin_prefetch(line, 1); });

    Tile<Height> tile;
    for_rows<Height>(strip.a, [&](int row, float* a) { tile.a[row] = a; });
    tile.b = strip.b.data + column;
    for (size_t steps = size_t(strip.depth) / kUnroll; steps > 0; --steps) {
      prefetcher.step();
      tile.template add_next<kUnroll>(b_step);
    }
#pragma GCC unroll 1
    for (size_t rest = size_t(strip.depth) % kUnroll; rest > 0; --rest) tile.template add_next<1>(b_step);

    // Added last, so that a long sum is one of short sums and loses fewer bits.
    if (start.data) tile.for_sums(start, [](Vec& sum, float* address) HMOPS_INLINE_LAMBDA { sum += load(address); });
    tile.for_sums(to, [](Vec sum, float* address) HMOPS_INLINE_LAMBDA { store(address, sum); });
  }
}

void multiply_rows(const PackedProduct& strip, Rows<float> target, Prefetcher& prefetcher) {
  static constexpr decltype(&multiply_strip<1>) kByHeight[kTileRows] = {
      multiply_strip<1>, multiply_strip<2>, multiply_strip<3>, multiply_strip<4>, multiply_strip<5>, multiply_strip<6>};
  kByHeight[strip.rows - 1](strip, target, prefetcher);
}

template <class T>
void multiply_rows(const PackedProduct& strip, Rows<T> target, Prefetcher& prefetcher) {
  constexpr Index kChunk = 128, kLine = 64 / sizeof(T);
  alignas(64) float sums[kTileRows][kChunk];
  for (Index column = 0; column < strip.columns; column += kChunk) {
    const Index width = std::min(kChunk, strip.columns - column);
    for (Index row = 0; row < strip.rows; ++row) {
      for (Index i = 0; i < width; i += kLine) __builtin_prefetch(target[row] + column + i, 1);
    }
    const PackedProduct chunk{
        strip.rows, strip.depth, width, strip.a, strip.b.from(0, column), strip.start.from(0, column)};
    multiply_rows(chunk, Rows<float>{sums[0], kChunk}, prefetcher);
    for (Index row = 0; row < strip.rows; ++row) {
      T* to = target[row] + column;
#pragma GCC unroll 2
      for (Index i = 0; i < width; i += kLanes) store(to + i, load(sums[row] + i));
    }
  }
}

}  // namespace

template <class T>
void multiply(const PackedProduct& product, Rows<T> target, Prefetcher& prefetcher) {
  PackedProduct strip = product;
  for (Index row = 0; row < product.rows; row += strip.rows) {
    // The last two strips share their rows evenly: a low one has too few sums to hide the latency of an fma.
    const Index left = product.rows - row;
    strip.rows = left <= kTileRows ? left : std::min<Index>(kTileRows, ceil_div(left, 2));
    strip.a = product.a.from(row, 0);
    strip.start = product.start.from(row, 0);
    multiply_rows(strip, target.from(row, 0), prefetcher);
  }
}

template void multiply(const PackedProduct&, Rows<float>, Prefetcher&);
template void multiply(const PackedProduct&, Rows<BFloat16>, Prefetcher&);
template void multiply(const PackedProduct&, Rows<Float16>, Prefetcher&);

}  // namespace hmops
