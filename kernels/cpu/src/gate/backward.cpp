// The gate's backward. Unless the logits have a cotangent or go through a softmax, d_z has only K entries a row.
#include "gate/scores.h"
#include "gemm/gemm.h"
#include "gemm/row_products.h"
#include "slots.h"

namespace hmops {
namespace {

constexpr double kCostOfSlope = 64;
constexpr Index kBlock = 64;  // rows whose slopes are computed together

// From the cotangents of the routing weights and of `kept` to that of the logits.
struct RouteVjp {
  const char* op;
  const Tensor &d_weights, &d_kept, &indices, &kept;
  const Index experts;
  const float scaling_factor;
  const Scoring scoring;
  const bool normalize;
  const Index tokens = d_weights.size[0], top_k = d_weights.size[1];

  // The backward primitives can be called with anything.
  HMOPS_INLINE Index checked(Index value) const {
    if (value < 0 || value >= experts) refuse(value);
    return value;
  }
  [[noreturn]] void refuse(Index value) const {
    throw ValueError(std::string(op) + ": indices holds " + std::to_string(value) + ", expected 0 to " +
                     std::to_string(experts - 1));
  }

  HMOPS_INLINE Index expert(Index row, Index k) const { return checked(indices.integer(row, k)); }
  std::vector<Index> chosen() const {
    std::vector<Index> all = integers(indices);
    for (const Index value : all) checked(value);
    return all;
  }

  // Turns one row of d_weights into d_u, in place. In double, since the difference cancels where one score dominates.
  void through_weights(const float* u, float* seeds) const {
    double total = kGateEpsilon, mean = 0;
    for (Index k = 0; normalize && k < top_k; ++k) total += u[k], mean += double(seeds[k]) * u[k];
    const double factor = normalize ? scaling_factor / total : scaling_factor;
    mean /= total;
    for (Index k = 0; k < top_k; ++k) seeds[k] = static_cast<float>((seeds[k] - mean) * factor);
  }

  Index slots_of_block() const { return round_up(std::min(kBlock, tokens) * top_k, kLanes); }

  // d_z at the chosen experts of a block, as [rows, K]. `scratch` has room for three blocks of slots.
  void at_chosen(Index first, Index rows, float* scratch, float* d_z) const {
    float *const z = scratch, *const u = z + slots_of_block(), *const slopes = u + slots_of_block();
    const Index count = rows * top_k;
    widen_rows(kept, first, first + rows, z);
    widen_rows(d_weights, first, first + rows, d_z);
    compute_slopes(scoring, z, count, u, slopes);
    for (Index i = 0; i < count; i += top_k) through_weights(u + i, d_z + i);
    for (Index i = 0; i < count; ++i) d_z[i] *= slopes[i];
    if (!d_kept) return;
    widen_rows(d_kept, first, first + rows, z);
    for (Index i = 0; i < count; ++i) d_z[i] += z[i];
  }

  // The same for all the tokens.
  Buffer<float> sparse() const {
    Buffer<float> d_z(tokens * top_k);
    parallel_for(tokens, kCostOfSlope * top_k, [&](Index begin, Index end) {
      const Buffer<float> scratch(3 * slots_of_block());
      for_pieces(begin, end, kBlock,
                 [&](Index first, Index rows) { at_chosen(first, rows, scratch, d_z + first * top_k); });
    });
    return d_z;
  }

  // Adds one whole row of d_z. `scratch` has room for three rows.
  void add_through_softmax(Index row, float* scratch, float* d_z) const {
    const Index size = round_up(experts, kLanes);
    float *const s = scratch, *const u = s + size, *const d_u = u + size;
    compute_scores(scoring, widened(kept, kept.offset(row), kept.stride[1], experts, u), experts, s);
    for (Index k = 0; k < top_k; ++k) u[k] = s[expert(row, k)];
    widen_rows(d_weights, row, row + 1, d_u);
    through_weights(u, d_u);
    double mean = 0;
    for (Index k = 0; k < top_k; ++k) mean += double(d_u[k]) * u[k];
    for (Index k = 0; k < top_k; ++k) {
      const Index e = expert(row, k);  // which may be given twice, and loses the mean once
      d_z[e] += static_cast<float>(double(u[k]) * d_u[k] - std::exchange(s[e], 0) * mean);
    }
    for (Index i = 0; i < experts; ++i) d_z[i] -= s[i] * static_cast<float>(mean);
    if (!d_kept) return;
    widen_rows(d_kept, row, row + 1, s);
    for (Index i = 0; i < experts; ++i) d_z[i] += s[i];
  }

  // Fills the contiguous [T, E] `target` with d_z, plus `d_logits` if there is one.
  void dense(const Tensor& d_logits, const Tensor& target) const {
    const bool is_softmax = scoring == Scoring::Softmax, is_wide = target.dtype == DType::Float32;
    parallel_for(tokens, experts + kCostOfSlope * (is_softmax ? experts : top_k), [&](Index begin, Index end) {
      const Buffer<float> spare(experts), slots(slots_of_block());
      const Buffer<float> scratch(3 * (is_softmax ? round_up(experts, kLanes) : slots_of_block()));
      for_pieces(begin, end, kBlock, [&](Index first, Index rows) {
        if (!is_softmax) at_chosen(first, rows, scratch, slots);
        for (Index row = first; row < first + rows; ++row) {
          float* const d_z = is_wide ? target.at<float>(row) : spare;
          d_logits ? widen_rows(d_logits, row, row + 1, d_z) : std::fill(d_z, d_z + experts, 0.0f);
          if (is_softmax) {
            add_through_softmax(row, scratch, d_z);
          } else {
            for (Index k = 0; k < top_k; ++k) d_z[expert(row, k)] += slots[(row - first) * top_k + k];
          }
          if (!is_wide) narrow(d_z, experts, target, target.offset(row));
        }
      });
    });
  }
};

// A matrix with few entries: row r has weights[i] in columns[i], for i from starts[r] up to starts[r + 1].
struct SparseMatrix {
  std::vector<Index> starts, columns;
  std::vector<float> weights;
};

// target = sparse·source, in strips of columns, so that the rows of `source` are in a cache when they are used again.
void multiply_sparse(const SparseMatrix& sparse, const DenseRows& source, const Output& target) {
  constexpr Index kStrip = 1024, kRowsOfTask = 16;
  const Index rows = target.size[0], width = target.size[1], entries = sparse.columns.size();
  const Index strip = source.size[0] > rows ? kStrip : width;
  // Each worker takes rows of about the same work, which for an expert is by how many tokens chose it.
  const int workers = workers_for(ceil_div(rows, kRowsOfTask), double(entries + rows) * width);
  const auto first_row = [&](int worker) {
    Index row = 0;
    while (sparse.starts[row] + row < (entries + rows) * worker / workers) ++row;
    return row;
  };
  parallel(workers, [&](int worker) {
    const Index begin = first_row(worker), end = first_row(worker + 1);
    std::vector<void*> sources;
    for_pieces(0, width, strip, [&](Index column, Index length) {
      for (Index row = begin; row < end; ++row) {
        const Index start = sparse.starts[row], count = sparse.starts[row + 1] - start;
        sources.resize(count);
        for (Index i = 0; i < count; ++i) sources[i] = source.address(sparse.columns[start + i], column);
        void* const sum = target.address(row, column);
        mix_rows({source.dtype, sources.data(), count}, sparse.weights.data() + start, {target.dtype, &sum, 1}, length);
      }
    });
  });
}

SparseMatrix by_token(const RouteVjp& route, const std::vector<Index>& chosen, const float* d_z) {
  SparseMatrix sparse{std::vector<Index>(route.tokens + 1), chosen, {d_z, d_z + chosen.size()}};
  for (Index token = 0; token <= route.tokens; ++token) sparse.starts[token] = token * route.top_k;
  return sparse;
}

SparseMatrix by_expert(const RouteVjp& route, const std::vector<Index>& chosen, const float* d_z) {
  SparseMatrix sparse{std::vector<Index>(route.experts + 1), {}, {}};
  for (const Index slot : slots_by_expert(chosen)) {
    ++sparse.starts[chosen[slot] + 1];
    sparse.columns.push_back(slot / route.top_k);
    sparse.weights.push_back(d_z[slot]);
  }
  std::partial_sum(sparse.starts.begin(), sparse.starts.end(), sparse.starts.begin());
  return sparse;
}

void mega_gate_route_backward(const Tensor& d_weights, const Tensor& d_kept, const Tensor& indices, const Tensor& kept,
                              float scaling_factor, const std::string& scoring_func, bool normalize,
                              const Output& d_logits) {
  if (!d_logits) return;
  const Index experts = d_logits.size[1];
  const RouteVjp route{"mega_gate_route",           d_weights, d_kept, indices, kept, experts, scaling_factor,
                       scoring_named(scoring_func), normalize};
  route.dense({}, d_logits);
}
HMOPS_EXPORT(mega_gate_route_backward);

void mega_gate_backward(const Tensor& d_logits, const Tensor& d_weights, const Tensor& d_kept, const Tensor& indices,
                        const Tensor& kept, const Tensor& hidden, const Tensor& weight, float scaling_factor,
                        const std::string& scoring_func, bool normalize, const Output& d_hidden,
                        const Output& d_weight) {
  const Index experts = weight.size[0];
  const RouteVjp route{
      "mega_gate", d_weights, d_kept, indices, kept, experts, scaling_factor, scoring_named(scoring_func), normalize};
  if (!d_logits && route.scoring != Scoring::Softmax) {
    const std::vector<Index> chosen = route.chosen();
    const Buffer<float> d_z = route.sparse();
    if (d_hidden) multiply_sparse(by_token(route, chosen, d_z), weight, d_hidden);
    if (d_weight) multiply_sparse(by_expert(route, chosen, d_z), hidden, d_weight);
    return;
  }
  const Buffer<float> storage(route.tokens * experts);
  const Tensor d_z = float_matrix(storage, route.tokens, experts);
  route.dense(d_logits, d_z);
  std::vector<Product> products;
  if (d_hidden) products.push_back({matrix_of(d_z, 0, 1), matrix_of(weight, 0, 1), matrix_of(d_hidden, 0, 1)});
  if (d_weight) products.push_back({matrix_of(d_z, 1, 0), matrix_of(hidden, 0, 1), matrix_of(d_weight, 0, 1)});
  multiply(std::move(products));
}
HMOPS_EXPORT_SAMPLED(mega_gate_backward, 2);

}  // namespace
}  // namespace hmops
