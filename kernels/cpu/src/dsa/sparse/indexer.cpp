// Each query's best entries. A block of queries meets the entries a panel at a time, with the entries across the vector
// lanes, so that summing over heads needs no reduction. A lane outside the document is worked out, but never read.
#include "dsa/scratch.h"
#include "dsa/sparse/ranking.h"
#include "dsa/sparse/slots.h"
#include "dsa/sparse/sums.h"

namespace hmops::dsa::sparse {
namespace {

constexpr Index kEntries = kWide * kLanes, kQueries = 16;  // of a panel, and of a block

// The entries of each batch row, as panels of [depth, kEntries].
struct Panels {
  Panels(const Tensor& key, Packing packing)
      : each(ceil_div(key.size[1], kEntries)),
        depth(packing.words(key.size[3])),
        words(key.size[0] * each * depth * kEntries),
        exponents(key.size[0] * each) {
    parallel_for(key.size[0] * each, depth * kEntries, [&](Index begin, Index end) {
      for (Index panel = begin; panel < end; ++panel) {
        const Matrix all = matrix_of(key, 1, 3, key.offset(panel / each));
        const Matrix rows = all.block(panel % each * kEntries, 0, kEntries, all.columns);
        exponents[panel] = packing.pack_columns(rows, {(*this)[panel], kEntries}, kEntries);
      }
    });
  }
  float* operator[](Index panel) const { return words + panel * depth * kEntries; }

  Index each, depth;
  Buffer<float> words;
  Buffer<int> exponents;
};

// Adds Σ w·relu(q·k) of the first `real` of these heads.
template <int Height, class Terms>
__attribute__((noinline)) void add_heads(Rows<float> heads, const float* weights, Index real, const float* panel,
                                         Index depth, float* scores) {
  Sums<Height, kWide, Terms> dots;
  for (Index k = 0; k < depth; ++k) {
    dots.add([&](int i) HMOPS_INLINE_LAMBDA { return heads[i] + k; }, panel + k * kEntries);
  }
  unrolled<kWide>([&](int v) HMOPS_INLINE_LAMBDA {
    Vec sum = load(scores + v * kLanes);
    unrolled<Height>([&](int i) HMOPS_INLINE_LAMBDA {
      if (i < real) sum = fma(weights[i], max(Vec{}, dots.at[i][v]), sum);  // in this order max keeps a NaN
    });
    store(scores + v * kLanes, sum + 0.0f);  // which turns −0 into +0
  });
}

// Runs of queries of one batch row whose entries start alike, the longest first.
std::vector<Range> blocks_of(const Slots& slots) {
  std::vector<Range> blocks;
  for (Index end = slots.queries(), begin; end > 0; end = begin) {
    const Index earliest = std::max(end - kQueries, end - 1 - slots.token_of(end - 1));
    for (begin = end - 1; begin > earliest && slots[begin - 1].first_entry == slots[begin].first_entry;) --begin;
    blocks.push_back({begin, end});
  }
  return blocks;
}

void dsa_indexer(const Tensor& query, const Tensor& key, const Tensor& merge_weight, const Tensor& query_ends,
                 const Tensor& key_ends, Index ratio, const Output& indices) {
  const Index heads = query.size[2];
  const Slots slots(query, key, {}, {}, query_ends, key_ends, ratio, 0);
  const Packing packing{&query, &key};
  const Panels panels(key, packing);
  const std::vector<Range> blocks = blocks_of(slots);
  const Index step = packed_step(panels.depth), scores_step = packed_step(slots.most() + 2 * kEntries);
  TaskQueue queue(blocks.size());
  const int workers = workers_for(blocks.size(), slots.total() * (heads * panels.depth / kLanes + 16));
  const double floats_each = kQueries * (heads * step + scores_step) + Ranking::kFloatsOfScore * slots.most();
  parallel(workers_with_room(workers, floats_each, query.numel() + key.numel() + indices.numel()), [&](int) {
    const auto words = Buffer<float>::zeros((kQueries * heads + kSpareRows) * step);
    const Buffer<float> weights(kQueries * heads), scores(kQueries * scores_step);
    Ranking ranking(slots.most());
    for (Index task; queue.pop(task);) {
      const Index first = blocks[task].begin, count = blocks[task].end - first;
      const Index batch = slots.batch_of(first), token = slots.token_of(first);
      const Index first_panel = slots[first].first_entry / kEntries, skipped = slots[first].first_entry % kEntries;
      const auto reach = [&](Index i) { return slots[first + i].entries ? skipped + slots[first + i].entries : 0; };
      const auto packed = [&](Index i, Index head) { return Rows<float>{words + (i * heads + head) * step, step}; };
      int exponent = kNoExponent;
      Index furthest = 0;
      for (Index i = 0; i < count; ++i) {
        exponent = std::min(exponent, packing.pack_rows(heads_of(query, batch, token + i), packed(i, 0)));
        widen(merge_weight, merge_weight.offset(batch, token + i), merge_weight.stride[2], heads, weights + i * heads);
        std::fill_n(scores + i * scores_step, round_up(reach(i), kEntries), 0.0f);
        furthest = std::max(furthest, reach(i));
      }
      for (Index entry = 0, panel = batch * panels.each + first_panel; entry < furthest; entry += kEntries, ++panel) {
        packing.with_terms(exponent, panels.exponents[panel], [&](auto terms) {
          for (Index i = 0; i < count; ++i) {
            for_head_strips(entry < reach(i) ? heads : 0, [&](auto height, Index head) {
              add_heads<height, decltype(terms)>(packed(i, head), weights + i * heads + head, heads - head,
                                                 panels[panel], panels.depth, scores + i * scores_step + entry);
            });
          }
        });
      }
      for (Index i = 0; i < count; ++i) {
        ranking.rank(scores + i * scores_step + skipped, slots[first + i].entries, indices.size[3],
                     indices.at<int32_t>(batch, token + i));
      }
    }
  });
}
HMOPS_EXPORT(dsa_indexer);

}  // namespace
}  // namespace hmops::dsa::sparse
