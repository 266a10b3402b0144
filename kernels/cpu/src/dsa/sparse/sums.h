// A tile of sums in registers, for products whose rows lie anywhere.
#pragma once

#include "gemm/pairs.h"
#include "gemm/tile.h"

namespace hmops::dsa::sparse {

constexpr int kWide = kRegisters == 32 ? 4 : 2;  // the most vectors across a tile
constexpr Index kSpareRows = 8;                  // a tile may reach this far past its last row
constexpr int kNoExponent = 255;                 // the smallest exponent among no numbers

template <int Count>
using Constant = std::integral_constant<int, Count>;

template <int Height, int Vectors, class Terms = Floats>
struct Sums {
  Vec at[Height][Vectors] = {};

  // Adds the number at left(i) times the vectors at `right` to each row i.
  template <class Left>
  HMOPS_INLINE void add(const Left& left, const float* right) {
    Vec factors[Vectors];
    unrolled<Vectors>([&](int v) HMOPS_INLINE_LAMBDA { factors[v] = in_register(load(right + v * kLanes)); });
    unrolled<Height>([&](int i) HMOPS_INLINE_LAMBDA {
      unrolled<Vectors>([&](int v) HMOPS_INLINE_LAMBDA { at[i][v] = Terms::add(left(i), factors[v], at[i][v]); });
    });
  }

  HMOPS_INLINE void store_row(int i, float* row) const {
    unrolled<Vectors>([&](int v) HMOPS_INLINE_LAMBDA { store(row + v * kLanes, at[i][v]); });
  }
  HMOPS_INLINE void add_row_to(int i, float* row) const {
    unrolled<Vectors>([&](int v) HMOPS_INLINE_LAMBDA { store(row + v * kLanes, load(row + v * kLanes) + at[i][v]); });
  }
};

// Calls body(vectors, first column) on panels that cover `columns`, and end within a vector of them.
template <class Body>
HMOPS_INLINE void for_panels(Index columns, const Body& body) {
  Index column = 0;
  for (; columns - column > (kWide - 1) * kLanes; column += kWide * kLanes) body(Constant<kWide>{}, column);
  if (kWide > 2 && columns - column > kLanes) body(Constant<2>{}, column), column += 2 * kLanes;
  if (column < columns) body(Constant<1>{}, column);
}

// Calls body(height, first head) on strips that cover the heads. A power of two from 4 on wastes no row.
template <class Body>
HMOPS_INLINE void for_head_strips(Index heads, const Body& body) {
  for (Index head = 0; head < heads;) {
    if (heads - head <= 4 || heads - head == 8) {
      body(Constant<4>{}, head), head += 4;
    } else {
      body(Constant<6>{}, head), head += 6;
    }
  }
}

// How the two sides of a dot product are packed: in words that are floats or, if `paired`, pairs of bfloat16.
struct Packing {
  bool paired;

  // For operands [batch, rows, heads, width], some of which may be None.
  Packing(std::initializer_list<const Tensor*> operands)
      : paired(std::all_of(operands.begin(), operands.end(), [](const Tensor* t) {
          return !*t || (can_pair(matrix_of(*t, 2, 3)) && t->stride[3] == 1);
        })) {}

  Index words(Index numbers) const { return paired ? ceil_div(numbers, 2) : numbers; }

  // These pack [rows, depth] as it is, or transposed and filled up to `width`. They give the smallest exponent.
  int pack_rows(const Matrix& source, Rows<float> target) const {
    if constexpr (kHasPairs) {
      if (paired) return pack_left_pairs(source, target);
    }
    return pack(source, target, 0), kNoExponent;
  }
  int pack_columns(const Matrix& source, Rows<float> target, Index width) const {
    if constexpr (kHasPairs) {
      if (paired) return pack_right_pairs(source.transposed(), target, width);
    }
    return pack(source.transposed(), target, width), kNoExponent;
  }

  template <class Body>
  void with_terms([[maybe_unused]] int left_exponent, [[maybe_unused]] int right_exponent, const Body& body) const {
#ifdef HMOPS_AVX512_BF16
    if (paired) return with_pair_terms(left_exponent, right_exponent, body);
#endif
    body(Floats{});
  }
};

// One query's [heads, width] of a tensor [batch, queries, heads, width], or no matrix for None.
inline Matrix heads_of(const Tensor& tensor, Index batch, Index token) {
  return tensor ? matrix_of(tensor, 2, 3, tensor.offset(batch, token)) : Matrix{};
}

}  // namespace hmops::dsa::sparse
