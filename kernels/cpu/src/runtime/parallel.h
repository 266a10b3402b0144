// Threads. They are OpenMP's, and so the ones that torch already keeps.
#pragma once

#include <algorithm>
#include <atomic>

#include "runtime/tensor.h"

namespace hmops {

// torch.get_num_threads() of the calling thread, set by the binding before each kernel.
extern thread_local int max_workers;

// How many workers `tasks` independent tasks are worth, if together they take about `work` scalar operations.
inline int workers_for(Index tasks, double work) {
  constexpr double kWorthAThread = 1 << 16;  // a few microseconds, which is what waking one costs
  return static_cast<int>(std::max(1.0, std::min({double(max_workers), double(tasks), work / kWorthAThread})));
}

void run_workers(int workers, void (*call)(const void* body, int worker), const void* body);

// Calls body(worker) once for each worker, and rethrows what any of them threw. Workers may run one after another,
// so one may wait only for a task that another has already begun.
template <class Body>
void parallel(int workers, const Body& body) {
  run_workers(
      workers, [](const void* erased, int worker) { (*static_cast<const Body*>(erased))(worker); }, &body);
}

struct Range {
  Index begin, end;
};

// One worker's even share of [0, count), cut at multiples of `unit`.
inline Range share(Index count, int worker, int workers, Index unit = 1) {
  const Index units = ceil_div(count, unit);
  return {std::min(count, units * worker / workers * unit), std::min(count, units * (worker + 1) / workers * unit)};
}

// Calls body(begin, end) on even shares of [0, count). An item takes about `cost` scalar operations.
template <class Body>
void parallel_for(Index count, double cost, Index unit, const Body& body) {
  const int workers = workers_for(ceil_div(count, unit), count * cost);
  parallel(workers, [&](int worker) {
    const Range range = share(count, worker, workers, unit);
    body(range.begin, range.end);
  });
}
template <class Body>
void parallel_for(Index count, double cost, const Body& body) {
  parallel_for(count, cost, 1, body);
}

// Calls body(first, count) on consecutive pieces of [begin, end), each of `size` but the last.
template <class Body>
HMOPS_INLINE void for_pieces(Index begin, Index end, Index size, const Body& body) {
  for (Index first = begin; first < end; first += size) body(first, std::min(size, end - first));
}

// Hands out uneven tasks in order: `for (Index task; queue.pop(task);)` in each worker. Which worker gets a task
// varies from run to run, so no result may depend on it.
class TaskQueue {
 public:
  explicit TaskQueue(Index count) : count_(count) {}
  bool pop(Index& task) { return (task = next_.fetch_add(1, std::memory_order_relaxed)) < count_; }

 private:
  std::atomic<Index> next_{0};
  Index count_;
};

}  // namespace hmops
