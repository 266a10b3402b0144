// The products of one query's heads with the keys that it reads. All heads share each key, so these are matrix
// products.
//
// What has a number for each slot and head is [slots, heads], with the heads across the vector lanes.
#pragma once

#include "dsa/sparse/sums.h"

namespace hmops::dsa::sparse {

// A query's keys, as rows of a Bank.
struct Keys {
  const Index* rows;
  Index count;
};

// Every key, packed once, in the order that Slots counts them. A rope continues an entry's row.
struct Bank {
  // Without `weighs` it serves only for dot products.
  Bank(const Tensor& entries, const Tensor& rope, const Tensor& window, Packing packing, bool weighs);

  // target [heads, columns] = weightsᵀ·keys. Its rows have room for whole vectors, and kSpareRows follow them.
  void weigh(Keys keys, Rows<float> weights, Index heads, Index columns, Rows<float> target) const;

  Packing packing;
  Index rows_each, rows;  // of one batch row, and of all
  Index main_width, width, depth;
  Rows<float> floats, words;
  int exponent = kNoExponent;

 private:
  Buffer<float> floats_, words_;
};

// One thread's query, as columns. It may have a second side, such as its cotangent, which shares the pass over the
// keys.
class Query {
 public:
  Query(const Bank& bank, Index heads, int sides)
      : bank_(bank),
        side_(round_up(heads, kLanes)),
        columns_(sides * side_),
        packed_(Buffer<float>::zeros(bank.depth * columns_)) {}

  // Its size, with that of a result [heads, width] of Bank::weigh.
  static Index floats(const Bank& bank, Index heads, int sides) {
    return bank.width * (sides * round_up(heads, kLanes) + heads + kSpareRows);
  }

  // Each is [heads, width]. A side must always have a rope, or never.
  void take(int side, const Matrix& main, const Matrix& rope);
  // Into [slots, sides, heads in whole vectors], which kSpareRows follow.
  void dots(Keys keys, Rows<float> target) const;

 private:
  const Bank& bank_;
  Index side_, columns_;
  Buffer<float> packed_;
  int exponents_[2] = {kNoExponent, kNoExponent};
};

}  // namespace hmops::dsa::sparse
