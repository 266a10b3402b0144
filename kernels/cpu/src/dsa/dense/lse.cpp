// Each query's maximum and sum of exponentials, over the attention's logits or the indexer's scores.
#include "dsa/dense/scores.h"

namespace hmops::dsa::dense {
namespace {

struct Running {
  PerQuery maximum, exp_sum;

  void reset() {
    std::fill_n(maximum.values, kPanel, -kInfinity);
    exp_sum = {};
  }

  void add(const Patch& patch, const float* logits, float scale) {
    for_lanes([&](int lane) {
      const Ints seen = patch.seen(lane);
      const auto logit = [&](int key) { return scale * load(logits + key * kPanel + lane); };
      Vec peak = maximum(lane), sum = {};
      for (int key = 0; key < patch.keys; ++key) peak = max(key < seen ? logit(key) : splat(-kInfinity), peak);
      const Vec shift = peak == -kInfinity ? Vec{} : peak;
      for (int key = 0; key < patch.keys; ++key) sum += key < seen ? exp(logit(key) - shift) : Vec{};
      exp_sum.set(lane, fma(exp_sum(lane), exp(maximum(lane) - shift), sum));
      maximum.set(lane, peak);
    });
  }

  void write(Index queries, float* maxima, float* sums, Index step) const {
    for (Index query = 0; query < queries; ++query) {
      const float peak = maximum.values[query], sum = exp_sum.values[query];
      maxima[query * step] = sum == sum || peak == kInfinity ? peak : kNaN;  // max() passed over any NaN
      sums[query * step] = sum;
    }
  }
};

// `make` gives a thread its Attention or Indexer. The outputs are [batch, key heads, queries, ...], for `heads` in all.
template <class Make>
void summarise(const Schedule& schedule, Index heads, float scale, const Output& maximum, const Output& exp_sum,
               const Make& make) {
  std::fill_n(maximum.at<float>(), maximum.numel(), -kInfinity);
  std::fill_n(exp_sum.at<float>(), exp_sum.numel(), 0.0f);
  TaskQueue queue(schedule.blocks.size());
  parallel(schedule.workers, [&](int) {
    auto source = make();
    const Buffer<Running> running(schedule.most_panels * heads);
    for (Index task; queue.pop(task);) {
      const Block& block = schedule.blocks[task];
      source.take_queries(block);
      for (Index i = 0; i < block.panels() * heads; ++i) running[i].reset();
      for_key_tiles(block, [&](const KeyTile& tile) {
        source.for_logits(block, tile, [&](Index head, const Patch& patch, const float* logits) {
          running[patch.panel * heads + head].add(patch, logits, scale);
        });
      });
      for (Index panel = 0; panel < block.panels(); ++panel) {
        for (Index head = 0; head < heads; ++head) {
          const Index at =
              maximum.offset(block.batch, 0, block.first_query + panel * kPanel) + source.offset_of(head, maximum);
          running[panel * heads + head].write(block.queries_of(panel), maximum.at<float>() + at,
                                              exp_sum.at<float>() + at, maximum.stride[2]);
        }
      }
    }
  });
}

void dsa_dense_indexer_lse(const Tensor& index_query, const Tensor& index_key, const Tensor& head_weights,
                           const Tensor& query_ends, const Tensor& key_ends, const Output& maximum,
                           const Output& exp_sum) {
  const Tokens queries{index_query}, keys{index_key};
  const Index depth = queries.heads() * queries.width();
  const Schedule schedule(index_query, index_key, query_ends, key_ends, depth, depth);
  summarise(schedule, 1, 1, maximum, exp_sum, [&] { return Indexer(queries, keys, head_weights, schedule, false); });
}
HMOPS_EXPORT(dsa_dense_indexer_lse);

void dsa_dense_attention_lse(const Tensor& query, const Tensor& key, const Tensor& query_rope, const Tensor& key_rope,
                             const Tensor& query_ends, const Tensor& key_ends, float scale, const Output& maximum,
                             const Output& exp_sum) {
  const Tokens queries{query, query_rope}, keys{key, key_rope};
  const Index depth = queries.heads() * queries.width();
  const Schedule schedule(query, key, query_ends, key_ends, depth, depth);
  summarise(schedule, queries.heads(), scale, maximum, exp_sum, [&] { return Attention(queries, keys, schedule); });
}
HMOPS_EXPORT(dsa_dense_attention_lse);

}  // namespace
}  // namespace hmops::dsa::dense
