// The parts of the runtime that need not be inlined.
#include <sys/mman.h>
#include <unistd.h>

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

void advise_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] size_t bytes, [[maybe_unused]] int threads) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1), end = (address + bytes) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // only advice: a refusal changes nothing
#ifdef MADV_POPULATE_WRITE
  // The ends are too short for a huge page. Mapping them in a few calls is cheaper than their hundreds of faults.
  const Index page = sysconf(_SC_PAGESIZE), head = ceil_div(begin - address, page);
  const Index pages = head + ceil_div(address + bytes - end, page);
  const auto populate = [page](uintptr_t origin, Index first, Index last) {
    if (first < last)
      madvise(reinterpret_cast<void*>(origin + first * page), (last - first) * page, MADV_POPULATE_WRITE);
  };
  const int workers = std::min(workers_for(pages / 64, kInfinity), threads);
  parallel(workers, [&](int worker) {
    const Range own = share(pages, worker, workers);
    populate(begin - head * page, own.begin, std::min(own.end, head));
    populate(end - head * page, std::max(own.begin, head), own.end);
  });
#endif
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
  advise_huge_pages(data, bytes, 1);  // the caller may be one of the workers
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
    store_each(to, count, [=](Index i, auto lanes) { return load(source + i, lanes); });
  });
}

void widen_rows(const Tensor& source, Index begin, Index end, float* target) {
  const Index height = source.size[1], width = source.size[2], items = height * width;
  const bool is_flat = width == 1 || source.stride[1] == width * source.stride[2];
  const Index step = source.stride[items == 1 ? 0 : width == 1 ? 1 : 2];
  if (is_flat && source.stride[0] == items * step) {
    return widen(source, source.offset(begin), step, (end - begin) * items, target);
  }
  const Index run = is_flat ? items : width;
  for (Index row = begin; row < end; ++row) {
    for (Index i = 0; i < items / run; ++i, target += run) widen(source, source.offset(row, i), step, run, target);
  }
}

DenseRows::DenseRows(const Tensor& source) : Tensor(source) {
  if (!source || stride[1] == 1) return;
  stride[1] = 1;
  if (size[1] == 1) return;
  const Index rows = source.stride[0] == 0 ? 1 : size[0];
  copy_ = Buffer<char>(rows * size[1] * item_size(dtype));
  data = copy_;
  stride[0] = rows == 1 ? 0 : size[1];
  dispatch(dtype, [&](auto type) {
    using T = decltype(type);
    constexpr Index kTile = 32;  // squares, so that a transposed source is read by whole cache lines
    parallel_for(rows, size[1], kTile, [&](Index begin, Index end) {
      for_pieces(begin, end, kTile, [&](Index top, Index height) {
        for_pieces(0, size[1], kTile, [&](Index left, Index width) {
          for (Index row = top; row < top + height; ++row) {
            for (Index i = left; i < left + width; ++i) *at<T>(row, i) = *source.at<T>(row, i);
          }
        });
      });
    });
  });
}

std::vector<Index> integers(const Tensor& source) {
  std::vector<Index> values(source.numel());
  const Tensor local = source;  // which the stores cannot alias
  for (Index i = 0, *to = values.data(); i < local.size[0]; ++i) {
    for (Index j = 0; j < local.size[1]; ++j) *to++ = local.integer(i, j);
  }
  return values;
}

}  // namespace hmops
