#include "sparse/walk.h"

#include "gemm/long_sums.h"

namespace hmops::sparse {
namespace {

constexpr int kHeight = 6;
constexpr Index kBandFloats = 1 << 16;  // of each thread: they stay in its second cache
constexpr Index kQueriesOfTerm = 64;    // LongSums counts so many as one

template <int Vectors>
__attribute__((noinline)) void add_tile(const float* const* weights, Index sides, Index heads, Rows<float> factors,
                                        float* const* targets, int height, Index column) {
  const float *left[kHeight], *right = factors.data + column;
  unrolled<kHeight>([&](int i) HMOPS_INLINE_LAMBDA {
    left[i] = weights[i];
    for (Index lane = 0; lane < Vectors * kLanes; lane += 16) __builtin_prefetch(targets[i] + column + lane, true);
  });
  Sums<kHeight, Vectors> sums;
  for (Index side = 0, first = 0; side < sides; ++side, first += round_up(heads, kLanes)) {
    for (Index head = first; head < first + heads; ++head, advance(right, factors.step)) {
      sums.add([&](int i) HMOPS_INLINE_LAMBDA { return left[i] + head; }, right);
    }
  }
  // Row by row, since two slots may name one key.
  unrolled<kHeight>([&](int i) HMOPS_INLINE_LAMBDA {
    if (i < height) sums.add_row_to(i, targets[i] + column);
  });
}

}  // namespace

Walk::Walk(const Slots& slots, const Bank& bank, Index heads, int sides, bool sums_keys, double cost)
    : slots_(slots),
      bank_(bank),
      heads_(heads),
      sides_(sides),
      step_(packed_step(bank.width + (bank.width > bank.main_width) * kLanes)),
      workers_(workers_for(slots.queries(), (slots.total() + slots.queries()) * cost / kLanes)) {
  const Index columns = sides * round_up(heads, kLanes), weights = (slots.most() + kSpareRows) * columns;
  const Index factors = sums_keys ? sides * heads * step_ : 0;
  const Index each = sums_keys && workers_ > 1 ? std::clamp<Index>(kBandFloats / (weights + factors), 4, 64) : 1;
  places_.resize(std::min(slots.queries(), workers_ * each));
  for (Place& place : places_) {
    place.rows = Buffer<Index>(slots.most());
    place.weights = Buffer<float>::zeros(weights);
    if (sums_keys) place.factors = Buffer<float>::zeros(factors);
    place.visit = {0, 0, 0, {place.rows, 0}, {place.weights, columns}, {place.factors, step_}};
  }
  if (sums_keys) sums_ = Buffer<float>::zeros(bank.rows * step_);
}

const Visit& Walk::prepare(Place& place, Index query) const {
  Visit& visit = place.visit;
  visit.query = query, visit.batch = slots_.batch_of(query), visit.token = slots_.token_of(query);
  visit.keys.count = slots_.list(query, place.rows);
  return visit;
}

void Walk::run(const std::function<void(int, const Visit&)>& body) {
  const Index queries = slots_.queries();
  if (!sums_) {
    const Index run = std::clamp<Index>(queries / (8 * workers_), 1, 16);  // neighbours share most of a window
    TaskQueue queue(ceil_div(queries, run));
    return parallel(workers_, [&](int worker) {
      for (Index task; queue.pop(task);) {
        for (Index query = task * run; query < std::min(queries, (task + 1) * run); ++query) {
          body(worker, prepare(places_[worker], query));
        }
      }
    });
  }
  const Buffer<Index> owned(workers_ * slots_.most());
  LongSums long_sums;
  Index counted = 0;
  for_pieces(0, queries, places_.size(), [&](Index first, Index count) {
    TaskQueue queue(count);
    parallel(workers_, [&](int worker) {
      for (Index i; queue.pop(i);) body(worker, prepare(places_[i], first + i));
    });
    for (; counted < first + count; counted += kQueriesOfTerm) long_sums.before_term(sums_, bank_.rows * step_);
    parallel(workers_, [&](int worker) {
      for (Index i = 0; i < count; ++i) add_owned(places_[i].visit, worker, owned + worker * slots_.most());
    });
  });
  long_sums.finish(sums_);
}

void Walk::add_owned(const Visit& visit, int worker, Index* owned) const {
  Index count = 0;
  for (Index slot = 0; slot < visit.keys.count; ++slot) {
    // Multiples of the golden ratio deal any run of keys evenly.
    const uint64_t fraction = static_cast<uint32_t>(visit.keys.rows[slot]) * 2654435769u;
    owned[count] = slot;
    count += static_cast<int>(fraction * workers_ >> 32) == worker;
  }
  for_pieces(0, count, kHeight, [&](Index first, Index height) {
    const float* weights[kHeight];
    float* targets[kHeight];
    for (int i = 0; i < kHeight; ++i) {
      const Index slot = owned[first + std::min<Index>(i, height - 1)];
      weights[i] = visit.weights[slot], targets[i] = sums_ + visit.keys.rows[slot] * step_;
    }
    for_panels(bank_.width, [&](auto vectors, Index column) {
      add_tile<vectors>(weights, sides_, heads_, visit.factors, targets, static_cast<int>(height), column);
    });
  });
}

void Walk::write(const Output& gradient, Index row, Index column) const {
  if (!gradient) return;
  const Index each = gradient.size[1], width = gradient.size[3];
  parallel_for(gradient.size[0] * each, width, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      narrow(sums_ + (i / each * bank_.rows_each + row + i % each) * step_ + column, width, gradient, i * width);
    }
  });
}

}  // namespace hmops::sparse
