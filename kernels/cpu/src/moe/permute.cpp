// Sorting tokens by expert, and back. Slot t·K + k is token t's k-th expert.
#include "gemm/row_products.h"
#include "moe/sorted_rows.h"
#include "slots.h"

namespace hmops {
namespace {

// target[row] = source[source_row(row)]
template <class SourceRow>
void gather_rows(const DenseRows& source, const SourceRow& source_row, const Output& target) {
  const Index bytes = target.size[1] * item_size(target.dtype);
  parallel_for(target.size[0], target.size[1], [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) std::memcpy(target.address(row), source.address(source_row(row)), bytes);
  });
}

// y[t] = Σₖ probs[t, k]·permuted[rows[t·K + k]], where no probs stand for ones.
void sum_slots(const DenseRows& permuted, const std::vector<Index>& rows, const Tensor& probs, const Output& y) {
  const Index top_k = permuted.size[0] / y.size[0], width = y.size[1];
  parallel_for(y.size[0], top_k * width, [&](Index begin, Index end) {
    std::vector<void*> sources(top_k);
    std::vector<float> weights(top_k, 1);
    for (Index token = begin; token < end; ++token) {
      for (Index k = 0; k < top_k; ++k) sources[k] = permuted.address(rows[token * top_k + k]);
      if (probs) widen_rows(probs, token, token + 1, weights.data());
      void* const target = y.address(token);
      mix_rows({y.dtype, sources.data(), top_k}, weights.data(), {y.dtype, &target, 1}, width);
    }
  });
}

void moe_token_permute(const DenseRows& tokens, const Tensor& indices, const Output& permuted,
                       const Output& sorted_indices) {
  std::vector<Index> experts = integers(indices);
  const Index highest = std::clamp<Index>(*std::max_element(experts.begin(), experts.end()), 0, INT64_MAX - 1);
  for (Index& expert : experts) expert = expert < 0 ? highest + 1 : expert;  // dropped slots go last
  const std::vector<Index> slots = slots_by_expert(experts);
  for (Index row = 0; row < permuted.size[0]; ++row)
    *sorted_indices.at<int32_t>(slots[row]) = static_cast<int32_t>(row);
  gather_rows(
      tokens, [&](Index row) { return slots[row] / indices.size[1]; }, permuted);
}
HMOPS_EXPORT_SAMPLED(moe_token_permute, 2);

void moe_token_spread(const DenseRows& tokens, const Tensor& sorted_indices, const Output& permuted) {
  const std::vector<Index> slots = slots_of_rows(checked_rows("moe_token_spread", sorted_indices));
  gather_rows(
      tokens, [&](Index row) { return slots[row] / sorted_indices.size[1]; }, permuted);
}
HMOPS_EXPORT_SAMPLED(moe_token_spread, 2);

void moe_token_permute_backward(const DenseRows& d_permuted, const Tensor& sorted_indices, const Output& d_tokens) {
  if (d_tokens) sum_slots(d_permuted, checked_rows("moe_token_permute", sorted_indices), {}, d_tokens);
}
HMOPS_EXPORT_SAMPLED(moe_token_permute_backward, 2);

void moe_token_unpermute(const DenseRows& permuted, const Tensor& sorted_indices, const Tensor& probs,
                         const Output& y) {
  const std::vector<Index> rows = checked_rows("moe_token_unpermute", sorted_indices);
  if (probs) return sum_slots(permuted, rows, probs, y);
  gather_rows(
      permuted, [&](Index slot) { return rows[slot]; }, y);
}
HMOPS_EXPORT_SAMPLED(moe_token_unpermute, 2);

void moe_token_unpermute_backward(const DenseRows& d_y, const DenseRows& permuted, const Tensor& sorted_indices,
                                  const Tensor& probs, const Output& d_permuted, const Output& d_probs) {
  const std::vector<Index> rows = checked_rows("moe_token_unpermute", sorted_indices);
  const Index top_k = probs.size[1], width = d_y.size[1];
  if (d_permuted) {
    const std::vector<Index> slots = slots_of_rows(rows);
    if (!probs)
      return gather_rows(
          d_y, [&](Index row) { return slots[row]; }, d_permuted);
    const Buffer<float> weights(probs.numel());
    widen_rows(probs, 0, probs.size[0], weights);
    parallel_for(slots.size(), width, [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        void *const source = d_y.address(slots[row] / top_k), *const target = d_permuted.address(row);
        mix_rows({d_y.dtype, &source, 1}, weights + slots[row], {d_y.dtype, &target, 1}, width);
      }
    });
  }
  if (!d_probs) return;
  parallel_for(d_y.size[0], top_k * width, [&](Index begin, Index end) {
    std::vector<void*> sources(top_k);
    std::vector<float> dots;
    for (Index token = begin; token < end; ++token) {
      for (Index k = 0; k < top_k; ++k) sources[k] = permuted.address(rows[token * top_k + k]);
      void* const seed = d_y.address(token);
      dots.assign(top_k, 0);
      add_dots({d_y.dtype, &seed, 1}, {d_y.dtype, sources.data(), top_k}, width, dots.data());
      narrow(dots.data(), top_k, d_probs, d_probs.offset(token));
    }
  });
}
HMOPS_EXPORT_SAMPLED(moe_token_unpermute_backward, 2);

}  // namespace
}  // namespace hmops
