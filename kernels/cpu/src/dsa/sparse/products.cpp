#include "dsa/sparse/products.h"

namespace hmops::dsa::sparse {
namespace {

constexpr Index kLine = 16;  // floats

// The next strip's keys are prefetched meanwhile, since the hardware cannot guess where they lie.
template <int Vectors, class Terms>
__attribute__((noinline)) void dot_strips(Rows<float> bank, Keys keys, Index depth, Rows<float> columns,
                                          Rows<float> target) {
  constexpr int kHeight = 8 * Vectors <= kRegisters / 2 ? 8 : 6;
  const auto row = [=](Index slot) { return bank[keys.rows[std::min(slot, keys.count - 1)]]; };
  for (Index first = 0; first < keys.count; first += kHeight) {
    const float *left[kHeight], *next[kHeight], *right = columns.data;
    unrolled<kHeight>([&](int i) HMOPS_INLINE_LAMBDA { left[i] = row(first + i), next[i] = row(first + kHeight + i); });
    asm("" : "+m"(next));  // there are registers for only one of the two
    Sums<kHeight, Vectors, Terms> sums;
    for (Index k = 0; k < depth;) {
      unrolled<kHeight>([&](int i) HMOPS_INLINE_LAMBDA { __builtin_prefetch(next[i] + k); });
      for (const Index end = std::min(k + kLine, depth); k < end; ++k, advance(right, columns.step)) {
        sums.add([&](int i) HMOPS_INLINE_LAMBDA { return left[i] + k; }, right);
      }
    }
    unrolled<kHeight>([&](int i) HMOPS_INLINE_LAMBDA { sums.store_row(i, target[first + i]); });
  }
}

template <int Height, int Vectors>
__attribute__((noinline)) void weigh_tile(const float* const* keys, Index count, Index column, Index ahead,
                                          Rows<float> weights, bool adds, Rows<float> target) {
  Sums<Height, Vectors> sums;
  const float* left = weights.data;
  for (Index slot = 0; slot < count; ++slot, advance(left, weights.step)) {
    __builtin_prefetch(keys[slot] + ahead);
    if constexpr (Vectors * kLanes > 2 * kLine) __builtin_prefetch(keys[slot] + ahead + kLine);
    sums.add([&](int i) HMOPS_INLINE_LAMBDA { return left + i; }, keys[slot] + column);
  }
  unrolled<Height>([&](int i)
                       HMOPS_INLINE_LAMBDA { adds ? sums.add_row_to(i, target[i]) : sums.store_row(i, target[i]); });
}

}  // namespace

Bank::Bank(const Tensor& entries, const Tensor& rope, const Tensor& window, Packing packing, bool weighs)
    : packing(packing) {
  const Tensor& some = entries ? entries : window;
  const Index entry_rows = entries ? entries.size[1] : 0, rope_width = rope ? rope.size[3] : 0;
  rows_each = entry_rows + (window ? window.size[1] : 0);
  rows = some.size[0] * rows_each;
  main_width = some.size[3];
  width = main_width + rope_width;
  depth = packing.words(main_width) + packing.words(rope_width);
  // A row has room for the rope's last vector, wherever that starts. Prefetches reach past the last row.
  const auto allocate = [&](Buffer<float>& buffer, Index columns) {
    const Index step = packed_step(columns + (rope ? kLanes : 0));
    buffer = Buffer<float>(rows * step + 2 * kWide * kLanes);
    return Rows<float>{buffer, step};
  };
  words = allocate(words_, depth);
  floats = !packing.paired ? words : weighs ? allocate(floats_, width) : Rows<float>{};

  std::mutex mutex;
  parallel_for(rows, width, [&](Index begin, Index end) {
    int least = kNoExponent;
    for (Index row = begin, count; row < end; row += count) {
      const Index batch = row / rows_each, local = row % rows_each;
      const bool is_entry = local < entry_rows;
      count = std::min(end - row, (is_entry ? entry_rows : rows_each) - local);
      const auto copy = [&](const Tensor& part, Index first, Index column) {
        const Matrix source = matrix_of(part, 1, 3, part.offset(batch)).row_range(first, first + count);
        least = std::min(least, packing.pack_rows(source, words.from(row, packing.words(column))));
        if (floats_) pack(source, floats.from(row, column), 0);
      };
      is_entry ? copy(entries, local, 0) : copy(window, local - entry_rows, 0);
      if (rope) copy(rope, local, main_width);
    }
    const std::lock_guard lock(mutex);
    exponent = std::min(exponent, least);
  });
}

void Bank::weigh(Keys keys, Rows<float> weights, Index heads, Index columns, Rows<float> target) const {
  constexpr Index kSlots = 64;  // a panel of so many keys stays in the first cache for all heads
  if (keys.count == 0) std::fill(target[0], target[heads], 0.0f);
  for_pieces(0, keys.count, kSlots, [&](Index first, Index count) {
    const float* pointers[kSlots];
    for (Index slot = 0; slot < count; ++slot) pointers[slot] = floats[keys.rows[first + slot]];
    for_panels(columns, [&](auto vectors, Index column) {
      for_head_strips(heads, [&](auto height, Index head) {
        // The first two strips each ask for half of the next panel.
        const Index ahead = column + vectors * kLanes + (head > 0) * vectors * kLanes / 2;
        weigh_tile<height, vectors>(pointers, count, column, ahead, weights.from(first, head), first > 0,
                                    target.from(head, column));
      });
    });
  });
}

void Query::take(int side, const Matrix& main, const Matrix& rope) {
  const Rows<float> target{packed_ + side * side_, columns_};
  exponents_[side] = bank_.packing.pack_columns(main, target, side_);
  if (!rope) return;
  const int exponent = bank_.packing.pack_columns(rope, target.from(bank_.packing.words(main.columns), 0), side_);
  exponents_[side] = std::min(exponents_[side], exponent);
}

void Query::dots(Keys keys, Rows<float> target) const {
  constexpr Index kSlots = 96;  // so many keys stay in the second cache for all heads
  bank_.packing.with_terms(bank_.exponent, std::min(exponents_[0], exponents_[1]), [&](auto terms) {
    for_pieces(0, keys.count, columns_ > kWide * kLanes ? kSlots : keys.count, [&](Index first, Index count) {
      for_panels(columns_, [&](auto vectors, Index column) {
        dot_strips<vectors, decltype(terms)>(bank_.words, {keys.rows + first, count}, bank_.depth,
                                             {packed_ + column, columns_}, target.from(first, column));
      });
    });
  });
}

}  // namespace hmops::dsa::sparse
