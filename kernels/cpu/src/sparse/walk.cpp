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
      workers_(workers_for(slots.queries(), (slots.total() + slots.queries()) * cost / kLanes)),
      keys_each_(ceil_div(bank.rows, workers_)) {
  const Index columns = sides * round_up(heads, kLanes), weights = (slots.most() + kSpareRows) * columns;
  const Index each = sums_keys && workers_ > 1 ? std::clamp<Index>(kBandFloats / weights, 4, 64) : 1;
  places_.resize(std::min(slots.queries(), workers_ * each));
  for (Place& place : places_) {
    place.rows = Buffer<Index>(slots.most());
    place.weights = Buffer<float>::zeros(weights);
    place.visit = {0, 0, 0, {place.rows, 0}, {place.weights, columns}, {}};
  }
  if (sums_keys) deal_keys();
}

void Walk::deal_keys() {
  sums_ = Buffer<float>::zeros(workers_ * keys_each_ * step_);
  positions_ = Buffer<Index>(bank_.rows);
  for (Index key = 0; key < bank_.rows; ++key) {
    // Each round starts at a multiple of the golden ratio, so that keys at any regular distance are dealt evenly too.
    const Index round = key / workers_, fraction = static_cast<uint32_t>(round) * 2654435769u;
    positions_[key] = (key + (fraction * workers_ >> 32)) % workers_ * keys_each_ + round;
  }
  for (int worker = 0; worker < workers_; ++worker) {
    owners_.push_back({Buffer<Index>(slots_.most()), Buffer<float>::zeros(sides_ * heads_ * step_)});
  }
}

Visit& Walk::prepare(Place& place, Index query) const {
  Visit& visit = place.visit;
  visit.query = query, visit.batch = slots_.batch_of(query), visit.token = slots_.token_of(query);
  visit.keys.count = slots_.list(query, place.rows);
  return visit;
}

void Walk::run(const std::function<void(int, Visit&)>& body) {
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
  LongSums long_sums;
  Index counted = 0;
  for_pieces(0, queries, places_.size(), [&](Index first, Index count) {
    TaskQueue queue(count);
    parallel(workers_, [&](int worker) {
      for (Index i; queue.pop(i);) body(worker, prepare(places_[i], first + i));
    });
    for (; counted < first + count; counted += kQueriesOfTerm) {
      long_sums.before_term(sums_, workers_ * keys_each_ * step_);
    }
    parallel(workers_, [&](int worker) {
      for (Index i = 0; i < count; ++i) add_owned(places_[i].visit, worker);
    });
  });
  long_sums.finish(sums_);
}

void Walk::add_owned(const Visit& visit, int worker) const {
  Index* owned = owners_[worker].slots;
  Index count = 0;
  for (Index slot = 0; slot < visit.keys.count; ++slot) {
    const Index position = positions_[visit.keys.rows[slot]] - worker * keys_each_;
    owned[count] = slot;
    count += 0 <= position && position < keys_each_;
  }
  const Rows<float> factors{owners_[worker].factors, step_};
  for (Index side = 0; count && side < sides_; ++side) {
    const auto& [main, rope] = visit.factors[side];
    pack(main, factors.from(side * heads_, 0), 0);
    if (rope) pack(rope, factors.from(side * heads_, main.columns), 0);
  }
  for_pieces(0, count, kHeight, [&](Index first, Index height) {
    const float* weights[kHeight];
    float* targets[kHeight];
    for (int i = 0; i < kHeight; ++i) {
      const Index slot = owned[first + std::min<Index>(i, height - 1)];
      weights[i] = visit.weights[slot], targets[i] = sums_ + positions_[visit.keys.rows[slot]] * step_;
    }
    for_panels(bank_.width, [&](auto vectors, Index column) {
      add_tile<vectors>(weights, sides_, heads_, factors, targets, static_cast<int>(height), column);
    });
  });
}

void Walk::write(const Output& gradient, Index row, Index column) const {
  if (!gradient) return;
  const Index each = gradient.size[1], width = gradient.size[3];
  parallel_for(gradient.size[0] * each, width, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      const Index key = i / each * bank_.rows_each + row + i % each;
      narrow(sums_ + positions_[key] * step_ + column, width, gradient, i * width);
    }
  });
}

}  // namespace hmops::sparse
