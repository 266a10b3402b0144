// The gate's forward. z is logits, s scores and u the selected scores.
#include "gate_scores.h"
#include "gate_top_k.h"
#include "gemm.h"
#include "row_products.h"

namespace hmops {
namespace {

constexpr double kCostOfScore = 32;
constexpr Index kFewTokens = 12;  // up to here, packing the weight would take longer than multiplying by it

// Padded with −∞, which keeps the lanes past the last expert from being chosen.
Buffer<float> padded_bias(const Tensor& bias) {
  const Index experts = bias.size[0], size = round_up(experts, kLanes);
  Buffer<float> padded(size);
  widen_rows(bias, 0, experts, padded);
  std::fill(padded + experts, padded + size, -kInfinity);
  return padded;
}

void mega_gate_route(const Tensor& logits, const Tensor& correction_bias, const Tensor& vision_bias,
                     const Tensor& image_mask, float scaling_factor, const std::string& scoring_func, bool normalize,
                     const Output& weights, const Output& indices, const Output& kept) {
  const Scoring scoring = scoring_named(scoring_func);
  const Index experts = logits.size[1], size = round_up(experts, kLanes), top_k = indices.size[1];
  const Buffer<float> text = padded_bias(correction_bias);
  const Buffer<float> vision = vision_bias && image_mask ? padded_bias(vision_bias) : Buffer<float>();
  parallel_for(logits.size[0], kCostOfScore * size, [&](Index begin, Index end) {
    const Buffer<float> scratch(3 * size);
    float *const s = scratch + size, *const keys = s + size;
    const Index bytes_of_logit = logits.stride[1] * item_size(logits.dtype);
    TopK best(experts, top_k);
    for (Index row = begin; row < end; ++row) {
      const float* z = widened(logits, logits.offset(row), logits.stride[1], experts, scratch);
      compute_scores(scoring, z, experts, s);
      const float* bias = vision && *image_mask.at<uint8_t>(row) ? vision : text;
      // The next row arrives while this one's experts are chosen.
      const char* const next = static_cast<const char*>(logits.address(std::min(row + 1, end - 1)));
      for (Index i = 0; i < size; i += kLanes) {
        __builtin_prefetch(next + i * bytes_of_logit);
        store(keys + i, load(s + i) + load(bias + i));
      }
      Index* const chosen = indices.at<Index>(row);
      best.select(keys, chosen);

      double total = kGateEpsilon;
      for (Index k = 0; k < top_k; ++k) total += s[chosen[k]];
      const double factor = normalize ? scaling_factor / total : scaling_factor;
      for (Index k = 0; k < top_k; ++k) *weights.at<float>(row, k) = static_cast<float>(factor * s[chosen[k]]);
      if (scoring == Scoring::Softmax) {
        std::copy_n(z, experts, kept.at<float>(row));
      } else {
        for (Index k = 0; k < top_k; ++k) *kept.at<float>(row, k) = z[chosen[k]];
      }
    }
  });
}
HMOPS_EXPORT(mega_gate_route);

// Reads the weight once, where it lies.
void project_few(const DenseRows& hidden, const DenseRows& weight, const Output& logits) {
  constexpr Index kExperts = 4;
  const Index tokens = hidden.size[0], width = hidden.size[1];
  void* rows[kFewTokens];
  for (Index token = 0; token < tokens; ++token) rows[token] = hidden.address(token);
  const auto project = [&](Index first, Index count) {
    void* experts[kExperts];
    float dots[kFewTokens * kExperts] = {};
    for (Index i = 0; i < count; ++i) experts[i] = weight.address(first + i);
    add_dots({hidden.dtype, rows, tokens}, {weight.dtype, experts, count}, width, dots);
    for (Index token = 0; token < tokens; ++token)
      std::copy_n(dots + token * count, count, logits.at<float>(token, first));
  };
  parallel_for(weight.size[0], tokens * width,
               [&](Index begin, Index end) { for_pieces(begin, end, kExperts, project); });
}

void mega_gate_logits(const Tensor& hidden, const Tensor& weight, const Output& logits) {
  const Index tokens = hidden.size[0], width = hidden.size[1];
  const bool is_few = tokens <= kFewTokens && weight.stride[1] == 1;
  if (is_few && hidden.dtype == weight.dtype) return project_few(hidden, weight, logits);
  if (is_few && weight.dtype == DType::Float32) {
    const Buffer<float> wide(tokens * width);
    widen_rows(hidden, 0, tokens, wide);
    return project_few(float_matrix(wide, tokens, width), weight, logits);
  }
  multiply({{matrix_of(hidden, 0, 1), matrix_of(weight, 1, 0), matrix_of(logits, 0, 1)}});
}
HMOPS_EXPORT(mega_gate_logits);

}  // namespace
}  // namespace hmops
