// A torch tensor as kernels see it, and the ways to read its rows whatever their dtype and strides.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "simd/scalar.h"

namespace hmops {

using Index = int64_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Reaches Python as ValueError. Any other exception becomes RuntimeError, or MemoryError.
using ValueError = std::invalid_argument;

enum class DType { Float32, BFloat16, Float16, Int32, Int64, Bool, UInt8 };

constexpr Index item_size(DType dtype) {
  constexpr Index sizes[] = {4, 2, 2, 4, 8, 1, 1};
  return sizes[static_cast<int>(dtype)];
}

// Strides count elements. Axes past `ndim` have size 1 and stride 0. None arrives as a Tensor that tests false.
struct Tensor {
  static constexpr int kMaxDims = 5;

  void* data = nullptr;
  DType dtype = DType::Float32;
  int ndim = -1;
  Index size[kMaxDims] = {1, 1, 1, 1, 1};
  Index stride[kMaxDims] = {};

  explicit operator bool() const { return ndim >= 0; }
  Index numel() const { return size[0] * size[1] * size[2] * size[3] * size[4]; }
  Index offset(Index i, Index j = 0, Index k = 0, Index l = 0) const {
    return i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3];
  }
  template <class T>
  T* at(Index i = 0, Index j = 0, Index k = 0, Index l = 0) const {
    return static_cast<T*>(data) + offset(i, j, k, l);
  }
  void* address(Index i, Index j = 0) const { return static_cast<char*>(data) + offset(i, j) * item_size(dtype); }
  Index integer(Index i, Index j = 0) const { return dtype == DType::Int32 ? *at<int32_t>(i, j) : *at<int64_t>(i, j); }
};

inline Tensor float_matrix(float* data, Index rows, Index columns) {
  return {data, DType::Float32, 2, {rows, columns, 1, 1, 1}, {columns, 1}};
}

// A fresh contiguous result. The binding asks for huge pages on a large one, which saves most of its page faults.
struct Output : Tensor {};

// Calls `body` with a value of the floating-point type that `dtype` names.
template <class Body>
void dispatch(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::Float32:
      return body(float{});
    case DType::BFloat16:
      return body(BFloat16{});
    case DType::Float16:
      return body(Float16{});
    default:
      throw std::logic_error("expected a floating-point tensor");
  }
}

// Copies `count` elements, `step` apart from `offset` on, as float32.
void widen(const Tensor& source, Index offset, Index step, Index count, float* target);

// Rounds `count` numbers into consecutive elements from `offset` on.
void narrow(const float* source, Index count, const Tensor& target, Index offset);

// The same elements as `widen` gives, but read in place if they already are consecutive float32.
inline const float* widened(const Tensor& source, Index offset, Index step, Index count, float* spare) {
  if (source.dtype == DType::Float32 && step == 1) return source.at<float>() + offset;
  widen(source, offset, step, count, spare);
  return spare;
}

// Copies rows [begin, end) of a tensor of up to three axes as contiguous float32.
void widen_rows(const Tensor& source, Index begin, Index end, float* target);

// An int32 or int64 vector or matrix, row by row.
std::vector<Index> integers(const Tensor& source);

}  // namespace hmops
