// Cuts products into tasks and shares them out among the threads.
#include "gemm.h"

#include <mutex>

#include "gemm_task.h"

namespace hmops {
namespace {

std::vector<Task> tasks_of(const std::vector<Product>& products, Index most_columns) {
  std::vector<Task> tasks;
  for (const Product& product : products) {
    const Matrix& c = product.c;
    if (c.rows == 0 || c.columns == 0 || (product.accumulates && product.a.columns == 0)) continue;
    const Index rows = even_piece(c.rows, kTaskRows, kTileRows);
    const Index columns = even_piece(c.columns, most_columns, kWidestPanel);
    for (Index row = 0; row < c.rows; row += rows) {
      for (Index column = 0; column < c.columns; column += columns) {
        tasks.emplace_back(product, row, column, std::min(rows, c.rows - row), std::min(columns, c.columns - column));
      }
    }
  }
  return tasks;
}

// Consecutive tasks, which their owner takes from the front and idle workers from the back. So each knows what to
// prefetch, and two seldom fault on the same fresh huge page, which both would have to clear.
class alignas(64) Stretch {
 public:
  void assign(const Task* begin, const Task* end) { begin_ = begin, end_ = end; }

  // A task and the one that would follow it. Either may be null.
  std::pair<const Task*, const Task*> take(bool is_owner) {
    const std::lock_guard lock(mutex_);
    if (begin_ == end_) return {};
    const Task* task = is_owner ? begin_++ : --end_;
    return {task, begin_ == end_ ? nullptr : is_owner ? begin_ : end_ - 1};
  }

 private:
  std::mutex mutex_;
  const Task *begin_ = nullptr, *end_ = nullptr;
};

}  // namespace

void multiply(std::vector<Product> products) {
  for (Product& p : products) {
    if (p.c.column_step != 1 && p.c.row_step == 1 && !p.bias) {
      p = {p.b.transposed(), p.a.transposed(), p.c.transposed(), {}, p.accumulates};
    }
  }
  std::vector<Task> tasks = tasks_of(products, kTaskColumns);
  double total = 0;
  for (const Task& task : tasks) total += task.cost();
  const int workers = workers_for(max_workers, total);
  // Only the columns are cut finer, since the order of a sum depends on its task's rows.
  for (Index most = kTaskColumns / 2; workers > 1 && Index(tasks.size()) < 4 * workers && most >= 64; most /= 2) {
    tasks = tasks_of(products, most);
  }

  std::vector<Stretch> stretches(workers);
  double cost = 0;
  for (Index worker = 0, task = 0, count = tasks.size(); worker < workers; ++worker) {
    const Index first = task;
    const double limit = worker + 1 == workers ? kInfinity : total * (worker + 1) / workers;
    while (task < count && cost < limit) cost += tasks[task++].cost();
    stretches[worker].assign(tasks.data() + first, tasks.data() + task);
  }
  parallel(workers, [&](int index) {
    Worker worker(tasks);
    for (int turn = 0; turn < workers; ++turn) {
      Stretch& stretch = stretches[(index + turn) % workers];
      while (true) {
        const auto [task, next] = stretch.take(turn == 0);
        if (!task) break;
        worker.run(*task, next);
      }
    }
  });
}

}  // namespace hmops
