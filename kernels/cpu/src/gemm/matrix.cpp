// Packing: the one place where a matrix's dtype and strides matter.
#include "gemm/matrix.h"

namespace hmops {
namespace {

constexpr bool kLowHalfComesFirst = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__;

template <class T>
void pack_rows(Rows<const T> source, Index rows, Index columns, Rows<float> target) {
  if (columns == 16) {  // one panel on most instruction sets, and too short for a loop
    for (Index row = 0; row < rows; ++row) {
      for (int i = 0; i < 16; i += kLanes) store(target[row] + i, load(source[row] + i));
    }
    return;
  }
  for (Index row = 0; row < rows; ++row) {
    const T* from = source[row];
    float* to = target[row];
    for_vectors(columns, [=](Index i, auto lanes) { store(to + i, load(from + i, lanes)); });
  }
}

// Transposes `count` lines of `length` elements, both at most kLanes.
template <class T, class Count, class Length>
HMOPS_INLINE void pack_square(Rows<const T> source, Count count, Length length, Rows<float> target) {
  Vec square[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i, advance(source.data, source.step))
    square[i] = i < count ? load(source.data, length) : Vec{};
  transpose(square);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i, advance(target.data, target.step)) {
    if (i < length) store(target.data, square[i]);
  }
}

template <class T>
void pack_columns(Rows<const T> source, Index rows, Index columns, Rows<float> target) {
  for_vectors(columns, [=](Index column, auto count) {
    for_vectors(rows, [=](Index row, auto length) HMOPS_INLINE_LAMBDA {
      pack_square<T>({source[column] + row, source.step}, count, length, {target[row] + column, target.step});
    });
  });
}

// Two bfloat16 move through the shuffles as one lane, which halves their number.
void pack_column_pairs(Rows<const BFloat16> source, Index rows, Index columns, Rows<float> target) {
  for (Index column = 0; column < columns; column += kLanes) {
    for (Index row = 0; row < rows; row += 2 * kLanes) {
      Vec square[kLanes];
      const BFloat16* from = source[column] + row;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i, advance(from, source.step)) std::memcpy(&square[i], from, sizeof(Vec));
      transpose(square);
      float* to = target[row] + column;
#pragma GCC unroll 32
      for (int i = 0; i < 2 * kLanes; ++i, advance(to, target.step)) {
        const Bits pair = Bits(square[i / 2]);
        store(to, Vec((i % 2 == 0) == kLowHalfComesFirst ? pair << 16 : pair & 0xffff0000u));
      }
    }
  }
}

template <class T>
void pack_transposed(Rows<const T> source, Index rows, Index columns, Rows<float> target) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Index height = rows - rows % (2 * kLanes), width = columns - columns % kLanes;
    pack_column_pairs(source, height, width, target);
    pack_columns(source.from(0, height), rows - height, width, target.from(height, 0));
    pack_columns(source.from(width, 0), rows, columns - width, target.from(0, width));
  } else {
    pack_columns(source, rows, columns, target);
  }
}

template <class T>
void pack_elements(const Matrix& source, Rows<float> target) {
  for (Index row = 0; row < source.rows; ++row) {
    const T* from = static_cast<const T*>(source.data) + row * source.row_step;
    for (Index i = 0; i < source.columns; ++i) target[row][i] = to_float(from[i * source.column_step]);
    std::fill(target[row] + source.columns, target[row] + round_up(source.columns, kLanes), 0.0f);
  }
}

}  // namespace

void pack(const Matrix& source, Rows<float> target, Index width) {
  dispatch(source.dtype, [&](auto type) {
    using T = decltype(type);
    const T* data = static_cast<const T*>(source.data);
    if (source.column_step == 1) return pack_rows<T>({data, source.row_step}, source.rows, source.columns, target);
    if (source.row_step == 1)
      return pack_transposed<T>({data, source.column_step}, source.rows, source.columns, target);
    pack_elements<T>(source, target);
  });
  clear_columns(target, source.rows, source.columns, width);
}

}  // namespace hmops
