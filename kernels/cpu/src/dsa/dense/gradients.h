// The indexer's three gradients, from the gradient of its scores, a patch at a time.
#pragma once

#include <thread>

#include "dsa/dense/scores.h"

namespace hmops::dsa::dense {

// Every block of a document adds into the same rows of the keys' gradient. They do so in the schedule's order, which
// gives the same bits on every run without a copy of the gradient for each thread. A block waits only for one that was
// handed out before it, and so is already running.
class Turns {
 public:
  explicit Turns(const Schedule& schedule) : schedule_(schedule), keys_done_(schedule.blocks.size()) {}

  template <class Body>
  void take(Index task, const KeyTile& tile, const Body& body) {
    if (schedule_.blocks[task].follows) {
      while (keys_done_[task - 1].load(std::memory_order_acquire) <= tile.first) std::this_thread::yield();
    }
    body();
    keys_done_[task].store(tile.first + tile.count, std::memory_order_release);
  }

 private:
  const Schedule& schedule_;
  std::vector<std::atomic<Index>> keys_done_;
};

// One thread's sums: over a block for the queries and weights, and over a tile for the keys.
class Gradients {
 public:
  Gradients(const Tensor& index_query, const Indexer& indexer, const Schedule& schedule)
      : index_query_(index_query),
        indexer_(indexer),
        heads_(index_query.size[2]),
        width_(index_query.size[3]),
        padded_width_(round_up(width_, kPanel)),
        key_step_(packed_step(schedule.most_keys)),
        queries_(schedule.most_panels * padded_width_ * heads_ * kPanel),
        keys_(width_ * key_step_),
        d_queries_(schedule.most_panels * heads_ * width_ * kPanel),
        d_keys_(schedule.most_keys * d_keys().step),
        spare_(kPanel * padded_width_),
        d_weights_(schedule.most_panels * heads_) {}

  // About as many as this and its Indexer's dots take, for each query of a block.
  static Index floats_of_query(const Tensor& index_query) {
    return index_query.size[2] * (2 * round_up(index_query.size[3], kPanel) + kTileKeys);
  }

  void take_queries(const Block& block) {
    for (Index panel = 0; panel < block.panels(); ++panel) {
      const Index first = block.first_query + panel * kPanel, count = block.queries_of(panel);
      for (Index head = 0; head < heads_; ++head) {
        const Matrix rows = Tokens::rows(index_query_, block.batch, first, count, head);
        for (Index column = 0; column < width_; column += kPanel) {
          const Rows<float> target = queries(panel, column).from(head * kPanel, 0);
          pack(rows.block(0, column, count, kPanel), target, kPanel);
          std::fill(target[count], target[kPanel], 0.0f);
        }
      }
    }
    std::fill_n(d_weights_.get(), block.panels() * heads_, PerQuery{});
  }

  // The patch must be the indexer's latest, whose dots are overwritten by their gradient.
  void add(const KeyTile& tile, const Patch& patch, const float* d_scores) {
    if (!std::exchange(tile_is_open_, true)) {
      pack(matrix_of(indexer_.packed_keys(), tile.count, width_).transposed(), {keys_, key_step_}, 0);
      std::fill_n(d_keys_.get(), tile.count * d_keys().step, 0.0f);
    }
    for (Index head = 0; head < heads_; ++head) {
      through_relu(head, patch, d_scores);
      const Rows<float> sums = d_queries(head, patch.panel);
      Prefetcher nothing;
      multiply({width_,
                patch.keys,
                kPanel,
                {keys_, key_step_},
                indexer_.dots_of(head),
                tile.first > 0 ? sums : Rows<float>{}},
               sums, nothing);
    }
    // A key's gradient sums over the heads and queries together.
    const Index depth = heads_ * kPanel, slice = kResident / kPanel;
    for (Index k = 0; k < depth; k += slice) {
      for (Index column = 0; column < width_; column += kPanel) {
        const Rows<float> sums = d_keys().from(0, column);
        const PackedProduct product{patch.keys,
                                    std::min(slice, depth - k),
                                    kPanel,
                                    indexer_.dots_of(0).from(0, k),
                                    queries(patch.panel, column).from(k, 0),
                                    sums};
        const Rows<float> next = queries(patch.panel, (column + kPanel) % padded_width_).from(k, 0);
        Prefetcher prefetcher(matrix_of(next, product.depth, kPanel), {}, product.steps());
        multiply(product, sums, prefetcher);
      }
    }
  }

  void finish_tile(const Block& block, const KeyTile& tile, const Output& d_key) {
    for (Index key = 0; key < tile.count; ++key) {
      const float* from = d_keys()[key];
      float* to = d_key.at<float>(block.batch, block.first_key + tile.first + key);
      for_vectors(width_, [=](Index i, auto lanes) { store(to + i, load(to + i, lanes) + load(from + i), lanes); });
    }
    tile_is_open_ = false;
  }

  void finish_block(const Block& block, const Output& d_query, const Output& d_weights) {
    const Rows<float> rows{spare_, padded_width_};
    for (Index panel = 0; panel < block.panels(); ++panel) {
      const Index first = block.first_query + panel * kPanel, count = block.queries_of(panel);
      for (Index head = 0; head < heads_; ++head) {
        pack(matrix_of(d_queries(head, panel), width_, kPanel).transposed(), rows, 0);
        for (Index query = 0; query < count; ++query) {
          std::copy_n(rows[query], width_, d_query.at<float>(block.batch, first + query, head));
          *d_weights.at<float>(block.batch, first + query, head) = d_weights_[panel * heads_ + head].values[query];
        }
      }
    }
  }

 private:
  // [heads · kPanel, kPanel]: a panel's queries, head by head, from `column` of their width on.
  Rows<float> queries(Index panel, Index column) const {
    return {queries_ + (panel * padded_width_ + column) * heads_ * kPanel, kPanel};
  }
  // [width, kPanel] and [keys, width].
  Rows<float> d_queries(Index head, Index panel) const {
    return {d_queries_ + (panel * heads_ + head) * width_ * kPanel, kPanel};
  }
  Rows<float> d_keys() const { return {d_keys_, packed_step(padded_width_)}; }

  void through_relu(Index head, const Patch& patch, const float* d_scores) {
    const Rows<float> dots = indexer_.dots_of(head);
    const PerQuery weights = indexer_.weights(head, patch.panel);
    Vec sums[kTileVectors] = {};
    for (Index key = 0, keys = patch.keys; key < keys; ++key) {
      for_lanes([&](int lane) {
        const Vec dot = load(dots[key] + lane), d_score = load(d_scores + key * kPanel + lane);
        sums[lane / kLanes] = fma(relu(dot), d_score, sums[lane / kLanes]);
        store(dots[key] + lane, dot <= 0 ? Vec{} : weights(lane) * d_score);
      });
    }
    PerQuery& d_weights = d_weights_[patch.panel * heads_ + head];
    for_lanes([&](int lane) { d_weights.set(lane, d_weights(lane) + sums[lane / kLanes]); });
  }

  const Tensor& index_query_;
  const Indexer& indexer_;
  Index heads_, width_, padded_width_, key_step_;
  Buffer<float> queries_, keys_, d_queries_, d_keys_, spare_;  // keys_ is [width, keys]
  Buffer<PerQuery> d_weights_;
  bool tile_is_open_ = false;
};

}  // namespace hmops::dsa::dense
