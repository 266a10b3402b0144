#include "dsa/sparse/walk.h"

#include "dsa/scratch.h"
#include "gemm/long_sums.h"

namespace hmops::dsa::sparse {
namespace {

constexpr int kHeight = 6;
constexpr Index kBandFloats = 1 << 16;        // of each thread: they stay in its second cache
constexpr Index kQueriesOfTerm = 64;          // LongSums counts so many as one
constexpr Index kSlotsOfOwner = 2 * kHeight;  // of a query, on average: fewer would leave its tiles half empty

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

Walk::Walk(const Slots& slots, const Bank& bank, Index heads, int sides, bool sums_keys, Cost cost)
    : slots_(slots),
      bank_(bank),
      heads_(heads),
      sides_(sides),
      step_(packed_step(bank.width + (bank.width > bank.main_width) * kLanes)) {
  const Index queries = slots.queries();
  const int threads = workers_for(queries, (slots.total() + queries) * cost.multiplications / kLanes);
  const double useful_owners = slots.total() / std::max<Index>(queries, 1) / kSlotsOfOwner;
  owners_ = sums_keys ? static_cast<int>(std::min<double>(threads, std::max(useful_owners, 2.0))) : 1;
  keys_each_ = ceil_div(bank.rows, owners_);

  // A band has a few places for each thread, so that they end together.
  const Index columns = sides * round_up(heads, kLanes), weights = (slots.most() + kSpareRows) * columns;
  const Index each = sums_keys && threads > 1 ? std::clamp<Index>(kBandFloats / weights, 4, 64) : 1;
  const Index place_floats = weights + 4 * slots.most() + shares_factors() * factor_floats() + cost.floats;
  const double operand_numbers = cost.query_numbers + bank.rows * bank.width;
  const Index places = std::min(queries, each * workers_with_room(threads, each * place_floats, operand_numbers));
  workers_ = static_cast<int>(std::clamp<Index>(places, 1, threads));
  places_.resize(places);
  for (Place& place : places_) {
    place.rows = Buffer<Index>(slots.most());
    place.weights = Buffer<float>::zeros(weights);
    place.visit = {0, 0, 0, {place.rows, 0}, {place.weights, columns}, {}};
  }
  if (sums_keys) deal_keys();
}

void Walk::deal_keys() {
  sums_ = Buffer<float>::zeros(owners_ * keys_each_ * step_);
  owner_of_ = Buffer<int>(bank_.rows);
  positions_ = Buffer<Index>(bank_.rows);
  for (Index key = 0; key < bank_.rows; ++key) {
    // Each round starts at a multiple of the golden ratio, so that keys at any regular distance are dealt evenly too.
    const Index round = key / owners_, fraction = static_cast<uint32_t>(round) * 2654435769u;
    owner_of_[key] = static_cast<int>((key + (fraction * owners_ >> 32)) % owners_);
    positions_[key] = owner_of_[key] * keys_each_ + round;
  }
  for (Place& place : places_) {
    place.first_slots = Buffer<Index>(owners_);
    place.next_slots = Buffer<Index>(slots_.most());
    if (shares_factors()) place.factors = Buffer<float>::zeros(factor_floats());
  }
  for (int owner = 0; !shares_factors() && owner < owners_; ++owner) {
    own_factors_.push_back(Buffer<float>::zeros(factor_floats()));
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
      for (Index i; queue.pop(i);) {
        body(worker, prepare(places_[i], first + i));
        hand_over(places_[i]);
      }
    });
    for (; counted < first + count; counted += kQueriesOfTerm) {
      long_sums.before_term(sums_, owners_ * keys_each_ * step_);
    }
    parallel(owners_, [&](int owner) {
      for (Index i = 0; i < count; ++i) add_owned(places_[i], owner);
    });
  });
  long_sums.finish(sums_);
}

void Walk::pack_factors(const Visit& visit, float* target) const {
  const Rows<float> factors{target, step_};
  for (Index side = 0; side < sides_; ++side) {
    const auto& [main, rope] = visit.factors[side];
    pack(main, factors.from(side * heads_, 0), 0);
    if (rope) pack(rope, factors.from(side * heads_, main.columns), 0);
  }
}

// Does once for a query what each owner would otherwise repeat.
void Walk::hand_over(Place& place) const {
  const Keys keys = place.visit.keys;
  std::fill_n(place.first_slots.get(), owners_, kNoSlot);
  for (Index slot = keys.count - 1; slot >= 0; --slot) {
    place.next_slots[slot] = std::exchange(place.first_slots[owner_of_[keys.rows[slot]]], slot);
  }
  if (shares_factors() && keys.count > 0) pack_factors(place.visit, place.factors);
}

void Walk::add_owned(const Place& place, int owner) const {
  const Visit& visit = place.visit;
  Index slot = place.first_slots[owner];
  if (slot == kNoSlot) return;
  float* factors = shares_factors() ? place.factors : own_factors_[owner];
  if (!shares_factors()) pack_factors(visit, factors);
  while (slot != kNoSlot) {
    const float* weights[kHeight];
    float* targets[kHeight];
    int height = 0;
    for (; height < kHeight && slot != kNoSlot; ++height, slot = place.next_slots[slot]) {
      weights[height] = visit.weights[slot], targets[height] = sums_ + positions_[visit.keys.rows[slot]] * step_;
    }
    for (int spare = height; spare < kHeight; ++spare) weights[spare] = weights[0], targets[spare] = targets[0];
    for_panels(bank_.width, [&](auto vectors, Index column) {
      add_tile<vectors>(weights, sides_, heads_, {factors, step_}, targets, height, column);
    });
  }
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

}  // namespace hmops::dsa::sparse
