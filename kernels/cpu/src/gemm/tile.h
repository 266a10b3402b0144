// The innermost loops of a matrix product: a tile of sums in registers, fed a column of a and a row of b at a time.
#pragma once

#include "gemm/gemm.h"

namespace hmops {

// Calls body(row, pointer to the row).
template <int Height, class T, class Body>
HMOPS_INLINE void for_rows(Rows<T> rows, const Body& body) {
#pragma GCC unroll 8
  for (int row = 0; row < Height; ++row, advance(rows.data, rows.step)) body(row, rows.data);
}

template <int Height, Index Width, bool ForWriting, class T>
HMOPS_INLINE void prefetch_tile(Rows<T> tile) {
  for_rows<Height>(tile, [](int, T* row) HMOPS_INLINE_LAMBDA {
    for (Index i = 0; i < Width; i += 64 / sizeof(T)) __builtin_prefetch(row + i, ForWriting);
  });
}

// How wide a tile is, and how it adds one element of a times a vector of b.
struct Floats {
  static constexpr int kVectors = kTileVectors;
  static HMOPS_INLINE Vec add(const float* a, Vec b, Vec sum) { return fma(*a, b, sum); }
};

template <int Height, class Terms, class B>
struct Tile {
  Vec sums[Height][Terms::kVectors] = {};
  const float* a[Height];
  const B* b;

  HMOPS_INLINE void add_outer(Index k, Index b_step) {
#pragma GCC unroll 8
    for (int row = 0; row < Height; ++row) {
#pragma GCC unroll 4
      for (int v = 0; v < Terms::kVectors; ++v)
        sums[row][v] = Terms::add(a[row] + k, load(b + v * kLanes), sums[row][v]);
    }
    advance(b, b_step);
  }

  // Moves on through `Depth` columns of a and rows of b.
  template <int Depth>
  HMOPS_INLINE void add_next(Index b_step) {
    if constexpr (std::is_same_v<B, float>) {
#pragma GCC unroll 8
      for (int k = 0; k < Depth; ++k) add_outer(k, b_step);
    } else {  // widening takes the last register, and GCC would spill the unrolled loop
#pragma GCC unroll 1
      for (int k = 0; k < Depth; ++k) add_outer(k, b_step);
    }
#pragma GCC unroll 8
    for (int row = 0; row < Height; ++row) advance(a[row], Depth);
  }

  // Calls body(two neighbouring sums, their address in `rows`).
  template <class T, class Body>
  HMOPS_INLINE void for_sums(Rows<T> rows, const Body& body) {
    for_rows<Height>(rows, [&](int row, T* address) HMOPS_INLINE_LAMBDA {
#pragma GCC unroll 4
      for (int v = 0; v < Terms::kVectors; v += 2) body(sums[row][v], sums[row][v + 1], address + v * kLanes);
    });
  }

  template <class T>
  HMOPS_INLINE void write(Rows<T> target) {
    if constexpr (std::is_same_v<T, float> || kRegisters > 16) {
      for_sums(target, [](Vec a, Vec b, T* at) HMOPS_INLINE_LAMBDA { store_sums(at, a, b); });
    } else {  // beside a conversion, GCC would keep the sums in memory all along
      static_assert(Terms::kVectors == 2);
      alignas(64) float spilled[Height][2 * kLanes];
      write(Rows<float>{spilled[0], 2 * kLanes});
      asm("" : "+m"(spilled));
      for_rows<Height>(target, [&](int row, T* to) HMOPS_INLINE_LAMBDA {
        store_sums(to, load(spilled[row]), load(spilled[row] + kLanes));
      });
    }
  }
};

// A product whose rows are whole strips of `Height`. One call takes them all.
template <int Height, class Terms, class B, class T>
__attribute__((noinline)) void multiply_strips(const InnerProduct<B>& product, Rows<T> target, Prefetcher& prefetcher) {
  constexpr Index kUnroll = PackedProduct::kDepthOfStep, kWidth = Terms::kVectors * kLanes;
  constexpr Index kDepthToPrefetch = 16;  // a shallower tile is done before the lines would come
  const Index b_step = product.b.step;
  for (Index first = 0; first < product.rows; first += Height) {
    for (Index column = 0; column < product.columns; column += kWidth) {
      const Rows<float> start = product.start.from(first, column);
      const Rows<T> to = target.from(first, column);
      if (product.depth >= kDepthToPrefetch) {
        if (start.data) prefetch_tile<Height, kWidth, false>(start);
        prefetch_tile<Height, kWidth, true>(to);
      }

      Tile<Height, Terms, B> tile;
      for_rows<Height>(Rows<float>{product.a[first], product.a.step}, [&](int row, float* a) { tile.a[row] = a; });
      tile.b = product.b.data + column;
      for (size_t steps = size_t(product.depth) / kUnroll; steps > 0; --steps) {
        prefetcher.step();
        tile.template add_next<kUnroll>(b_step);
      }
#pragma GCC unroll 1
      for (size_t rest = size_t(product.depth) % kUnroll; rest > 0; --rest) tile.template add_next<1>(b_step);

      // Added last, so that a long sum is one of short sums and loses fewer bits.
      if (start.data) {
        tile.for_sums(start,
                      [](Vec& a, Vec& b, float* at) HMOPS_INLINE_LAMBDA { a += load(at), b += load(at + kLanes); });
      }
      tile.write(to);
    }
  }
}

// Calls body(height, part, first row) on parts made of strips, whose height is a constant of at most kTileRows.
template <class B, class Body>
HMOPS_INLINE void for_strips(const InnerProduct<B>& product, const Body& body) {
  for (Index row = 0, rows; row < product.rows; row += rows) {
    // The last two strips share their rows evenly: a low one has too few sums to hide the latency of an fma.
    const Index left = product.rows - row, strips = ceil_div(left, kTileRows);
    const Index height = strips > 2 ? kTileRows : ceil_div(left, strips);
    rows = left % height == 0 ? left : std::max<Index>(strips - 2, 1) * height;
    const InnerProduct<B> part = product.row_range(row, row + rows);
    static_assert(kTileRows == 6);
    switch (height) {
      case 1:
        body(std::integral_constant<int, 1>{}, part, row);
        break;
      case 2:
        body(std::integral_constant<int, 2>{}, part, row);
        break;
      case 3:
        body(std::integral_constant<int, 3>{}, part, row);
        break;
      case 4:
        body(std::integral_constant<int, 4>{}, part, row);
        break;
      case 5:
        body(std::integral_constant<int, 5>{}, part, row);
        break;
      case 6:
        body(std::integral_constant<int, 6>{}, part, row);
        break;
    }
  }
}

template <class Terms, class B, class T>
HMOPS_INLINE void multiply_as(const InnerProduct<B>& product, Rows<T> target, Prefetcher& prefetcher) {
  for_strips(product, [&](auto height, const InnerProduct<B>& strips, Index row) {
    multiply_strips<height, Terms>(strips, target.from(row, 0), prefetcher);
  });
}

}  // namespace hmops
