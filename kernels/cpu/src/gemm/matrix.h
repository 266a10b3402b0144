// A strided matrix of any floating-point dtype, and the two ways to bring one near the processor.
#pragma once

#include "kernel.h"

namespace hmops {

// Steps count elements. A Matrix without data tests false.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::Float32;
  Index rows = 0, columns = 0, row_step = 0, column_step = 0;

  explicit operator bool() const { return data != nullptr; }
  Matrix transposed() const { return {data, dtype, columns, rows, column_step, row_step}; }
  // Cut short at the matrix's edges.
  Matrix block(Index row, Index column, Index height, Index width) const {
    char* corner = static_cast<char*>(data) + (row * row_step + column * column_step) * item_size(dtype);
    return {corner, dtype, std::min(height, rows - row), std::min(width, columns - column), row_step, column_step};
  }
  Matrix row_range(Index begin, Index end) const { return block(begin, 0, end - begin, columns); }
  Matrix column_range(Index begin, Index end) const { return block(0, begin, rows, end - begin); }
};

// Two axes of a tensor, from the element at `offset` on.
inline Matrix matrix_of(const Tensor& tensor, int row_axis, int column_axis, Index offset = 0) {
  void* data = static_cast<char*>(tensor.data) + offset * item_size(tensor.dtype);
  return {data,
          tensor.dtype,
          tensor.size[row_axis],
          tensor.size[column_axis],
          tensor.stride[row_axis],
          tensor.stride[column_axis]};
}

// Rows of consecutive elements, `step` apart.
template <class T>
struct Rows {
  T* data = nullptr;
  Index step = 0;

  T* operator[](Index row) const { return data + row * step; }
  Rows from(Index row, Index column) const { return {data ? (*this)[row] + column : nullptr, step}; }
};

inline Matrix matrix_of(Rows<float> packed, Index rows, Index columns) {
  return {packed.data, DType::Float32, rows, columns, packed.step, 1};
}

// A step for packed rows: an odd number of cache lines, so that a column spreads over all the sets of a cache.
constexpr Index packed_step(Index columns) { return 16 * (ceil_div(columns, 16) | 1); }

// Copies `source` as float32. Each row is followed by zeros up to `width`, and on to the end of a vector.
void pack(const Matrix& source, Rows<float> target, Index width);

// Zeroes the whole vectors of each row that lie between `columns` and `width`.
inline void clear_columns(Rows<float> target, Index rows, Index columns, Index width) {
  for (Index column = round_up(columns, kLanes); column < width; column += kLanes) {
    for (Index row = 0; row < rows; ++row) store(target[row] + column, Vec{});
  }
}

// Asks for the cache lines of the next operands a few at a time, from inside the arithmetic on the present ones.
// Packing would otherwise wait for memory, and the hardware cannot guess where the next block lies.
class Prefetcher {
 public:
  Prefetcher() = default;
  // Spreads the requests over about `steps` calls of step().
  Prefetcher(const Matrix& first, const Matrix& second, Index steps) : runs_(runs_of(first)), then_(runs_of(second)) {
    burst_ = std::min(kLongestBurst, ceil_div(runs_.lines() + then_.lines(), std::max<Index>(steps, 1)));
    start_run();
  }

  HMOPS_INLINE void step() {
    if (line_ >= end_) return;
    const uintptr_t stop = std::min(end_, line_ + burst_ * kLine);
    uintptr_t line = line_;
    do __builtin_prefetch(reinterpret_cast<const void*>(line));
    while ((line += kLine) < stop);
    line_ = line;
    if (line >= end_) start_run();
  }

 private:
  static constexpr Index kLine = 64, kLongestBurst = 8;

  // Stretches of consecutive bytes.
  struct Runs {
    uintptr_t start = 0;
    Index count = 0, bytes = 0, step = 0;
    Index lines() const { return count * ceil_div(bytes, kLine); }
  };

  static Runs runs_of(const Matrix& block) {
    const Matrix m = block.column_step == 1 ? block : block.transposed();
    if (m.column_step != 1 || m.rows == 0 || m.columns == 0) return {};
    const uintptr_t start = reinterpret_cast<uintptr_t>(m.data);
    const Index item = item_size(m.dtype);
    if (m.row_step == m.columns) return {start, 1, m.rows * m.columns * item, 0};
    return {start, m.rows, m.columns * item, m.row_step * item};
  }

  HMOPS_INLINE void start_run() {
    if (runs_.count == 0) runs_ = std::exchange(then_, {});
    if (runs_.count == 0) return;
    line_ = runs_.start & -kLine;
    end_ = runs_.start + runs_.bytes;
    runs_.start += runs_.step;
    --runs_.count;
  }

  Runs runs_, then_;
  uintptr_t line_ = 0, end_ = 0;
  Index burst_ = 0;
};

}  // namespace hmops
