// Packing: the one place where a matrix's dtype and strides matter.
#include "matrix.h"

namespace hmops {
namespace {

template <class T>
void pack_rows(Rows<const T> source, Index rows, Index columns, Rows<float> target) {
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
  for (int i = 0; i < kLanes; ++i) square[i] = i < count ? load(source[i], length) : Vec{};
  transpose(square);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i < length) store(target[i], square[i]);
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
    if (source.row_step == 1) return pack_columns<T>({data, source.column_step}, source.rows, source.columns, target);
    pack_elements<T>(source, target);
  });
  for (Index column = round_up(source.columns, kLanes); column < width; column += kLanes) {
    for (Index row = 0; row < source.rows; ++row) store(target[row] + column, Vec{});
  }
}

}  // namespace hmops
