// Sharing the queries among threads, and summing what they add to the keys' gradient.
//
// Any query may add to any key. So queries go in bands: first each leaves its terms, and then each thread adds those of
// the keys that it owns, in the queries' order. That gives the same bits on every run, with one copy of the gradient.
#pragma once

#include <functional>

#include "sparse/products.h"
#include "sparse/slots.h"

namespace hmops::sparse {

// One query. Its keys' gradient is Σ over sides of weights·factors.
struct Visit {
  Index query, batch, token;
  Keys keys;
  Rows<float> weights;  // as Query::dots fills it
  struct {
    Matrix main, rope;  // each is [heads, width]. A side must always have a rope, or never.
  } factors[2];
};

class Walk {
 public:
  // A slot takes about `cost` multiplications.
  Walk(const Slots& slots, const Bank& bank, Index heads, int sides, bool sums_keys, double cost);

  int workers() const { return workers_; }
  // Calls body(worker, visit) for every query.
  void run(const std::function<void(int, Visit&)>& body);
  // Rounds the part of the keys' gradient that begins at this row of each batch row, and this column.
  void write(const Output& gradient, Index row, Index column) const;

 private:
  struct Place {
    Visit visit;
    Buffer<Index> rows;
    Buffer<float> weights;
  };
  // Each thread packs the factors for itself: reading what another core has just written can take longer.
  struct Owner {
    Buffer<Index> slots;
    Buffer<float> factors;  // [sides, heads, width]
  };

  Visit& prepare(Place& place, Index query) const;
  void deal_keys();
  void add_owned(const Visit& visit, int worker) const;

  const Slots& slots_;
  const Bank& bank_;
  Index heads_, sides_, step_;
  int workers_;
  std::vector<Place> places_;
  std::vector<Owner> owners_;
  // A thread's keys lie together in the sums, or the hardware would prefetch each other's rows from under them.
  Index keys_each_;
  Buffer<Index> positions_;
  Buffer<float> sums_;
};

}  // namespace hmops::sparse
