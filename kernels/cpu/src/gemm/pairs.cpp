#include "gemm/pairs.h"

#include "gemm/tile.h"

#ifdef HMOPS_AVX512_BF16

namespace hmops {
namespace {

// Packing.

typedef uint16_t Numbers __attribute__((vector_size(sizeof(Vec))));

HMOPS_INLINE uint32_t first_numbers(Index count) { return (uint64_t{1} << std::clamp<Index>(count, 0, 32)) - 1; }

// `count` lines of `length` consecutive numbers, read as vectors of pairs with zeros past the edges.
template <bool Across>
class Lines {
 public:
  explicit Lines(const Matrix& m)
      : data_{static_cast<const BFloat16*>(m.data), m.row_step}, count_(m.rows), length_(m.columns) {}

  // A pair is of two lines if Across, else of one.
  Index rows() const { return Across ? ceil_div(count_, 2) : count_; }
  Index columns() const { return Across ? length_ : ceil_div(length_, 2); }

  template <class Inside>
  HMOPS_INLINE Vec read(Index row, Index column, Inside) {
    __m512i pairs;
    if constexpr (Across) {
      const uint32_t even = Inside{} ? 0xffff : first_numbers(length_ - column),
                     odd = Inside{} || 2 * row + 1 < count_ ? even : 0;
      const __m512i order = __m512i(Bits(lane_numbers()) * 0x10001u + 0x200000u);
      const BFloat16* from = data_[2 * row] + column;
      pairs = _mm512_permutex2var_epi16(_mm512_castsi256_si512(_mm256_maskz_loadu_epi16(even, from)), order,
                                        _mm512_castsi256_si512(_mm256_maskz_loadu_epi16(odd, from + data_.step)));
    } else {
      pairs = _mm512_maskz_loadu_epi16(Inside{} ? ~0u : first_numbers(length_ - 2 * column), data_[row] + 2 * column);
    }
    const Numbers key = Numbers(pairs) + Numbers(pairs) - 1;  // drops the sign, and makes zero the largest
    least_ = key < least_ ? key : least_;
    return Vec(pairs);
  }

  // Up to here, reads need no mask.
  Index inner_rows() const { return Across ? count_ / 2 : count_; }
  Index inner_columns() const { return (Across ? length_ : length_ / 2) / kLanes * kLanes; }

  // One too low for a power of two, which is on the safe side.
  int least_exponent() const {
    const Ints low = Ints(Bits(least_) & 0xffffu), high = Ints(Bits(least_) >> 16);
    return static_cast<int>(-max_lanes(-__builtin_convertvector(low < high ? low : high, Vec))) >> 8;
  }

 private:
  Rows<const BFloat16> data_;
  Index count_, length_;
  Numbers least_ = ~Numbers{};
};

template <class Source>
int copy_pairs(Source source, Rows<float> target) {
  const Index columns = source.columns();
  for (Index row = 0; row < source.rows(); ++row) {
    const Index inner = row < source.inner_rows() ? source.inner_columns() : 0;
    float* const to = target[row];
    Index i = 0;
    for (; i + 4 * kLanes <= inner; i += 4 * kLanes) {
      unrolled<4>([&](int v) HMOPS_INLINE_LAMBDA {
        store(to + i + v * kLanes, source.read(row, i + v * kLanes, std::true_type{}));
      });
    }
    for (; i < columns; i += kLanes) store(to + i, source.read(row, i, std::false_type{}));
  }
  return source.least_exponent();
}

template <class Source>
int transpose_pairs(Source source, Rows<float> target) {
  for (Index row = 0; row < source.rows(); row += kLanes) {
    for (Index column = 0; column < source.columns(); column += kLanes) {
      Vec square[kLanes];
      if (row + kLanes <= source.inner_rows() && column < source.inner_columns()) {
        unrolled<kLanes>([&](int i)
                             HMOPS_INLINE_LAMBDA { square[i] = source.read(row + i, column, std::true_type{}); });
      } else {
        unrolled<kLanes>([&](int i) HMOPS_INLINE_LAMBDA {
          square[i] = row + i < source.rows() ? source.read(row + i, column, std::false_type{}) : Vec{};
        });
      }
      transpose(square);
      float* to = target[column] + row;
      unrolled<kLanes>([&](int i) HMOPS_INLINE_LAMBDA {
        if (column + i < source.columns()) store(to, square[i]);
        advance(to, target.step);
      });
    }
  }
  return source.least_exponent();
}

}  // namespace

int pack_left_pairs(const Matrix& a, Rows<float> target) {
  return a.column_step == 1 ? copy_pairs(Lines<false>(a), target)
                            : transpose_pairs(Lines<true>(a.transposed()), target);
}

int pack_right_pairs(const Matrix& b, Rows<float> target, Index width) {
  clear_columns(target, ceil_div(b.rows, 2), b.columns, width);
  return b.column_step == 1 ? copy_pairs(Lines<true>(b), target)
                            : transpose_pairs(Lines<false>(b.transposed()), target);
}

template <class T>
void multiply_pairs(const PairedProduct& product, Rows<T> target, Prefetcher& prefetcher) {
  with_pair_terms(product.a_exponent, product.b_exponent,
                  [&](auto terms) { multiply_as<decltype(terms)>(product, target, prefetcher); });
}

template void multiply_pairs(const PairedProduct&, Rows<float>, Prefetcher&);
template void multiply_pairs(const PairedProduct&, Rows<BFloat16>, Prefetcher&);

}  // namespace hmops

#endif
