// Scratch memory.
#pragma once

#include <cstdlib>
#include <cstring>
#include <memory>

#include "runtime/tensor.h"

namespace hmops {

void* allocate(Index count, size_t item_bytes);
void advise_huge_pages(void* start, size_t bytes, int threads);

// Uninitialised, and aligned to a cache line.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(Index count) : data_(static_cast<T*>(allocate(count, sizeof(T)))) {}
  static Buffer zeros(Index count) {
    Buffer buffer(count);
    if (count > 0) std::memset(static_cast<void*>(buffer.get()), 0, count * sizeof(T));
    return buffer;
  }

  T* get() const { return data_.get(); }
  operator T*() const { return get(); }

 private:
  struct Free {
    void operator()(T* data) const { std::free(data); }
  };
  std::unique_ptr<T, Free> data_;
};

// A matrix whose rows are consecutive elements: the tensor itself if they are, else a copy.
struct DenseRows : Tensor {
  DenseRows(const Tensor& source);

 private:
  Buffer<char> copy_;
};

}  // namespace hmops
