// Threads. They are OpenMP's, and so the ones that torch already keeps.
#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "runtime/tensor.h"

namespace hmops {

// torch.get_num_threads() of the calling thread, set by the binding before each kernel.
extern thread_local int max_workers;

// Lowers it for a while.
class WorkerLimit {
 public:
  explicit WorkerLimit(int workers) : previous_(std::exchange(max_workers, workers)) {}
  WorkerLimit(const WorkerLimit&) = delete;
  ~WorkerLimit() { max_workers = previous_; }

 private:
  int previous_;
};

constexpr double kWorthAThread = 1 << 16;  // scalar operations: a few microseconds, which is what waking one costs

// How many workers `tasks` independent tasks are worth, if together they take about `work` scalar operations.
inline int workers_for(Index tasks, double work) {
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

// Tasks from 0 on, of which each worker owns consecutive ones. It takes them from the front, and then others' from the
// back. So a slow or late thread is helped, each knows what to prefetch, and two seldom fault on the same fresh huge
// page, which both would have to clear.
class Stretches {
 public:
  static constexpr Index kNone = -1;

  explicit Stretches(int workers) : stretches_(workers) {}
  void assign(int worker, Range tasks) { stretches_[worker].tasks = tasks; }

  // Calls body(task, the one that will probably follow it or kNone) until no task is left.
  template <class Body>
  void work(int worker, const Body& body) {
    for (size_t turn = 0; turn < stretches_.size(); ++turn) {
      Stretch& stretch = stretches_[(worker + turn) % stretches_.size()];
      for (Index task, next; stretch.take(turn == 0, task, next);) body(task, next);
    }
  }

 private:
  struct alignas(64) Stretch {
    std::mutex mutex;
    Range tasks;

    bool take(bool is_owner, Index& task, Index& next) {
      const std::lock_guard lock(mutex);
      if (tasks.begin == tasks.end) return false;
      task = is_owner ? tasks.begin++ : --tasks.end;
      next = tasks.begin == tasks.end ? kNone : is_owner ? tasks.begin : tasks.end - 1;
      return true;
    }
  };
  std::vector<Stretch> stretches_;
};

// Calls body(begin, end) on pieces of [0, count), cut at multiples of `unit`. An item takes about `cost` scalar
// operations. The cuts depend on the number of threads, but not on their timing.
template <class Body>
void parallel_for(Index count, double cost, Index unit, const Body& body) {
  const Index units = ceil_div(count, unit);
  const int workers = workers_for(units, count * cost);
  const double worth = std::min(double(units), count * cost / (16 * kWorthAThread)) / workers;
  const int pieces = workers == 1 ? 1 : static_cast<int>(std::clamp(worth, 1.0, 16.0));  // of each worker
  const auto run = [&](Index piece, Index = 0) {
    const Range range = share(count, static_cast<int>(piece), workers * pieces, unit);
    body(range.begin, range.end);
  };
  if (pieces == 1) return parallel(workers, run);
  Stretches stretches(workers);
  for (int worker = 0; worker < workers; ++worker) stretches.assign(worker, share(workers * pieces, worker, workers));
  parallel(workers, [&](int worker) { stretches.work(worker, run); });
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
