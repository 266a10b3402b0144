// Sinkhorn's normalisation. Each lane holds another token's matrix, so sums along either axis need no shuffle.
//
// Step 0 divides the columns by their sums, and later steps take rows and columns in turn. Only step 0 can meet a sum
// so small that its reciprocal overflows: after it every line keeps about 1/n² of mass or more. So it alone divides.
#include "kernel.h"

namespace hmops {
namespace {

// Moves up to kLanes matrices between a tensor's rows and the lanes of n² vectors.
class Lanes {
 public:
  explicit Lanes(Index entries) : entries_(entries), rows_(Buffer<float>::zeros(kLanes * (entries + 1))) {}

  // Lanes past `count` get leftovers, whose results are dropped.
  void read(const Tensor& source, Index first, Index count, Vec* matrix) {
    widen_rows(source, first, first + count, rows_);
    for (Index entry = 0; entry < entries_; entry += kLanes) {
      Vec square[kLanes];
      unrolled<kLanes>([&](int i) HMOPS_INLINE_LAMBDA { square[i] = load(rows_ + i * entries_ + entry); });
      transpose(square);
      unrolled<kLanes>([&](int i) HMOPS_INLINE_LAMBDA { matrix[entry + i] = square[i]; });
    }
  }

  void write(const Vec* matrix, Index first, Index count, const Output& target) {
    // Backwards, so that what a row's last vector spills into the next row is overwritten.
    for (Index entry = (entries_ - 1) / kLanes * kLanes; entry >= 0; entry -= kLanes) {
      Vec square[kLanes];
      unrolled<kLanes>([&](int i) HMOPS_INLINE_LAMBDA { square[i] = matrix[entry + i]; });
      transpose(square);
      unrolled<kLanes>([&](int i) HMOPS_INLINE_LAMBDA { store(rows_ + i * entries_ + entry, square[i]); });
    }
    narrow(rows_, count * entries_, target, first * entries_);
  }

  // With room for whole squares.
  Buffer<Vec> new_matrix() const { return Buffer<Vec>::zeros(round_up(entries_, kLanes)); }

 private:
  Index entries_;
  Buffer<float> rows_;
};

void softmax_rows(Vec* m, Index n) {
  for (Vec* row = m; row < m + n * n; row += n) {
    Vec peak = row[0], sum = {};
    for (Index k = 1; k < n; ++k) peak = max(row[k], peak);
    for (Index k = 0; k < n; ++k) sum += row[k] = exp(row[k] - peak);
    for (Index k = 0; k < n; ++k) row[k] /= sum;
  }
}

// Size is an Index, or a constant that lets the loops unroll.
template <class Size>
struct Steps {
  Size n;
  float eps;

  // Entry k of a column or row.
  template <bool Columns>
  HMOPS_INLINE Index at(Index line, Index k) const {
    return Columns ? k * n + line : line * n + k;
  }

  template <bool Columns>
  HMOPS_INLINE Vec total(const Vec* m, Index line) const {
    Vec sum = splat(eps);
    for (Index k = 0; k < n; ++k) sum += m[at<Columns>(line, k)];
    return sum;
  }

  // d minus its dot product with m, along one line: the part that softmax's derivative and a step's share.
  template <bool Columns, class Scale>
  HMOPS_INLINE void project(const Vec* m, Index line, Vec* d, const Scale& scale) const {
    Vec dot = {};
    for (Index k = 0; k < n; ++k) dot = fma(d[at<Columns>(line, k)], m[at<Columns>(line, k)], dot);
    for (Index k = 0; k < n; ++k) d[at<Columns>(line, k)] = scale(d[at<Columns>(line, k)] - dot, at<Columns>(line, k));
  }

  // A step's record is its matrix, then n divisors for step 0 and their reciprocals for the others.
  void first(const Vec* softmax, Vec* record) const {
    for (Index i = 0; i < n * n; ++i) record[i] = softmax[i] + eps;
    for (Index line = 0; line < n; ++line) {
      const Vec divisor = record[n * n + line] = total<true>(record, line);
      for (Index k = 0; k < n; ++k) record[at<true>(line, k)] /= divisor;
    }
  }
  void first_backward(const Vec* record, Vec* d) const {
    for (Index line = 0; line < n; ++line)
      project<true>(record, line, d, [&](Vec x, Index) { return x / record[n * n + line]; });
  }

  template <bool Columns>
  HMOPS_INLINE void next(const Vec* m, Vec* record) const {
    for (Index line = 0; line < n; ++line) {
      const Vec factor = record[n * n + line] = 1 / total<Columns>(m, line);
      for (Index k = 0; k < n; ++k) record[at<Columns>(line, k)] = m[at<Columns>(line, k)] * factor;
    }
  }
  template <bool Columns>
  HMOPS_INLINE void next_backward(const Vec* record, Vec* d) const {
    for (Index line = 0; line < n; ++line) {
      const Vec factor = record[n * n + line];
      project<Columns>(record, line, d, [=](Vec x, Index) { return x * factor; });
    }
  }

  // Leaves the softmax in place of the logits. Each record lies `stride` after the last, so 0 keeps only the result.
  void forward(Vec* logits, Index iters, Vec* record, Index stride) const {
    softmax_rows(logits, n);
    first(logits, record);
    for (Index iter = 1; iter < iters; ++iter, record += 2 * stride) {
      next<false>(record, record + stride);
      next<true>(record + stride, record + 2 * stride);
    }
  }

  void backward(const Vec* softmax, Index iters, const Vec* records, Index stride, Vec* __restrict d) const {
    for (Index step = 2 * iters - 2; step > 0; step -= 2) {
      next_backward<true>(records + step * stride, d);
      next_backward<false>(records + (step - 1) * stride, d);
    }
    first_backward(records, d);
    for (Index row = 0; row < n; ++row) project<false>(softmax, row, d, [=](Vec x, Index i) { return x * softmax[i]; });
  }
};

template <class Body>
void with_steps(Index n, float eps, const Body& body) {
  if (n == 2) return body(Steps<std::integral_constant<Index, 2>>{{}, eps});
  if (n == 4) return body(Steps<std::integral_constant<Index, 4>>{{}, eps});
  body(Steps<Index>{n, eps});
}

void sinkhorn(const Tensor& logits, Index iters, float eps, const Output& y) {
  const Index n = logits.size[1];
  parallel_for(logits.size[0], 8.0 * iters * n * n, kLanes, [&](Index begin, Index end) {
    Lanes lanes(n * n);
    const Buffer<Vec> matrix = lanes.new_matrix(), record = Buffer<Vec>::zeros(n * n + n + kLanes);
    for_pieces(begin, end, kLanes, [&](Index first, Index count) {
      lanes.read(logits, first, count, matrix);
      with_steps(n, eps, [&](auto steps) { steps.forward(matrix, iters, record, 0); });
      lanes.write(record, first, count, y);
    });
  });
}
HMOPS_EXPORT(sinkhorn);

// Runs the forward again, keeping every step of kLanes tokens in the cache, and then goes back through them.
void sinkhorn_backward(const Tensor& d_y, const Tensor& logits, Index iters, float eps, const Output& d_logits) {
  if (!d_logits) return;
  const Index n = logits.size[1], stride = n * n + n;
  if (iters > INT64_MAX / (2 * stride)) throw std::bad_alloc();
  parallel_for(logits.size[0], 16.0 * iters * n * n, kLanes, [&](Index begin, Index end) {
    Lanes lanes(n * n);
    const Buffer<Vec> matrix = lanes.new_matrix(), d = lanes.new_matrix(), records((2 * iters - 1) * stride);
    for_pieces(begin, end, kLanes, [&](Index first, Index count) {
      lanes.read(logits, first, count, matrix);
      lanes.read(d_y, first, count, d);
      with_steps(n, eps, [&](auto steps) {
        steps.forward(matrix, iters, records, stride);
        steps.backward(matrix, iters, records, stride, d);
      });
      lanes.write(d, first, count, d_logits);
    });
  });
}
HMOPS_EXPORT(sinkhorn_backward);

}  // namespace
}  // namespace hmops
