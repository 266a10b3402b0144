// Thin products with a coded b. They read the codes once, in the order of memory, and store no decoded number.
#include "gemm/decoders.h"
#include "gemm/tile.h"

namespace hmops {
namespace {

// For a transposed b: the dot products of a strip of a with each stored row. The depth lies across the lanes.
template <int Height, class Decoder>
__attribute__((noinline)) void dot_rows(const PackedProduct& strip, Decoder decoder, Rows<float> target) {
  // Enough independent sums to hide the latency of an fma.
  constexpr int kChains = std::min(kRunVectors, Height <= 2 ? 4 : Height <= 4 ? 2 : 1);
  const Index runs = ceil_div(strip.depth, kRun);
  for (Index column = 0; column < strip.columns; ++column, decoder.next_row()) {
    Vec sums[Height][kChains] = {};
    for (Index i = 0; i < runs; ++i) {
      Run run;
      decoder.prefetch(i);
      decoder.decode(i, run);
      unrolled<kRunVectors>([&](int v) HMOPS_INLINE_LAMBDA {
        unrolled<Height>([&](int row) HMOPS_INLINE_LAMBDA {
          Vec& sum = sums[row][v % kChains];
          sum = fma(load(strip.a[row] + i * kRun + v * kLanes), run[v], sum);
        });
      });
    }
    unrolled<Height>([&](int row) HMOPS_INLINE_LAMBDA {
      Vec sum = sums[row][0];
      unrolled<kChains - 1>([&](int chain) HMOPS_INLINE_LAMBDA { sum += sums[row][chain + 1]; });
      target[row][column] = (strip.start.data ? strip.start[row][column] : 0) + sum_lanes(sum);
    });
  }
}

// For a b as stored: adds the multiples of its next `Depth` rows to every row of sums, which stay in the first cache.
// A run is too wide for a tile of sums in registers, so the decoded runs take their place.
template <int Depth, class Decoder>
HMOPS_INLINE void add_rows(Index rows, Rows<float> a, Decoder& decoder, Index runs, Rows<float> sums) {
  Decoder decoders[Depth];
  unrolled<Depth>([&](int k) HMOPS_INLINE_LAMBDA { decoders[k] = decoder, decoder.next_row(); });
  for (Index i = 0; i < runs; ++i) {
    Run b[Depth];
    unrolled<Depth>([&](int k) HMOPS_INLINE_LAMBDA { decoders[k].prefetch(i), decoders[k].decode(i, b[k]); });
    const float* factors = a.data;
    float* to = sums.data + i * kRun;
    for (Index row = 0; row < rows; ++row, advance(factors, a.step), advance(to, sums.step)) {
      Vec splats[Depth];
      unrolled<Depth>([&](int k) HMOPS_INLINE_LAMBDA { splats[k] = splat(factors[k]); });
      unrolled<kRunVectors>([&](int v) HMOPS_INLINE_LAMBDA {
        Vec sum = load(to + v * kLanes);
        unrolled<Depth>([&](int k) HMOPS_INLINE_LAMBDA { sum = fma(splats[k], b[k][v], sum); });
        store(to + v * kLanes, sum);
      });
    }
  }
}

template <class Decoder>
__attribute__((noinline)) void add_all_rows(Index rows, Rows<float> a, Decoder decoder, Index depth, Index runs,
                                            Rows<float> sums) {
  constexpr int kDepth = kRegisters / 2 / kRunVectors;
  Index k = 0;
  for (; k + kDepth <= depth; k += kDepth) add_rows<kDepth>(rows, a.from(0, k), decoder, runs, sums);
  for (; k < depth; ++k) add_rows<1>(rows, a.from(0, k), decoder, runs, sums);
}

}  // namespace

void multiply_thin(Index rows, Rows<float> a, const CodedMatrix& b, Rows<float> start, Rows<float> target) {
  with_decoder(b, [&](auto decoder) {
    if (b.is_transposed) {
      const PackedProduct product{rows, b.stored_columns(), b.stored_rows(), a, {}, start};
      for_strips(product, [&](auto height, const PackedProduct& strips, Index row) {
        for (Index i = 0; i < strips.rows; i += height) {
          dot_rows<height>(strips.row_range(i, i + height), decoder, target.from(row + i, 0));
        }
      });
      return;
    }
    // From zero, and `start` last, so that a long sum is one of short sums.
    const Index width = b.runs() * kRun, step = packed_step(width);
    const Buffer<float> sums = Buffer<float>::zeros(rows * step);
    add_all_rows(rows, a, decoder, b.stored_rows(), b.runs(), {sums, step});
    for (Index row = 0; row < rows; ++row) {
      for (Index i = 0; i < width; i += kLanes) {
        store(target[row] + i, load(sums + row * step + i) + (start.data ? load(start[row] + i) : Vec{}));
      }
    }
  });
}

}  // namespace hmops
