#include "gemm/thin.h"

#include "gemm/tile.h"

namespace hmops {
namespace {

constexpr Index kChunk = 32;  // columns of b that meet every strip while the next are fetched

// Leaves the sum of the even lanes in lane 0, and of the odd lanes in lane 1.
template <int Distance = kLanes / 2>
HMOPS_INLINE Vec sum_pairs(Vec x) {
  if constexpr (Distance > 1) return sum_pairs<Distance / 2>(x + shuffle<Butterfly<Distance>>(x, x));
  return x;
}

// A strip's dot products with two columns of b at a time. The depth lies across the lanes, so nothing is transposed.
// Here `strip.b` holds b's columns.
template <int Height, class B>
__attribute__((noinline)) void dot_strip(const InnerProduct<B>& strip, Rows<float> target, Prefetcher& prefetcher) {
  constexpr Index kUnroll = PackedProduct::kDepthOfStep;
  const size_t vectors = size_t(strip.depth) / kLanes;
  const int tail = strip.depth % kLanes;
  for (Index column = 0; column < strip.columns; column += 2) {
    const B *left = strip.b[column], *right = strip.b[std::min(column + 1, strip.columns - 1)];
    // Loaded first, since a call would spill the sums.
    Vec tails[2] = {};
    if (tail) tails[0] = load(left + vectors * kLanes, tail), tails[1] = load(right + vectors * kLanes, tail);

    Vec sums[Height][2];
    const float* a[Height];
    for_rows<Height>(strip.a, [&](int row, float* start) HMOPS_INLINE_LAMBDA {
      a[row] = start;
      const Vec end = tail ? load(start + vectors * kLanes) : Vec{};
      sums[row][0] = end * tails[0], sums[row][1] = end * tails[1];
    });
    Index k = 0;
    const auto add_next = [&]() HMOPS_INLINE_LAMBDA {
      const Vec x = load(left + k), y = load(right + k);
#pragma GCC unroll 8
      for (int row = 0; row < Height; ++row) {
        const Vec z = in_register(load(a[row] + k));
        sums[row][0] = fma(z, x, sums[row][0]), sums[row][1] = fma(z, y, sums[row][1]);
      }
      k += kLanes;
    };
    for (size_t steps = vectors / kUnroll; steps > 0; --steps) {
      prefetcher.step();
      unrolled<kUnroll>([&](int) HMOPS_INLINE_LAMBDA { add_next(); });
    }
#pragma GCC unroll 1
    for (size_t rest = vectors % kUnroll; rest > 0; --rest) add_next();

#pragma GCC unroll 8
    for (int row = 0; row < Height; ++row) {
      interleave<1, 4>(sums[row][0], sums[row][1]);
      const Vec pair = sum_pairs(sums[row][0] + sums[row][1]);
      for (int i = 0; i < 2; ++i) {
        target[row][column + i] = strip.start.data ? strip.start[row][column + i] + pair[i] : pair[i];
      }
    }
  }
}

}  // namespace

void multiply_by_rows(const ThinProduct& product, Prefetcher& prefetcher) {
  const Matrix& b = product.b;
  dispatch(b.dtype, [&](auto type) {
    using B = decltype(type);
    const InnerProduct<B> whole{product.rows, b.rows, b.columns, product.a, {static_cast<B*>(b.data), b.row_step},
                                product.start};
    multiply_as<Floats>(whole, product.target, prefetcher);
  });
}

void multiply_by_columns(const ThinProduct& product, const Matrix& next) {
  const auto chunk = [](const Matrix& b, Index column) { return b.block(0, column, b.rows, kChunk); };
  for (Index column = 0; column < product.b.columns; column += kChunk) {
    const Matrix b = chunk(product.b, column);
    const Index steps =
        ceil_div(product.rows, kTileRows) * ceil_div(b.columns, 2) * (b.rows / kLanes / PackedProduct::kDepthOfStep);
    Prefetcher prefetcher(column + kChunk < product.b.columns ? chunk(product.b, column + kChunk) : chunk(next, 0), {},
                          steps);
    dispatch(b.dtype, [&](auto type) {
      using B = decltype(type);
      const InnerProduct<B> part{product.rows,
                                 b.rows,
                                 b.columns,
                                 product.a,
                                 {static_cast<B*>(b.data), b.column_step},
                                 product.start.from(0, column)};
      for_strips(part, [&](auto height, const InnerProduct<B>& strips, Index row) {
        for (Index i = 0; i < strips.rows; i += height) {
          dot_strip<height>(strips.row_range(i, i + height), product.target.from(row + i, column), prefetcher);
        }
      });
    });
  }
}

}  // namespace hmops
