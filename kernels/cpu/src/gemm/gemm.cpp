// Cuts products into tasks and shares them out among the threads.
#include "gemm/gemm.h"

#include "gemm/task.h"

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

double cost_of(const std::vector<Task>& tasks) {
  double total = 0;
  for (const Task& task : tasks) total += task.cost();
  return total;
}

// Gives each worker tasks of about the same cost. Its last one is cut up, so that others can help with it.
std::vector<Task> share_out(const std::vector<Task>& tasks, int workers, Stretches& stretches) {
  constexpr Index kLastColumns = 128;
  const double total = cost_of(tasks);
  std::vector<Task> shared;
  double cost = 0;
  auto next = tasks.begin();
  for (int worker = 0; worker < workers; ++worker) {
    const Index first = shared.size();
    const double limit = worker + 1 == workers ? kInfinity : total * (worker + 1) / workers;
    while (next != tasks.end() && cost < limit) {
      const Task& task = *next++;
      cost += task.cost();
      const bool is_last = workers > 1 && (next == tasks.end() || cost >= limit);
      const Index width = is_last ? even_piece(task.columns, kLastColumns, kWidestPanel) : task.columns;
      for_pieces(task.column, task.column + task.columns, width, [&](Index column, Index columns) {
        shared.emplace_back(*task.product, task.row, column, task.rows, columns);
      });
    }
    stretches.assign(worker, {first, Index(shared.size())});
  }
  return shared;
}

}  // namespace

void multiply(std::vector<Product> products) {
  for (Product& p : products) {
    if (p.c.column_step != 1 && p.c.row_step == 1 && !p.bias && !p.coded_b) {
      p = {p.b.transposed(), p.a.transposed(), p.c.transposed(), {}, p.accumulates};
    }
  }
  std::vector<Task> tasks = tasks_of(products, kTaskColumns);
  const int workers = workers_for(max_workers, cost_of(tasks));
  // Only the columns are cut finer, since the order of a sum depends on its task's rows.
  for (Index most = kTaskColumns / 2; workers > 1 && Index(tasks.size()) < 4 * workers && most >= 64; most /= 2) {
    tasks = tasks_of(products, most);
  }

  Stretches stretches(workers);
  tasks = share_out(tasks, workers, stretches);
  parallel(workers, [&](int index) {
    Worker worker(tasks);
    stretches.work(index, [&](Index task, Index next) {
      worker.run(tasks[task], next == Stretches::kNone ? nullptr : &tasks[next]);
    });
  });
}

}  // namespace hmops
