// Cuts a task into blocks for the caches.
//
// For each slice of the depth, the task's rows of a are packed for the second cache. Then b is packed a few panels at
// a time for the first, just before use.
#include "gemm/task.h"

#include "gemm/thin.h"

namespace hmops {
namespace {

Method method_of(const Product& product, Index rows) {
  if (product.coded_b) return rows <= 12 ? Method::ThinCoded : can_pair(product.a) ? Method::Pairs : Method::Floats;
  const bool has_pairs = can_pair(product.a) && can_pair(product.b);
  // Up to here, packing b costs more than it saves.
  const bool is_thin = rows <= (has_pairs ? 12 : 24) && product.a.columns >= 32;
  if (is_thin && product.b.column_step == 1) return Method::ByRows;
  if (is_thin && product.b.row_step == 1) return Method::ByColumns;
  return has_pairs ? Method::Pairs : Method::Floats;
}

// The unit of the columns that are taken at once. A coded b is cut only between runs.
Index panel_of(Method method, const CodedMatrix& coded_b) {
  if (method == Method::Pairs) return kPairPanel;
  return coded_b && !coded_b.is_transposed ? kRun : kPanel;
}

Index slice_of(Method method, Index depth, const CodedMatrix& coded_b) {
  if (depth == 0) return 1;
  switch (method) {
    case Method::ByRows:  // rows of b that lie a power of two apart share a few sets of the first cache
      return even_piece(depth, 64, kLanes);
    case Method::ByColumns:
      return even_piece(depth, 512, kLanes);
    case Method::ThinCoded:
      return even_piece(depth, coded_b.is_transposed ? 1024 : 256, kRun);
    case Method::Pairs:
      return even_piece(depth, 2 * kResidentPairs / kPairPanel, 2 * kLanes);
    default:
      return even_piece(depth, kResident / panel_of(method, coded_b), coded_b ? kRun : kLanes);
  }
}

// The most columns of b to take at once. The same in every slice of a task, for it fixes the layout of the sums.
Index widest_block(const Task& task) {
  const CodedMatrix& coded_b = task.product->coded_b;
  const Index depth = coded_b ? task.slice : std::clamp<Index>(task.depth(), 1, task.slice);
  const Index panel = panel_of(task.method, coded_b);
  if (task.method == Method::Floats) return kResident / depth / panel * panel;
  if (task.method == Method::Pairs) return kResidentPairs / ceil_div(depth, 2) / panel * panel;
  return kTaskColumns;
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

template <class T>
Rows<T> rows_of(const Matrix& matrix) {
  return {static_cast<T*>(matrix.data), matrix.row_step};
}

}  // namespace

Task::Task(const Product& product, Index row, Index column, Index rows, Index columns)
    : product(&product),
      row(row),
      column(column),
      rows(rows),
      columns(columns),
      method(method_of(product, rows)),
      slice(slice_of(method, depth(), product.coded_b)) {}

Worker::Worker(const std::vector<Task>& tasks) {
  Index a_size = 0, sums_size = 0, decoded_size = 0;
  for (const Task& task : tasks) {
    a_size = std::max(a_size, task.rows * packed_step(task.slice));
    sums_size = std::max(sums_size, task.sums_size());
    if (task.method == Method::Pairs && task.product->coded_b) decoded_size = 2 * kResidentPairs;
  }
  decoded_ = Buffer<BFloat16>(decoded_size);
  a_ = Buffer<float>(a_size);
  sums_ = Buffer<float>(sums_size);
}

void Worker::run(const Task& task, const Task* next) {
  if (const Matrix& bias = task.product->bias) {
    pack(bias.block(0, task.column, 1, task.columns), {bias_, 0}, round_up(task.columns, kWidestPanel));
  }
  for (Index k = 0; k == 0 || k < task.depth(); k += task.slice) {
    const bool is_last = k + task.slice >= task.depth();
    // The last slice may go straight to c.
    is_last ? long_sums_.finish(sums_) : long_sums_.before_term(sums_, task.sums_size());
    const Task* ahead = is_last ? next : &task;
    const Index k_ahead = is_last ? 0 : k + task.slice;
    run_slice(task, k, is_last, ahead ? ahead->a(k_ahead) : Matrix{}, ahead ? ahead->b(k_ahead) : Matrix{});
  }
}

void Worker::run_slice(const Task& task, Index k, bool is_last, const Matrix& next_a, const Matrix& next_b) {
  const Matrix a = task.a(k), b = task.b(k), c = task.c();
  const CodedMatrix coded_b = task.coded_b(k);
  const bool in_pairs = kHasPairs && task.method == Method::Pairs;
  const Index depth = in_pairs ? ceil_div(a.columns, 2) : a.columns, panel = panel_of(task.method, coded_b);
  const Index padded_depth = task.method == Method::ThinCoded ? round_up(depth, kRun) : depth;
  const Rows<float> packed_a{a_, packed_step(padded_depth)};
  int a_exponent = 0;
  if (!in_pairs) {
    pack(a, packed_a, padded_depth);
  } else if constexpr (kHasPairs) {
    a_exponent = pack_left_pairs(a, packed_a);
  }
  const Index steps = PackedProduct{c.rows, depth, c.columns, {}, {}}.steps(in_pairs ? kPairPanel : kPanel);
  Prefetcher prefetcher(next_b, next_a, steps);

  const Index most = widest_block(task);
  for (Index column = 0, width; column < c.columns; column += width) {
    // Whole panels, and then a ragged one.
    width = std::clamp((c.columns - column) / panel * panel, panel, most);
    const Matrix target = c.block(0, column, c.rows, width);
    const Matrix part = coded_b ? Matrix{} : b.block(0, column, b.rows, width);
    const CodedMatrix coded_part = coded_b.block(0, column, a.columns, width);
    const bool is_whole = target.columns == width, is_direct = is_whole && target.column_step == 1;
    const Rows<float> sums{sums_ + column * c.rows, width};
    const Rows<float> start = k > 0 ? sums : first_start(*task.product, target, column, is_direct, sums);
    const PackedProduct product{c.rows, depth, width, packed_a, {b_, width}, start};
    bool is_stored = false;

    if (task.method == Method::ThinCoded) {
      multiply_thin(c.rows, packed_a, coded_part, start, sums);
    } else if (task.method == Method::ByColumns) {
      multiply_by_columns({c.rows, packed_a, part, start, sums}, next_b);
    } else if (task.method == Method::ByRows && is_whole) {
      multiply_by_rows({c.rows, packed_a, part, start, sums}, prefetcher);
    } else if (!in_pairs) {
      coded_b ? pack(coded_part, product.b, width) : pack(part, product.b, width);
      is_stored = is_last && is_direct;
      if (is_stored) {
        dispatch(c.dtype, [&](auto type) { multiply(product, rows_of<decltype(type)>(target), prefetcher); });
      } else {
        multiply(product, sums, prefetcher);
      }
    } else if constexpr (kHasPairs) {
      const Matrix halves = coded_b ? as_bfloat16(coded_part, decoded_) : part;
      const PairedProduct pairs{product, a_exponent, pack_right_pairs(halves, product.b, width)};
      is_stored = is_last && is_direct && c.dtype != DType::Float16;
      if (is_stored && c.dtype == DType::BFloat16) {
        multiply_pairs(pairs, rows_of<BFloat16>(target), prefetcher);
      } else {
        multiply_pairs(pairs, is_stored ? rows_of<float>(target) : sums, prefetcher);
      }
    }
    if (is_last && !is_stored) unpack(sums, target);
  }
}

// What the first slice adds to: the bias, the target's present values, or nothing.
Rows<float> Worker::first_start(const Product& product, const Matrix& target, Index column, bool is_direct,
                                Rows<float> sums) {
  if (product.bias) return {bias_ + column, 0};
  if (!product.accumulates) return {};
  if (is_direct && target.dtype == DType::Float32) return rows_of<float>(target);
  pack(target, sums, sums.step);
  return sums;
}

}  // namespace hmops
