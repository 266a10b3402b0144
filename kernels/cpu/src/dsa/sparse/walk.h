// Sharing the queries among threads, and summing what they add to the keys' gradient.
//
// Any query may add to any key. So queries go in bands: first each leaves its terms, and then each thread adds those of
// the keys that it owns, in the queries' order. That gives the same bits on every run, with one copy of the gradient.
#pragma once

#include <functional>

#include "dsa/sparse/products.h"
#include "dsa/sparse/slots.h"

namespace hmops::dsa::sparse {

// One query. Its keys' gradient is Σ over sides of weights·factors.
struct Visit {
  Index query, batch, token;
  Keys keys;
  Rows<float> weights;  // as Query::dots fills it
  struct {
    Matrix main, rope;  // each is [heads, width]. A side must always have a rope, or never.
  } factors[2];
};

// What a walk's body takes, which decides on how many threads it runs.
struct Cost {
  double multiplications;  // for a slot
  Index floats;            // of a thread's scratch memory
  Index query_numbers;     // of the operands that have a row for each query
};

class Walk {
 public:
  Walk(const Slots& slots, const Bank& bank, Index heads, int sides, bool sums_keys, Cost cost);

  int workers() const { return workers_; }
  // Calls body(worker, visit) for every query.
  void run(const std::function<void(int, Visit&)>& body);
  // Rounds the part of the keys' gradient that begins at this row of each batch row, and this column.
  void write(const Output& gradient, Index row, Index column) const;

 private:
  static constexpr Index kNoSlot = -1;

  // One query of a band.
  struct Place {
    Visit visit;
    Buffer<Index> rows;
    Buffer<float> weights;
    Buffer<Index> first_slots, next_slots;  // a linked list of each owner's slots
    Buffer<float> factors;                  // packed, if the owners share them
  };

  // Two threads each pack the factors for themselves, since reading what another core has just written can take longer.
  // More would repeat too much.
  bool shares_factors() const { return owners_ > 2; }
  Index factor_floats() const { return sides_ * heads_ * step_; }

  Visit& prepare(Place& place, Index query) const;
  void deal_keys();
  void pack_factors(const Visit& visit, float* target) const;
  void hand_over(Place& place) const;
  void add_owned(const Place& place, int owner) const;

  const Slots& slots_;
  const Bank& bank_;
  Index heads_, sides_, step_;
  int workers_, owners_;  // the threads that visit queries, and those that own keys
  std::vector<Place> places_;
  std::vector<Buffer<float>> own_factors_;
  // A thread's keys lie together in the sums, or the hardware would prefetch each other's rows from under them.
  Index keys_each_;
  Buffer<int> owner_of_;
  Buffer<Index> positions_;
  Buffer<float> sums_;
};

}  // namespace hmops::dsa::sparse
