// One thread's part of a matrix product.
#pragma once

#include "gemm/gemm.h"
#include "gemm/long_sums.h"
#include "gemm/pairs.h"

namespace hmops {

constexpr Index kTaskRows = 192, kTaskColumns = 512;  // each pays for packing the other operand, at about 2%
constexpr Index kWidestPanel = kHasPairs ? kPairPanel : kRun;
static_assert(kWidestPanel % kPanel == 0 && kWidestPanel % kRun == 0);

// The size of the fewest even pieces of at most about `most`, in whole units.
inline Index even_piece(Index count, Index most, Index unit) {
  return round_up(ceil_div(count, ceil_div(count, most)), unit);
}

// Operands are packed as floats or as pairs of bfloat16. A thin task reads b in place, along its rows or its columns,
// or decodes it into registers.
enum class Method { Floats, Pairs, ByRows, ByColumns, ThinCoded };

// A rectangle of c, summed a slice of the depth at a time.
struct Task {
  Task(const Product& product, Index row, Index column, Index rows, Index columns);

  const Product* product;
  Index row, column, rows, columns;
  Method method;
  Index slice;

  Index depth() const { return product->a.columns; }
  Index sums_size() const { return rows * round_up(columns, kWidestPanel); }
  // In vector operations. Packing and storing count as a few more rows and a little more depth.
  double cost() const { return double(rows + 8) * (depth() + 8) * ceil_div(columns, kLanes); }

  Matrix a(Index k) const { return product->a.block(row, k, rows, slice); }
  CodedMatrix coded_b(Index k) const { return product->coded_b.block(k, column, slice, columns); }
  // Of a coded b, the bytes, which serve only for prefetching.
  Matrix b(Index k) const {
    return product->coded_b ? coded_b(k).bytes() : product->b.block(k, column, slice, columns);
  }
  Matrix c() const { return product->c.block(row, column, rows, columns); }
};

// A thread's scratch memory, with room for any of `tasks`.
class Worker {
 public:
  explicit Worker(const std::vector<Task>& tasks);

  // `next` is the task that this worker will probably run next, or null.
  void run(const Task& task, const Task* next);

 private:
  void run_slice(const Task& task, Index k, bool is_last, const Matrix& next_a, const Matrix& next_b);
  Rows<float> first_start(const Product& product, const Matrix& target, Index column, bool is_direct, Rows<float> sums);

  Buffer<float> a_, sums_;
  Buffer<BFloat16> decoded_;  // a block of a coded b, on its way into pairs
  LongSums long_sums_;
  alignas(64) float b_[kHasPairs ? kResidentPairs : kResident], bias_[kTaskColumns];
};

}  // namespace hmops
