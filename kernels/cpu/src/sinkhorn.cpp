// Sinkhorn's normalisation. Each lane holds another token's matrix, so sums along either axis need no shuffle.
//
// Step 0 divides the columns by their sums, and later steps take rows and columns in turn. Only step 0 can meet a sum
// so small that its reciprocal overflows: after it every line keeps about 1/n² of mass or more. So it alone divides.
#include "kernel.h"

namespace hmops {
namespace {

// Moves matrices between a tensor's rows and batches: kLanes matrices in the lanes of n² vectors. Both ways it may
// touch up to kLanes vectors past a batch.
class Lanes {
 public:
  explicit Lanes(Index entries) : entries_(entries), rows_(Buffer<float>::zeros(kLanes * (entries + 1))) {}

  // `count` tokens fill batches that lie `span` apart. Lanes past them get leftovers, whose results are dropped.
  void read(const Tensor& source, Index first, Index count, Vec* batches, Index span) {
    for_pieces(0, count, kLanes,
               [&](Index i, Index rows) { read(source, first + i, rows, batches + i / kLanes * span); });
  }
  void write(const Vec* batches, Index span, Index first, Index count, const Output& target) {
    for_pieces(0, count, kLanes,
               [&](Index i, Index rows) { write(batches + i / kLanes * span, first + i, rows, target); });
  }

 private:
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
  Index batches;

  // The vectors of one batch, and of all.
  Index span() const { return n * n + n; }
  Index stride() const { return batches * span(); }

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

  // Leaves the softmax in place of the logits. `records` gets every step if `keeps_steps`, else only the last.
  void forward(Vec* logits, Index iters, Vec* records, bool keeps_steps) const {
    const Index size = stride(), advance = keeps_steps ? size : 0;
    for (Index b = 0; b < size; b += span()) {
      softmax_rows(logits + b, n);
      first(logits + b, records + b);
    }
    for (Index iter = 1; iter < iters; ++iter, records += 2 * advance) {
      for (Index b = 0; b < size; b += span()) next<false>(records + b, records + advance + b);
      for (Index b = 0; b < size; b += span()) next<true>(records + advance + b, records + 2 * advance + b);
    }
  }

  void backward(const Vec* softmax, Index iters, const Vec* records, Vec* __restrict d) const {
    const Index size = stride();
    for (Index step = 2 * iters - 2; step > 0; step -= 2) {
      for (Index b = 0; b < size; b += span()) next_backward<true>(records + step * size + b, d + b);
      for (Index b = 0; b < size; b += span()) next_backward<false>(records + (step - 1) * size + b, d + b);
    }
    for (Index b = 0; b < size; b += span()) {
      first_backward(records + b, d + b);
      for (Index row = 0; row < n; ++row) {
        project<false>(softmax + b, row, d + b, [=](Vec x, Index i) { return x * softmax[b + i]; });
      }
    }
  }
};

template <class Body>
void with_steps(Index n, float eps, Index tokens, const Body& body) {
  const Index batches = ceil_div(tokens, kLanes);
  if (n == 2) return body(Steps<std::integral_constant<Index, 2>>{{}, eps, batches});
  if (n == 4) return body(Steps<std::integral_constant<Index, 4>>{{}, eps, batches});
  if (n == 8) return body(Steps<std::integral_constant<Index, 8>>{{}, eps, batches});
  body(Steps<Index>{n, eps, batches});
}

// A step of a small matrix is one chain of dependent operations. Taking a few batches in turn overlaps the chains.
Index batches_at_once(Index n, Index tokens) {
  return std::min(std::clamp<Index>(48 / (n * n), 1, 4), ceil_div(tokens, kLanes));
}

void sinkhorn(const Tensor& logits, Index iters, float eps, const Output& y) {
  const Index n = logits.size[1], span = n * n + n, batches = batches_at_once(n, logits.size[0]);
  parallel_for(logits.size[0], 8.0 * iters * n * n, kLanes, [&](Index begin, Index end) {
    Lanes lanes(n * n);
    const Buffer<Vec> matrices(batches * span + kLanes), results = Buffer<Vec>::zeros(batches * span + kLanes);
    for_pieces(begin, end, batches * kLanes, [&](Index first, Index count) {
      lanes.read(logits, first, count, matrices, span);
      with_steps(n, eps, count, [&](auto steps) { steps.forward(matrices, iters, results, false); });
      lanes.write(results, span, first, count, y);
    });
  });
}
HMOPS_EXPORT(sinkhorn);

// Runs the forward again, keeping every step of a few batches in the cache, and then goes back through them.
void sinkhorn_backward(const Tensor& d_y, const Tensor& logits, Index iters, float eps, const Output& d_logits) {
  if (!d_logits) return;
  const Index n = logits.size[1], span = n * n + n, batches = batches_at_once(n, logits.size[0]), size = batches * span;
  if (iters > INT64_MAX / (2 * size)) throw std::bad_alloc();
  parallel_for(logits.size[0], 16.0 * iters * n * n, kLanes, [&](Index begin, Index end) {
    Lanes lanes(n * n);
    const Buffer<Vec> matrices(size + kLanes), d(size + kLanes), records((2 * iters - 1) * size);
    for_pieces(begin, end, batches * kLanes, [&](Index first, Index count) {
      lanes.read(logits, first, count, matrices, span);
      lanes.read(d_y, first, count, d, span);
      with_steps(n, eps, count, [&](auto steps) {
        steps.forward(matrices, iters, records, true);
        steps.backward(matrices, iters, records, d);
      });
      lanes.write(d, span, first, count, d_logits);
    });
  });
}
HMOPS_EXPORT(sinkhorn_backward);

}  // namespace
}  // namespace hmops
