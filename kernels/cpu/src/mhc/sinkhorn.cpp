// Sinkhorn's normalisation. Each lane holds another token's matrix, so sums along either axis need no shuffle.
//
// The first step divides the columns by their sums. Only it can meet a sum so small that its reciprocal overflows:
// after it every line keeps about 1/n² of mass or more. So the later steps multiply.
#include "gemm/matrix.h"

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

template <class Size>
HMOPS_INLINE void softmax_rows(Vec* m, Size n) {
  for (Vec* row = m; row < m + n * n; row += n) {
    Vec peak = row[0], sum = {};
    for (Index k = 1; k < n; ++k) peak = max(row[k], peak);
    for (Index k = 0; k < n; ++k) sum += row[k] = exp_of_negative(row[k] - peak);
    const Vec factor = 1 / sum;
    for (Index k = 0; k < n; ++k) row[k] *= factor;
  }
}

constexpr Index kMaxSize = 64;

// Size is an Index, or a constant that lets the loops unroll and their arrays stay in registers.
//
// An iteration's record is its matrix before the column step, then the n factors of that step. Backward carries
// g = m ⊙ d_m, which a step that normalises some lines of m takes to g − m·(the sum of g along each line).
template <class Size, Index Capacity>
struct Steps {
  Size n;
  float eps;
  Index batches;

  // The vectors of one batch, and of all.
  Index span() const { return n * n + n; }
  Index stride() const { return batches * span(); }

  void first(const Vec* softmax, Vec* record) const {
    for (Index k = 0; k < n; ++k) {
      Vec total = splat(eps);
      for (Index i = k; i < n * n; i += n) total += record[i] = softmax[i] + eps;
      for (Index i = k; i < n * n; i += n) record[i] /= total;
      record[n * n + k] = splat(1);
    }
  }

  HMOPS_INLINE void next(const Vec* last, Vec* record) const {
    Vec factors[Capacity], totals[Capacity], row[Capacity];
    for (Index k = 0; k < n; ++k) factors[k] = last[n * n + k], totals[k] = splat(eps);
    for (Index i = 0; i < n * n; i += n) {
      Vec total = splat(eps);
      for (Index k = 0; k < n; ++k) total += row[k] = last[i + k] * factors[k];
      const Vec factor = 1 / total;
      for (Index k = 0; k < n; ++k) totals[k] += record[i + k] = row[k] * factor;
    }
    for (Index k = 0; k < n; ++k) record[n * n + k] = 1 / totals[k];
  }

  // target = m ⊙ the record's matrix after its column step, where no m stands for ones.
  void times_result(const Vec* m, const Vec* record, Vec* target) const {
    for (Index i = 0; i < n * n; i += n) {
      for (Index k = 0; k < n; ++k) {
        const Vec result = record[i + k] * record[n * n + k];
        target[i + k] = m ? m[i + k] * result : result;
      }
    }
  }

  // Back through one iteration. The sums of g's columns follow g, as a record's factors follow its matrix.
  HMOPS_INLINE void next_backward(const Vec* record, Vec* g) const {
    Vec columns[Capacity], sums[Capacity], row[Capacity];
    for (Index k = 0; k < n; ++k) columns[k] = -g[n * n + k] * record[n * n + k], sums[k] = Vec{};
    for (Index i = 0; i < n * n; i += n) {
      Vec total = {};
      for (Index k = 0; k < n; ++k) total -= row[k] = fma(columns[k], record[i + k], g[i + k]);
      for (Index k = 0; k < n; ++k) sums[k] += g[i + k] = fma(total, record[i + k], row[k]);
    }
    for (Index k = 0; k < n; ++k) g[n * n + k] = sums[k];
  }

  // Back through the first step and the softmax, which leaves d_logits in place of g.
  void first_backward(const Vec* softmax, const Vec* record, Vec* g) const {
    for (Index i = 0; i < n * n; i += n) {
      Vec total = {};
      for (Index k = 0; k < n; ++k) {
        const Vec s = softmax[i + k], share = s == 0 ? s : s / (s + eps);
        total -= g[i + k] = fma(-g[n * n + k], record[i + k], g[i + k]) * share;
      }
      for (Index k = 0; k < n; ++k) g[i + k] = fma(total, softmax[i + k], g[i + k]);
    }
  }

  // Leaves the softmax in place of the logits. Each iteration's records lie `advance` after the last one's.
  void iterate(Vec* logits, Index iters, Vec* records, Index advance, Prefetcher& ahead) const {
    for (Index b = 0; b < stride(); b += span()) {
      softmax_rows(logits + b, n);
      first(logits + b, records + b);
    }
    for (Index iter = 1; iter < iters; ++iter, records += advance) {
      for (Index b = 0; b < stride(); b += span()) {
        ahead.step();
        next(records + b, records + advance + b);
      }
    }
  }

  void forward(Vec* logits, Index iters, Vec* results, Prefetcher& ahead) const {
    iterate(logits, iters, results, 0, ahead);
    for (Index b = 0; b < stride(); b += span()) times_result(nullptr, results + b, results + b);
  }

  // Turns d_y into d_logits, in place.
  void backward(Vec* logits, Index iters, Vec* records, Vec* d, Prefetcher& ahead, Prefetcher& later) const {
    iterate(logits, iters, records, stride(), ahead);
    for (Index b = 0; b < stride(); b += span()) {
      Vec* const g = d + b;
      times_result(g, records + (iters - 1) * stride() + b, g);
      for (Index k = 0; k < n; ++k) {
        g[n * n + k] = Vec{};
        for (Index i = k; i < n * n; i += n) g[n * n + k] += g[i];
      }
    }
    for (Index iter = iters - 1; iter > 0; --iter) {
      for (Index b = 0; b < stride(); b += span()) {
        later.step();
        next_backward(records + iter * stride() + b, d + b);
      }
    }
    for (Index b = 0; b < stride(); b += span()) first_backward(logits + b, records + b, d + b);
  }
};

template <Index N>
using FixedSteps = Steps<std::integral_constant<Index, N>, N>;

template <class Body>
void with_steps(Index n, float eps, Index tokens, const Body& body) {
  const Index batches = ceil_div(tokens, kLanes);
  if (n == 2) return body(FixedSteps<2>{{}, eps, batches});
  if (n == 4) return body(FixedSteps<4>{{}, eps, batches});
  if (n == 8) return body(FixedSteps<8>{{}, eps, batches});
  if (n > kMaxSize) throw std::logic_error("sinkhorn: the cpu kernel should have declined so large a matrix");
  body(Steps<Index, kMaxSize>{n, eps, batches});
}

// A step of a small matrix is one chain of dependent operations. Taking a few batches in turn overlaps the chains.
Index batches_at_once(Index n, Index tokens) {
  return std::min(std::clamp<Index>(16 / n, 1, 8), ceil_div(tokens, kLanes));
}

// Some tokens of a contiguous tensor, to prefetch. Reads and writes come in bursts, which the hardware cannot foresee.
Matrix tokens_of(const Tensor& tensor, Index first, Index count) {
  const Index entries = tensor.size[1] * tensor.size[2];
  if (tensor.stride[0] != entries) return {};
  return Matrix{tensor.data, tensor.dtype, tensor.size[0], entries, entries, 1}.row_range(first, first + count);
}

void sinkhorn(const Tensor& logits, Index iters, float eps, const Output& y) {
  const Index n = logits.size[1], span = n * n + n, batches = batches_at_once(n, logits.size[0]);
  parallel_for(logits.size[0], 8.0 * iters * n * n, kLanes, [&](Index begin, Index end) {
    Lanes lanes(n * n);
    const Buffer<Vec> matrices(batches * span + kLanes), results = Buffer<Vec>::zeros(batches * span + kLanes);
    for_pieces(begin, end, batches * kLanes, [&](Index first, Index count) {
      lanes.read(logits, first, count, matrices, span);
      Prefetcher ahead(tokens_of(y, first, count), tokens_of(logits, first + count, count), iters * batches);
      with_steps(n, eps, count, [&](auto steps) { steps.forward(matrices, iters, results, ahead); });
      lanes.write(results, span, first, count, y);
    });
  });
}
HMOPS_EXPORT(sinkhorn);

// Runs the forward again, keeping every step of a few batches in the cache, and then goes back through them.
void sinkhorn_backward(const Tensor& d_y, const Tensor& logits, Index iters, float eps, const Output& d_logits) {
  if (!d_logits) return;
  const Index n = logits.size[1], span = n * n + n, batches = batches_at_once(n, logits.size[0]), size = batches * span;
  if (iters > INT64_MAX / size) throw std::bad_alloc();
  parallel_for(logits.size[0], 16.0 * iters * n * n, kLanes, [&](Index begin, Index end) {
    Lanes lanes(n * n);
    const Buffer<Vec> matrices(size + kLanes), d(size + kLanes), records(iters * size);
    for_pieces(begin, end, batches * kLanes, [&](Index first, Index count) {
      lanes.read(logits, first, count, matrices, span);
      lanes.read(d_y, first, count, d, span);
      Prefetcher ahead(tokens_of(d_logits, first, count), {}, iters * batches);
      Prefetcher later(tokens_of(logits, first + count, count), tokens_of(d_y, first + count, count), iters * batches);
      with_steps(n, eps, count, [&](auto steps) { steps.backward(matrices, iters, records, d, ahead, later); });
      lanes.write(d, span, first, count, d_logits);
    });
  });
}
HMOPS_EXPORT(sinkhorn_backward);

}  // namespace
}  // namespace hmops
