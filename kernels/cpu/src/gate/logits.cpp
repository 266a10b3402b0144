// The gate's projection.
#include "gemm/gemm.h"
#include "gemm/row_products.h"

namespace hmops {
namespace {

constexpr Index kFewTokens = 12;  // up to here, packing the weight would take longer than multiplying by it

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
HMOPS_EXPORT_SAMPLED(mega_gate_logits, 2);

}  // namespace
}  // namespace hmops
