// The attention's logits and the indexer's scores, a patch at a time. Each object is one thread's.
#pragma once

#include "dsa/dense/blocks.h"
#include "gemm/row_products.h"

namespace hmops::dsa::dense {

// [batch, tokens, heads, width], continued along the width by the rope if there is one.
struct Tokens {
  Tensor main, rope = {};

  Index heads() const { return main.size[2]; }
  Index width() const { return main.size[3] + (rope ? rope.size[3] : 0); }
  static Matrix rows(const Tensor& part, Index batch, Index first, Index count, Index head) {
    if (!part) return {};
    return matrix_of(part, 1, 3, part.offset(batch, 0, part.size[2] == 1 ? 0 : head)).row_range(first, first + count);
  }
};

// q·k for each head.
class Dots {
 public:
  Dots(const Tokens& query, const Tokens& key, const Schedule& schedule)
      : query_(query),
        key_(key),
        width_(query.width()),
        panels_(schedule.most_panels),
        panel_size_(std::max(width_ * kPanel, kFewQueries * packed_keys_step())),
        queries_(query.heads() * panels_ * panel_size_),
        keys_(schedule.most_keys * packed_keys_step()) {}

  Index heads() const { return query_.heads(); }
  Index width() const { return width_; }

  void take_queries(const Block& block) {
    for (Index panel = 0; panel < block.panels(); ++panel) {
      const Index first = block.first_query + panel * kPanel, count = block.queries_of(panel);
      for (Index head = 0; head < heads(); ++head) {
        const Matrix main = Tokens::rows(query_.main, block.batch, first, count, head);
        const Matrix rope = Tokens::rows(query_.rope, block.batch, first, count, head);
        if (count <= kFewQueries) {
          pack(main, few_queries(head, panel), 0);
          if (query_.rope) pack(rope, few_queries(head, panel).from(0, main.columns), 0);
        } else {
          pack(main.transposed(), packed_queries(head, panel), kPanel);
          if (query_.rope) pack(rope.transposed(), packed_queries(head, panel).from(main.columns, 0), kPanel);
        }
      }
    }
  }

  void take_keys(const Block& block, const KeyTile& tile, Index key_head) {
    const Index first = block.first_key + tile.first;
    pack(Tokens::rows(key_.main, block.batch, first, tile.count, key_head), packed_keys(), 0);
    if (!key_.rope) return;
    pack(Tokens::rows(key_.rope, block.batch, first, tile.count, key_head), packed_keys().from(0, key_.main.size[3]),
         0);
  }

  Rows<float> packed_keys() const { return {keys_, packed_keys_step()}; }  // [keys, width]

  // Meanwhile it prefetches the queries of `next_head` and `next_panel`, which wrap around.
  void compute(Index head, const Patch& patch, Rows<float> target, Index next_head, Index next_panel) const {
    if (patch.queries <= kFewQueries) return compute_few(few_queries(head, patch.panel), patch, target);
    const PackedProduct product{patch.keys, width_, kPanel, packed_keys(), packed_queries(head, patch.panel)};
    const Rows<float> next = packed_queries(next_head % heads(), next_panel % panels_);
    Prefetcher prefetcher;
    // A single strip has no time to hide the requests in.
    if (patch.keys > kTileRows) prefetcher = {matrix_of(next, width_, kPanel), {}, product.steps()};
    multiply(product, target, prefetcher);
  }

 private:
  // So few would leave most of a panel's lanes empty. They stay rows, like the keys.
  static constexpr Index kFewQueries = kPanel / 8;

  // A row has room for the rope's last vector, wherever that starts.
  Index packed_keys_step() const { return packed_step(width_ + kLanes); }
  Rows<float> packed_queries(Index head, Index panel) const {  // [width, kPanel]
    return {queries_ + (head * panels_ + panel) * panel_size_, kPanel};
  }
  Rows<float> few_queries(Index head, Index panel) const {
    return {packed_queries(head, panel).data, packed_keys_step()};
  }

  void compute_few(Rows<float> queries, const Patch& patch, Rows<float> target) const {
    void *query_rows[kFewQueries], *key_rows[kTileKeys];
    float dots[kFewQueries * kTileKeys];
    for (Index query = 0; query < patch.queries; ++query) query_rows[query] = queries[query];
    for (Index key = 0; key < patch.keys; ++key) key_rows[key] = packed_keys()[key];
    std::fill_n(dots, patch.queries * patch.keys, 0.0f);
    add_dots({DType::Float32, query_rows, patch.queries}, {DType::Float32, key_rows, patch.keys}, width_, dots);
    clear_columns(target, patch.keys, 0, kPanel);
    for (Index query = 0; query < patch.queries; ++query) {
      for (Index key = 0; key < patch.keys; ++key) target[key][query] = dots[query * patch.keys + key];
    }
  }

  const Tokens &query_, &key_;
  Index width_, panels_, panel_size_;
  Buffer<float> queries_, keys_;
};

class Attention {
 public:
  Attention(const Tokens& query, const Tokens& key, const Schedule& schedule)
      : dots_(query, key, schedule), group_(query.heads() / key.heads()) {}

  Index heads() const { return dots_.heads(); }
  // Where a head lies in a statistic [batch, key heads, queries, heads of each].
  Index offset_of(Index head, const Tensor& statistic) const {
    return statistic.offset(0, head / group_, 0, head % group_);
  }
  void take_queries(const Block& block) { dots_.take_queries(block); }

  // Calls body(head, patch, unscaled logits).
  template <class Body>
  void for_logits(const Block& block, const KeyTile& tile, const Body& body) {
    for (Index head = 0; head < heads(); ++head) {
      if (head % group_ == 0) dots_.take_keys(block, tile, head / group_);
      for_patches(block, tile, [&](const Patch& patch) {
        const bool is_last = patch.panel + 1 == block.panels();
        dots_.compute(head, patch, {logits_, kPanel}, head + is_last, is_last ? 0 : patch.panel + 1);
        body(head, patch, static_cast<const float*>(logits_));
      });
    }
  }

 private:
  Dots dots_;
  Index group_;
  alignas(64) float logits_[kTileKeys * kPanel];
};

HMOPS_INLINE Vec relu(Vec x) { return max(Vec{}, x); }  // in this order it keeps a NaN

class Indexer {
 public:
  // With `keeps_dots`, every head's dots of the latest patch stay, side by side.
  Indexer(const Tokens& query, const Tokens& key, const Tensor& head_weights, const Schedule& schedule, bool keeps_dots)
      : dots_(query, key, schedule),
        head_weights_(head_weights),
        weights_(schedule.most_panels * heads()),
        head_step_(keeps_dots ? kPanel : 0),
        key_step_(keeps_dots ? packed_step(heads() * kPanel) : kPanel),
        head_dots_(schedule.most_keys * key_step_) {}

  Index heads() const { return dots_.heads(); }
  Index offset_of(Index, const Tensor&) const { return 0; }
  const PerQuery& weights(Index head, Index panel) const { return weights_[panel * heads() + head]; }
  Rows<float> dots_of(Index head) const { return {head_dots_ + head * head_step_, key_step_}; }
  Rows<float> packed_keys() const { return dots_.packed_keys(); }

  void take_queries(const Block& block) {
    dots_.take_queries(block);
    for (Index panel = 0; panel < block.panels(); ++panel) {
      for (Index head = 0; head < heads(); ++head) {
        weights_[panel * heads() + head].read(head_weights_, 1, head_weights_.offset(0, 0, head), block, panel);
      }
    }
  }

  // Calls body(0, patch, scores), as an attention of one head would.
  template <class Body>
  void for_logits(const Block& block, const KeyTile& tile, const Body& body) {
    dots_.take_keys(block, tile, 0);
    for_patches(block, tile, [&](const Patch& patch) {
      std::fill_n(scores_, patch.keys * kPanel, 0.0f);
      for (Index head = 0; head < heads(); ++head) {
        dots_.compute(head, patch, dots_of(head), head + 1, patch.panel + (head + 1 == heads()));
        add_head(head, patch);
      }
      body(0, patch, static_cast<const float*>(scores_));
    });
  }

 private:
  void add_head(Index head, const Patch& patch) {
    const PerQuery weights = this->weights(head, patch.panel);
    const Rows<float> dots = dots_of(head);
    for (Index key = 0, keys = patch.keys; key < keys; ++key) {
      for_lanes([&](int lane) {
        float* score = scores_ + key * kPanel + lane;
        store(score, fma(weights(lane), relu(load(dots[key] + lane)), load(score)));
      });
    }
  }

  Dots dots_;
  const Tensor& head_weights_;
  Buffer<PerQuery> weights_;
  Index head_step_, key_step_;
  Buffer<float> head_dots_;
  alignas(64) float scores_[kTileKeys * kPanel];
};

}  // namespace hmops::dsa::dense
