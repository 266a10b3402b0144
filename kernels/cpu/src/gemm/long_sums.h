// Keeps float32 sums of many terms from drifting, as they do once each term is small beside its sum.
#pragma once

#include <utility>
#include <vector>

#include "runtime/tensor.h"

namespace hmops {

// Every so many terms it moves the sums into doubles, and they start again from zero. Short sums only pay for a count.
class LongSums {
 public:
  // Call before each term is added to the `count` sums.
  void before_term(float* sums, Index count) {
    if (terms_++ < kTermsOfRun) return;
    terms_ = 1;
    earlier_.resize(count);
    for (Index i = 0; i < count; ++i) earlier_[i] += std::exchange(sums[i], 0.0f);
  }

  // Puts back all that was moved, and is then ready for other sums.
  void finish(float* sums) {
    for (size_t i = 0; i < earlier_.size(); ++i) sums[i] = static_cast<float>(earlier_[i] + sums[i]);
    earlier_.clear();
    terms_ = 0;
  }

 private:
  static constexpr int kTermsOfRun = 64;

  std::vector<double> earlier_;
  int terms_ = 0;
};

}  // namespace hmops
