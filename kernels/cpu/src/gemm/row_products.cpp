#include "gemm/row_products.h"

#include "gemm/long_sums.h"

namespace hmops {
namespace {

constexpr Index kChunk = 1024;  // columns at a time: a dozen rows of them fit in the nearest caches

// Mixing.

constexpr int kMixTargets = 3, kMixVectors = 4;  // twelve sums, and whole cache lines of each row
constexpr Index kBytesAhead = 1024;              // of each source, to prefetch
constexpr Index kStreams = 8;                    // rows at a time, for the hardware prefetcher follows only so many

struct Mix {
  void* const* sources;
  Index source_count;
  const float* weights;
  Index weight_step;
  Index column, width;  // in the sources
};

template <int Targets, int Vectors, class T, class U, class Lanes>
HMOPS_INLINE void mix_tile(const Mix& mix, U* const* targets, const float* start, Index column, Lanes lanes) {
  Vec sums[Targets][Vectors] = {};
  const float* weights = mix.weights;
  for (Index i = 0; i < mix.source_count; ++i, weights += mix.weight_step) {
    const T* source = static_cast<const T*>(mix.sources[i]) + mix.column + column;
    unrolled<Vectors>([&](int v) HMOPS_INLINE_LAMBDA {
      if (v * kLanes * sizeof(T) % 64 == 0) __builtin_prefetch(source + v * kLanes + kBytesAhead / sizeof(T));
      const Vec x = load(source + v * kLanes, lanes);
      unrolled<Targets>([&](int j) HMOPS_INLINE_LAMBDA { sums[j][v] = fma(weights[j], x, sums[j][v]); });
    });
  }
  if (Targets == 1 && start) {
    unrolled<Vectors>([&](int v) HMOPS_INLINE_LAMBDA { sums[0][v] += load(start + column + v * kLanes, lanes); });
  }
  unrolled<Targets>([&](int j) HMOPS_INLINE_LAMBDA {
    if constexpr (Vectors == 1) store(targets[j] + column, sums[j][0], lanes);
    unrolled<Vectors / 2>([&](int pair) HMOPS_INLINE_LAMBDA {
      store_sums(targets[j] + column + 2 * pair * kLanes, sums[j][2 * pair], sums[j][2 * pair + 1]);
    });
  });
}

// `start`, if not null, is added to a single target.
template <int Targets, class T, class U>
__attribute__((noinline)) void mix_into(const Mix mix, void* const* starts, Index offset, const float* start) {
  U* targets[Targets];
  for (int j = 0; j < Targets; ++j) targets[j] = static_cast<U*>(starts[j]) + offset;
  Index column = 0;
  for (; column + kMixVectors * kLanes <= mix.width; column += kMixVectors * kLanes) {
    mix_tile<Targets, kMixVectors, T>(mix, targets, start, column, Whole{});
  }
  for_vectors(mix.width - column, [&](Index i, auto lanes) HMOPS_INLINE_LAMBDA {
    mix_tile<Targets, 1, T>(mix, targets, start, column + i, lanes);
  });
}

template <class T>
void mix_several(Mix mix, RowList targets) {
  constexpr decltype(&mix_into<1, T, T>) kMixers[kMixTargets] = {mix_into<1, T, T>, mix_into<2, T, T>,
                                                                 mix_into<3, T, T>};
  for (Index j = 0, count; j < targets.count; j += count, mix.weights += count) {
    count = targets.count - j == 4 ? 2 : std::min<Index>(kMixTargets, targets.count - j);
    kMixers[count - 1](mix, targets.starts + j, mix.column, nullptr);
  }
}

// One target of any dtype, from any number of sources.
template <class T>
void mix_through_floats(const Mix& mix, RowList target) {
  alignas(64) float sums[kChunk];
  void* const partial = sums;
  LongSums long_sums;
  for_pieces(0, std::max<Index>(mix.source_count, 1), kStreams, [&](Index i, Index count) {
    const Mix part{mix.sources + i, std::min(count, mix.source_count), mix.weights + i, 1, mix.column, mix.width};
    long_sums.before_term(sums, mix.width);
    mix_into<1, T, float>(part, &partial, 0, i > 0 ? sums : nullptr);
  });
  long_sums.finish(sums);
  narrow(sums, mix.width, {target.starts[0], target.dtype}, mix.column);
}

// Dot products.

constexpr int kDotRows = 3, kDotColumns = 4;
constexpr Index kWidthOfStep = 4 * kLanes;

// Whole vectors only. Rows of b past `columns` repeat the first, and their sums are dropped.
template <int Height, int Width, class T>
void dot_tile(void* const* a, void* const* b, Index columns, Range range, float* dots, Index step, Prefetcher* ahead) {
  const T *left[Height], *right[Width];
  for (int i = 0; i < Height; ++i) left[i] = static_cast<const T*>(a[i]);
  for (int j = 0; j < Width; ++j) right[j] = static_cast<const T*>(b[j < columns ? j : 0]);
  Vec sums[Height][Width] = {};
  for (Index k = range.begin; k < range.end; k += kLanes) {
    if (ahead && k % kWidthOfStep == 0) ahead->step();
    Vec x[Height];
    unrolled<Height>([&](int i) HMOPS_INLINE_LAMBDA { x[i] = load(left[i] + k); });
    unrolled<Width>([&](int j) HMOPS_INLINE_LAMBDA {
      const Vec y = in_register(load(right[j] + k));
      unrolled<Height>([&](int i) HMOPS_INLINE_LAMBDA { sums[i][j] = fma(x[i], y, sums[i][j]); });
    });
  }
  unrolled<Height * Width>([&](int k) HMOPS_INLINE_LAMBDA {
    if (k % Width < columns) dots[k / Width * step + k % Width] += sum_lanes(sums[k / Width][k % Width]);
  });
}

template <class T>
void dot_tails(RowList a, RowList b, Index column, int lanes, float* dots) {
  for_pieces(0, b.count, kDotColumns, [&](Index first, Index count) {
    Vec right[kDotColumns];
    for (Index j = 0; j < count; ++j) right[j] = load(static_cast<const T*>(b.starts[first + j]) + column, lanes);
    for (Index i = 0; i < a.count; ++i) {
      const Vec left = load(static_cast<const T*>(a.starts[i]) + column, lanes);
      for (Index j = 0; j < count; ++j) dots[i * b.count + first + j] += sum_lanes(left * right[j]);
    }
  });
}

template <class T>
void add_dots(RowList a, RowList b, Index width, float* dots, Prefetcher* prefetcher) {
  constexpr decltype(&dot_tile<1, 1, T>) kTiles[kDotRows][2] = {{dot_tile<1, 2, T>, dot_tile<1, 4, T>},
                                                                {dot_tile<2, 2, T>, dot_tile<2, 4, T>},
                                                                {dot_tile<3, 2, T>, dot_tile<3, 4, T>}};
  const Index whole = width / kLanes * kLanes;
  for_pieces(0, whole, kChunk, [&](Index column, Index length) {
    for_pieces(0, b.count, kDotColumns, [&](Index j, Index columns) {
      for (Index i = 0, rows; i < a.count; i += rows) {
        rows = a.count - i == 4 ? 2 : std::min<Index>(kDotRows, a.count - i);
        kTiles[rows - 1][columns > 2](a.starts + i, b.starts + j, columns, {column, column + length},
                                      dots + i * b.count + j, b.count, prefetcher);
      }
    });
  });
  if (whole < width) dot_tails<T>(a, b, whole, static_cast<int>(width - whole), dots);
}

}  // namespace

void mix_rows(RowList sources, const float* weights, RowList targets, Index width) {
  const bool is_direct = targets.count > 1 || (sources.dtype == targets.dtype && sources.count <= kStreams);
  dispatch(sources.dtype, [&](auto type) {
    for_pieces(0, width, kChunk, [&](Index column, Index length) {
      const Mix mix{sources.starts, sources.count, weights, targets.count, column, length};
      is_direct ? mix_several<decltype(type)>(mix, targets) : mix_through_floats<decltype(type)>(mix, targets);
    });
  });
}

void add_dots(RowList a, RowList b, Index width, float* dots, Prefetcher* prefetcher) {
  dispatch(a.dtype, [&](auto type) { add_dots<decltype(type)>(a, b, width, dots, prefetcher); });
}

Index steps_of_dots(Index a_rows, Index b_rows, Index width) {
  return ceil_div(a_rows, kDotRows) * ceil_div(b_rows, kDotColumns) * (width / kWidthOfStep);
}

}  // namespace hmops
