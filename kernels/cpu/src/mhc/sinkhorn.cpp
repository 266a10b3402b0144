// Sinkhorn's normalisation. Each lane holds another token's matrix, so sums along either axis need no shuffle.
//
// The first step divides the columns by their sums. Only it can meet a sum so small that its reciprocal overflows:
// after it every line keeps about 1/n² of mass or more. So the later steps multiply.
#include "gemm/matrix.h"
#include "simd/dual.h"

namespace hmops {
namespace {

// A tensor, and its tangent if V is Dual.
struct Operand {
  const Tensor &value, &tangent;
};

// Moves matrices between a tensor's rows and batches: kLanes matrices in the lanes of n² vectors. Both ways it may
// touch up to kLanes vectors past a batch.
template <class V>
class Lanes {
 public:
  explicit Lanes(Index entries) : entries_(entries), rows_(Buffer<float>::zeros(kLanes * (entries + 1))) {}

  // `count` tokens fill batches that lie `span` apart. Lanes past them get leftovers, whose results are dropped.
  void read(Operand source, Index first, Index count, V* batches, Index span) {
    for_pieces(0, count, kLanes, [&](Index i, Index rows) {
      V* const matrix = batches + i / kLanes * span;
      read(source.value, first + i, rows, [=](Index entry, Vec x) { matrix[entry] = x; });
      if constexpr (kIsDual)
        read(source.tangent, first + i, rows, [=](Index entry, Vec x) { matrix[entry].tangent = x; });
    });
  }
  // Of dual numbers, only the tangents.
  void write(const V* batches, Index span, Index first, Index count, const Output& target) {
    for_pieces(0, count, kLanes,
               [&](Index i, Index rows) { write(batches + i / kLanes * span, first + i, rows, target); });
  }

 private:
  static constexpr bool kIsDual = std::is_same_v<V, Dual>;
  static Vec result_in(Vec x) { return x; }
  static Vec result_in(Dual x) { return x.tangent; }

  template <class Put>
  void read(const Tensor& source, Index first, Index count, Put put) {
    widen_rows(source, first, first + count, rows_);
    for (Index entry = 0; entry < entries_; entry += kLanes) {
      Vec square[kLanes];
      unrolled<kLanes>([&](int i) HMOPS_INLINE_LAMBDA { square[i] = load(rows_ + i * entries_ + entry); });
      transpose(square);
      unrolled<kLanes>([&](int i) HMOPS_INLINE_LAMBDA { put(entry + i, square[i]); });
    }
  }

  void write(const V* matrix, Index first, Index count, const Output& target) {
    // Backwards, so that what a row's last vector spills into the next row is overwritten.
    for (Index entry = (entries_ - 1) / kLanes * kLanes; entry >= 0; entry -= kLanes) {
      Vec square[kLanes];
      unrolled<kLanes>([&](int i) HMOPS_INLINE_LAMBDA { square[i] = result_in(matrix[entry + i]); });
      transpose(square);
      unrolled<kLanes>([&](int i) HMOPS_INLINE_LAMBDA { store(rows_ + i * entries_ + entry, square[i]); });
    }
    narrow(rows_, count * entries_, target, first * entries_);
  }

  Index entries_;
  Buffer<float> rows_;
};

template <class V, class Size>
HMOPS_INLINE void softmax_rows(V* m, Size n) {
  for (V* row = m; row < m + n * n; row += n) {
    Vec peak = value_of(row[0]);
    V sum = {};
    for (Index k = 1; k < n; ++k) peak = max(value_of(row[k]), peak);
    for (Index k = 0; k < n; ++k) sum += row[k] = exp_of_negative(row[k] - peak);
    const V factor = 1 / sum;
    for (Index k = 0; k < n; ++k) row[k] *= factor;
  }
}

constexpr Index kMaxSize = 64;

// V is Vec, or Dual for the tangents. Size is an Index, or a constant that lets the loops unroll and their arrays
// stay in registers.
//
// An iteration's record is its matrix before the column step, then the n factors of that step. Backward carries
// g = m ⊙ d_m, which a step that normalises some lines of m takes to g − m·(the sum of g along each line).
template <class V, class Size, Index Capacity>
struct Steps {
  Size n;
  float eps;
  Index batches;

  // The vectors of one batch, and of all.
  Index span() const { return n * n + n; }
  Index stride() const { return batches * span(); }

  void first(const V* softmax, V* record) const {
    for (Index k = 0; k < n; ++k) {
      V total = splat(eps);
      for (Index i = k; i < n * n; i += n) total += record[i] = softmax[i] + eps;
      for (Index i = k; i < n * n; i += n) record[i] /= total;
      record[n * n + k] = splat(1);
    }
  }

  HMOPS_INLINE void next(const V* last, V* record) const {
    V factors[Capacity], totals[Capacity], row[Capacity];
    for (Index k = 0; k < n; ++k) factors[k] = last[n * n + k], totals[k] = splat(eps);
    for (Index i = 0; i < n * n; i += n) {
      V total = splat(eps);
      for (Index k = 0; k < n; ++k) total += row[k] = last[i + k] * factors[k];
      const V factor = 1 / total;
      for (Index k = 0; k < n; ++k) totals[k] += record[i + k] = row[k] * factor;
    }
    for (Index k = 0; k < n; ++k) record[n * n + k] = 1 / totals[k];
  }

  // target = m ⊙ the record's matrix after its column step, where no m stands for ones.
  void times_result(const V* m, const V* record, V* target) const {
    for (Index i = 0; i < n * n; i += n) {
      for (Index k = 0; k < n; ++k) {
        const V result = record[i + k] * record[n * n + k];
        target[i + k] = m ? m[i + k] * result : result;
      }
    }
  }

  // Back through one iteration. The sums of g's columns follow g, as a record's factors follow its matrix.
  HMOPS_INLINE void next_backward(const V* record, V* g) const {
    V columns[Capacity], sums[Capacity], row[Capacity];
    for (Index k = 0; k < n; ++k) columns[k] = -g[n * n + k] * record[n * n + k], sums[k] = V{};
    for (Index i = 0; i < n * n; i += n) {
      V total = {};
      for (Index k = 0; k < n; ++k) total -= row[k] = fma(columns[k], record[i + k], g[i + k]);
      for (Index k = 0; k < n; ++k) sums[k] += g[i + k] = fma(total, record[i + k], row[k]);
    }
    for (Index k = 0; k < n; ++k) g[n * n + k] = sums[k];
  }

  // Back through the first step and the softmax, which leaves d_logits in place of g.
  void first_backward(const V* softmax, const V* record, V* g) const {
    for (Index i = 0; i < n * n; i += n) {
      V total = {};
      for (Index k = 0; k < n; ++k) {
        const V s = softmax[i + k], share = zero_where(value_of(s) == 0, s / (s + eps));
        total -= g[i + k] = fma(-g[n * n + k], record[i + k], g[i + k]) * share;
      }
      for (Index k = 0; k < n; ++k) g[i + k] = fma(total, softmax[i + k], g[i + k]);
    }
  }

  // Leaves the softmax in place of the logits. Each iteration's records lie `advance` after the last one's.
  void iterate(V* logits, Index iters, V* records, Index advance, Prefetcher& ahead) const {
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

  void forward(V* logits, Index iters, V* results, Prefetcher& ahead) const {
    iterate(logits, iters, results, 0, ahead);
    for (Index b = 0; b < stride(); b += span()) times_result(nullptr, results + b, results + b);
  }

  // Turns d_y into d_logits, in place.
  void backward(V* logits, Index iters, V* records, V* d, Prefetcher& ahead, Prefetcher& later) const {
    iterate(logits, iters, records, stride(), ahead);
    for (Index b = 0; b < stride(); b += span()) {
      V* const g = d + b;
      times_result(g, records + (iters - 1) * stride() + b, g);
      for (Index k = 0; k < n; ++k) {
        g[n * n + k] = V{};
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

template <class V, Index N>
using FixedSteps = Steps<V, std::integral_constant<Index, N>, N>;

template <class V, class Body>
void with_steps(Index n, float eps, Index tokens, const Body& body) {
  const Index batches = ceil_div(tokens, kLanes);
  if (n == 2) return body(FixedSteps<V, 2>{{}, eps, batches});
  if (n == 4) return body(FixedSteps<V, 4>{{}, eps, batches});
  if (n == 8) return body(FixedSteps<V, 8>{{}, eps, batches});
  if (n > kMaxSize) throw std::logic_error("sinkhorn: the cpu kernel should have declined so large a matrix");
  body(Steps<V, Index, kMaxSize>{n, eps, batches});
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

template <class V>
void forward(Operand source, Index iters, float eps, const Output& y) {
  if (!y) return;
  const Tensor& logits = source.value;
  const Index n = logits.size[1], span = n * n + n, batches = batches_at_once(n, logits.size[0]);
  parallel_for(logits.size[0], 8.0 * iters * n * n, kLanes, [&](Index begin, Index end) {
    Lanes<V> lanes(n * n);
    const Buffer<V> matrices(batches * span + kLanes), results = Buffer<V>::zeros(batches * span + kLanes);
    for_pieces(begin, end, batches * kLanes, [&](Index first, Index count) {
      lanes.read(source, first, count, matrices, span);
      Prefetcher ahead(tokens_of(y, first, count), tokens_of(logits, first + count, count), iters * batches);
      with_steps<V>(n, eps, count, [&](auto steps) { steps.forward(matrices, iters, results, ahead); });
      lanes.write(results, span, first, count, y);
    });
  });
}

// Runs the forward again, keeping every step of a few batches in the cache, and then goes back through them.
template <class V>
void backward(Operand seed, Operand source, Index iters, float eps, const Output& d_logits) {
  if (!d_logits) return;
  const Tensor &d_y = seed.value, &logits = source.value;
  const Index n = logits.size[1], span = n * n + n, batches = batches_at_once(n, logits.size[0]), size = batches * span;
  if (iters > INT64_MAX / size) throw std::bad_alloc();
  parallel_for(logits.size[0], 16.0 * iters * n * n, kLanes, [&](Index begin, Index end) {
    Lanes<V> lanes(n * n);
    const Buffer<V> matrices(size + kLanes), d(size + kLanes), records(iters * size);
    for_pieces(begin, end, batches * kLanes, [&](Index first, Index count) {
      lanes.read(source, first, count, matrices, span);
      lanes.read(seed, first, count, d, span);
      Prefetcher ahead(tokens_of(d_logits, first, count), {}, iters * batches);
      Prefetcher later(tokens_of(logits, first + count, count), tokens_of(d_y, first + count, count), iters * batches);
      with_steps<V>(n, eps, count, [&](auto steps) { steps.backward(matrices, iters, records, d, ahead, later); });
      lanes.write(d, span, first, count, d_logits);
    });
  });
}

void sinkhorn(const Tensor& logits, Index iters, float eps, const Output& y) {
  forward<Vec>({logits, {}}, iters, eps, y);
}
HMOPS_EXPORT(sinkhorn);

void sinkhorn_jvp(const Tensor& logits, const Tensor& t_logits, Index iters, float eps, const Output& t_y) {
  forward<Dual>({logits, t_logits}, iters, eps, t_y);
}
HMOPS_EXPORT(sinkhorn_jvp);

void sinkhorn_backward(const Tensor& d_y, const Tensor& logits, Index iters, float eps, const Output& d_logits) {
  backward<Vec>({d_y, {}}, {logits, {}}, iters, eps, d_logits);
}
HMOPS_EXPORT(sinkhorn_backward);

void sinkhorn_hvp(const Tensor& d_y, const Tensor& t_d_y, const Tensor& logits, const Tensor& t_logits, Index iters,
                  float eps, const Output& t_d_logits) {
  backward<Dual>({d_y, t_d_y}, {logits, t_logits}, iters, eps, t_d_logits);
}
HMOPS_EXPORT(sinkhorn_hvp);

}  // namespace
}  // namespace hmops
