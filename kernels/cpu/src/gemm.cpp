// Cuts products into tasks for the threads, and each task into blocks for the caches.
//
// A task is a rectangle of c. For each slice of the depth, its rows of a are packed for the second cache. Then b is
// packed a few panels at a time for the first, just before use. A thin task does not pack b at all.
#include "gemm.h"

#include <mutex>

#include "gemm_thin.h"

namespace hmops {
namespace {

constexpr Index kTaskRows = 192, kTaskColumns = 512;  // each pays for packing the other operand, at about 2%
constexpr Index kSlice = kResident / kPanel;          // the depth at which one panel of b is resident
constexpr Index kThinRows = 24, kThinDepth = 32;      // at most, and at least
// The depth of a thin task's slice. Rows of b that lie a power of two apart share a few sets of the first cache.
constexpr Index kSliceOfRows = 64, kSliceOfColumns = 512;

enum class Method { Packed, ByRows, ByColumns };

struct Task {
  const Product* product;
  Index row, column, rows, columns;

  Index depth() const { return product->a.columns; }
  // In vector operations. Packing and storing count as a few more rows and a little more depth.
  double cost() const { return double(rows + 8) * (depth() + 8) * ceil_div(columns, kLanes); }

  Method method() const {
    if (rows > kThinRows || depth() < kThinDepth) return Method::Packed;
    return product->b.column_step == 1 ? Method::ByRows : product->b.row_step == 1 ? Method::ByColumns : Method::Packed;
  }
  Index slice() const {
    const Index most = method() == Method::Packed   ? kSlice
                       : method() == Method::ByRows ? kSliceOfRows
                                                    : kSliceOfColumns;
    return depth() == 0 ? 1 : round_up(ceil_div(depth(), ceil_div(depth(), most)), kLanes);
  }
  Matrix a(Index k) const { return product->a.block(row, k, rows, slice()); }
  Matrix b(Index k) const { return product->b.block(k, column, slice(), columns); }
  Matrix c() const { return product->c.block(row, column, rows, columns); }
};

// The size of the fewest even pieces of at most about `most`, in whole units.
Index even_piece(Index count, Index most, Index unit) { return round_up(ceil_div(count, ceil_div(count, most)), unit); }

std::vector<Task> tasks_of(const std::vector<Product>& products, Index most_columns) {
  std::vector<Task> tasks;
  for (const Product& product : products) {
    const Matrix& c = product.c;
    if (c.rows == 0 || c.columns == 0 || (product.accumulates && product.a.columns == 0)) continue;
    const Index rows = even_piece(c.rows, kTaskRows, kTileRows), columns = even_piece(c.columns, most_columns, kPanel);
    for (Index row = 0; row < c.rows; row += rows) {
      for (Index column = 0; column < c.columns; column += columns) {
        tasks.push_back({&product, row, column, std::min(rows, c.rows - row), std::min(columns, c.columns - column)});
      }
    }
  }
  return tasks;
}

// The way out for sums that tiles do not store themselves.
void unpack(Rows<float> sums, const Matrix& c) {
  dispatch(c.dtype, [&](auto type) {
    for (Index row = 0; row < c.rows; ++row) {
      const float* from = sums[row];
      auto* to = static_cast<decltype(type)*>(c.data) + row * c.row_step;
      if (c.column_step == 1) {
        for_vectors(c.columns, [=](Index i, auto lanes) { store(to + i, load(from + i), lanes); });
      } else {
        for (Index i = 0; i < c.columns; ++i) store(to + i * c.column_step, from[i]);
      }
    }
  });
}

class Worker {
 public:
  explicit Worker(const std::vector<Task>& tasks) {
    Index a_size = 0, sums_size = 0;
    for (const Task& task : tasks) {
      a_size = std::max(a_size, task.rows * packed_step(task.slice()));
      sums_size = std::max(sums_size, task.rows * round_up(task.columns, kPanel));
    }
    a_ = Buffer<float>(a_size);
    sums_ = Buffer<float>(sums_size);
  }

  // `next` is the task that this worker will probably run next, or null.
  void run(const Task& task, const Task* next) {
    if (const Matrix& bias = task.product->bias) {
      pack(bias.block(0, task.column, 1, task.columns), {bias_, 0}, round_up(task.columns, kPanel));
    }
    const Index slice = task.slice();
    for (Index k = 0; k == 0 || k < task.depth(); k += slice) {
      const bool is_last = k + slice >= task.depth();
      const Task* ahead = is_last ? next : &task;
      const Index k_ahead = is_last ? 0 : k + slice;
      run_slice(task, k, is_last, ahead ? ahead->a(k_ahead) : Matrix{}, ahead ? ahead->b(k_ahead) : Matrix{});
    }
  }

 private:
  void run_slice(const Task& task, Index k, bool is_last, const Matrix& next_a, const Matrix& next_b) {
    const Matrix a = task.a(k), b = task.b(k), c = task.c();
    const Rows<float> packed_a{a_, packed_step(a.columns)};
    pack(a, packed_a, 0);
    Prefetcher prefetcher(next_b, next_a, PackedProduct{c.rows, a.columns, c.columns, {}, {}}.steps());

    const Method method = task.method();
    // The same in every slice of a task, for it fixes the layout of the sums.
    const Index resident = kResident / std::max<Index>(1, std::min(task.slice(), task.depth())) / kPanel * kPanel;
    const Index most = method == Method::Packed ? resident : kTaskColumns;
    for (Index column = 0, width; column < c.columns; column += width) {
      // Whole panels, and then a ragged one.
      width = std::clamp((c.columns - column) / kPanel * kPanel, kPanel, most);
      const Matrix target = c.block(0, column, c.rows, width), part = b.block(0, column, b.rows, width);
      const bool is_whole = target.columns == width, is_direct = is_whole && target.column_step == 1;
      const Rows<float> sums{sums_ + column * c.rows, width};

      const Rows<float> start = k > 0 ? sums : first_start(*task.product, target, column, is_direct, sums);
      if (method == Method::ByColumns) {
        multiply_by_columns({c.rows, packed_a, part, start, sums}, next_b);
      } else if (method == Method::ByRows && is_whole) {
        multiply_by_rows({c.rows, packed_a, part, start, sums}, prefetcher);
      } else {
        const PackedProduct product{c.rows, a.columns, width, packed_a, {b_, width}, start};
        pack(part, product.b, width);
        if (is_last && is_direct) {
          dispatch(c.dtype, [&](auto type) {
            using T = decltype(type);
            multiply(product, Rows<T>{static_cast<T*>(target.data), target.row_step}, prefetcher);
          });
          continue;
        }
        multiply(product, sums, prefetcher);
      }
      if (is_last) unpack(sums, target);
    }
  }

  // What the first slice adds to: the bias, the target's present values, or nothing.
  Rows<float> first_start(const Product& product, const Matrix& target, Index column, bool is_direct,
                          Rows<float> sums) {
    if (product.bias) return {bias_ + column, 0};
    if (!product.accumulates) return {};
    if (is_direct) return {static_cast<float*>(target.data), target.row_step};
    pack(target, sums, sums.step);
    return sums;
  }

  Buffer<float> a_, sums_;
  alignas(64) float b_[kResident], bias_[kTaskColumns];
};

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
