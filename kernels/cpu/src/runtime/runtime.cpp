// The parts of the runtime that need not be inlined.
#include <sys/mman.h>

#include <exception>
#include <new>

#include "kernel.h"

namespace hmops {

thread_local int max_workers = 1;

void run_workers(int workers, void (*call)(const void*, int), const void* body) {
  if (workers <= 1) return call(body, 0);
  std::vector<std::exception_ptr> errors(workers);
  // The whole team, since libgomp ends the threads that a smaller one leaves out and torch would then restart them.
  // A loop, so that the results are the same even if OpenMP grants fewer threads.
#ifdef _OPENMP
#pragma omp parallel for schedule(static, 1) num_threads(max_workers)
#endif
  for (int worker = 0; worker < workers; ++worker) {
    try {
      call(body, worker);
    } catch (...) {
      errors[worker] = std::current_exception();
    }
  }
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

void advise_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1), end = (address + bytes) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // only advice: a refusal changes nothing
#endif
}

void* allocate(Index count, size_t item_bytes) {
  constexpr size_t kCacheLine = 64;
  void* data = nullptr;
  size_t bytes;
  if (count == 0) return nullptr;
  if (__builtin_mul_overflow(count, item_bytes, &bytes) || posix_memalign(&data, kCacheLine, bytes)) {
    throw std::bad_alloc();
  }
  advise_huge_pages(data, bytes);
  return data;
}

void widen(const Tensor& source, Index offset, Index step, Index count, float* target) {
  dispatch(source.dtype, [=, &source](auto type) {
    const auto* from = source.at<decltype(type)>() + offset;
    if (step == 1) {
      for_vectors(count, [=](Index i, auto lanes) { store(target + i, load(from + i, lanes), lanes); });
    } else {
      for (Index i = 0; i < count; ++i) target[i] = to_float(from[i * step]);
    }
  });
}

void narrow(const float* source, Index count, const Tensor& target, Index offset) {
  dispatch(target.dtype, [=, &target](auto type) {
    auto* to = target.at<decltype(type)>() + offset;
    for_vectors(count, [=](Index i, auto lanes) { store(to + i, load(source + i, lanes), lanes); });
  });
}

std::vector<Index> integers(const Tensor& source) {
  std::vector<Index> values;
  values.reserve(source.numel());
  for (Index i = 0; i < source.size[0]; ++i) {
    for (Index j = 0; j < source.size[1]; ++j) values.push_back(source.integer(i, j));
  }
  return values;
}

}  // namespace hmops
