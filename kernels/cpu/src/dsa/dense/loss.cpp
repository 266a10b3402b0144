// The KL divergence from the attention to the indexer and, in the same pass over the attention, its gradients.
#include "dsa/dense/gradients.h"

namespace hmops::dsa::dense {
namespace {

// p, the mean of the attention's heads, over a block and a tile.
class Teacher {
 public:
  Teacher(const Tokens& query, const Tokens& key, const Tensor& softmax_max, const Tensor& softmax_sum, float scale,
          const Schedule& schedule)
      : attention_(query, key, schedule),
        softmax_max_(softmax_max),
        softmax_sum_(softmax_sum),
        scale_(scale),
        patch_size_(schedule.most_keys * kPanel),
        heads_(schedule.most_panels * attention_.heads()),
        sums_(schedule.most_panels * patch_size_) {}

  void take_queries(const Block& block) {
    attention_.take_queries(block);
    for (Index panel = 0; panel < block.panels(); ++panel) {
      for (Index head = 0; head < attention_.heads(); ++head) {
        auto& [maximum, share] = heads_[panel * attention_.heads() + head];
        maximum.read(softmax_max_, 2, attention_.offset_of(head, softmax_max_), block, panel);
        share.read(softmax_sum_, 2, attention_.offset_of(head, softmax_sum_), block, panel);
        for (float& value : share.values) value = 1 / value / attention_.heads();
      }
    }
  }

  void compute(const Block& block, const KeyTile& tile) {
    std::fill_n(sums_.get(), block.panels() * patch_size_, 0.0f);
    attention_.for_logits(block, tile, [&](Index head, const Patch& patch, const float* logits) {
      const Head statistics = heads_[patch.panel * attention_.heads() + head];
      const float scale = scale_;
      float* sums = probabilities(patch);
      for (Index i = 0, end = patch.keys * kPanel; i < end; i += kPanel) {
        for_lanes([&](int lane) {
          const Vec weight = exp(scale * load(logits + i + lane) - statistics.maximum(lane));
          store(sums + i + lane, fma(weight, statistics.share(lane), load(sums + i + lane)));
        });
      }
    });
  }

  // Not masked: where a query does not see a key it holds anything.
  float* probabilities(const Patch& patch) const { return sums_ + patch.panel * patch_size_; }

 private:
  struct Head {
    PerQuery maximum, share;
  };

  Attention attention_;
  const Tensor &softmax_max_, &softmax_sum_;
  float scale_;
  Index patch_size_;
  Buffer<Head> heads_;
  Buffer<float> sums_;
};

// A patch's Σ p·(log p − log y). It replaces p by the scores' gradient y − p, which is zero where a key is not seen.
double divergence(const Patch& patch, const float* scores, const PerQuery& maximum, const PerQuery& exp_sum,
                  float* teacher) {
  double total = 0;
  for_lanes([&](int lane) {
    const Ints seen = patch.seen(lane);
    const Vec peak = maximum(lane), log_sum = log(exp_sum(lane)), share = 1 / exp_sum(lane);
    Vec sum = {};
    for (int key = 0; key < patch.keys; ++key) {
      const Index at = key * kPanel + lane;
      const Vec p = load(teacher + at), shifted = load(scores + at) - peak;
      const Vec log_p = p == 0 ? Vec{} : log(p);
      sum += key < seen ? p * (log_p - (shifted - log_sum)) : Vec{};
      store(teacher + at, key < seen ? exp(shifted) * share - p : Vec{});
    }
    total += sum_lanes(sum);
  });
  return total;
}

// Of a contiguous [batch, queries, ...].
void zero_blind_queries(const Schedule& schedule, const Output& gradient) {
  const Index row = gradient.size[2] * gradient.size[3];
  for (const auto [begin, end] : schedule.blind)
    std::fill_n(gradient.at<float>() + begin * row, (end - begin) * row, 0.0f);
}

void dsa_dense_indexer_kl_loss(const Tensor& index_query, const Tensor& index_key, const Tensor& head_weights,
                               const Tensor& query, const Tensor& key, const Tensor& query_rope, const Tensor& key_rope,
                               const Tensor& softmax_max, const Tensor& softmax_sum, const Tensor& indexer_max,
                               const Tensor& indexer_sum, const Tensor& query_ends, const Tensor& key_ends, float scale,
                               const Output& kl, const Output& d_query, const Output& d_key, const Output& d_weights) {
  const Tokens index_queries{index_query}, index_keys{index_key}, queries{query, query_rope}, keys{key, key_rope};
  const Index depth = queries.heads() * queries.width() + index_queries.heads() * index_queries.width();
  const Schedule schedule(query, key, query_ends, key_ends, depth,
                          depth + (d_query ? Gradients::floats_of_query(index_query) : 0));
  if (d_query) {
    zero_blind_queries(schedule, d_query);
    zero_blind_queries(schedule, d_weights);
    std::fill_n(d_key.at<float>(), d_key.numel(), 0.0f);
  }

  std::vector<double> block_sums(schedule.blocks.size());
  TaskQueue queue(schedule.blocks.size());
  Turns turns(schedule);
  parallel(schedule.workers, [&](int) {
    // All that can throw comes before the first task, which others may wait for.
    Teacher teacher(queries, keys, softmax_max, softmax_sum, scale, schedule);
    Indexer indexer(index_queries, index_keys, head_weights, schedule, bool(d_query));
    std::optional<Gradients> gradients;
    if (d_query) gradients.emplace(index_query, indexer, schedule);

    for (Index task; queue.pop(task);) {
      const Block& block = schedule.blocks[task];
      teacher.take_queries(block);
      indexer.take_queries(block);
      if (gradients) gradients->take_queries(block);
      for_key_tiles(block, [&](const KeyTile& tile) {
        teacher.compute(block, tile);
        indexer.for_logits(block, tile, [&](Index, const Patch& patch, const float* scores) {
          PerQuery maximum, exp_sum;
          maximum.read(indexer_max, 2, 0, block, patch.panel);
          exp_sum.read(indexer_sum, 2, 0, block, patch.panel);
          block_sums[task] += divergence(patch, scores, maximum, exp_sum, teacher.probabilities(patch));
          if (gradients) gradients->add(tile, patch, teacher.probabilities(patch));
        });
        if (gradients) turns.take(task, tile, [&] { gradients->finish_tile(block, tile, d_key); });
      });
      if (gradients) gradients->finish_block(block, d_query, d_weights);
    }
  });

  std::vector<double> row_sums(kl.size[0]);
  for (size_t task = 0; task < block_sums.size(); ++task) row_sums[schedule.blocks[task].batch] += block_sums[task];
  std::copy(row_sums.begin(), row_sums.end(), kl.at<float>());
}
HMOPS_EXPORT(dsa_dense_indexer_kl_loss);

}  // namespace
}  // namespace hmops::dsa::dense
