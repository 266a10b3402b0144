// How the indexer loss walks its [queries, keys] arrays without holding them.
//
// A task is a block of one document's queries. It meets the keys that they see a tile at a time, and a panel of queries
// at a time lies across the vector lanes, so that a query's maximum or sum needs no reduction over lanes. Nothing
// outside the document is read, which keeps a NaN in padding or in another document out.
#pragma once

#include "dsa/documents.h"
#include "dsa/scratch.h"
#include "gemm/gemm.h"

namespace hmops::dsa::dense {

constexpr Index kBlockQueries = 128;  // enough to pay for packing each tile of keys
constexpr Index kTileKeys = 192;      // a panel's scores stay in the first cache, and the keys in the second

struct Block {
  Index batch, first_query, queries, first_key;
  Index seen;    // by the first query, and at least 1. Each later query sees one more.
  bool follows;  // the block before this one is of the same document

  Index keys() const { return seen + queries - 1; }
  Index panels() const { return ceil_div(queries, kPanel); }
  Index queries_of(Index panel) const { return std::min(kPanel, queries - panel * kPanel); }
};

// Keys from `first` on, counted within the document.
struct KeyTile {
  Index first, count;
};

template <class Body>
void for_key_tiles(const Block& block, const Body& body) {
  for (Index first = 0; first < block.keys(); first += kTileKeys) {
    body(KeyTile{first, std::min(kTileKeys, block.keys() - first)});
  }
}

// Where a panel of queries meets a tile of keys. Arrays over it are [keys, kPanel].
struct Patch {
  Index panel, queries;
  Index keys;  // that its last query sees; none if it lies above the diagonal

  Patch(const Block& block, const KeyTile& tile, Index panel)
      : panel(panel),
        queries(block.queries_of(panel)),
        seen_(std::min(block.seen + panel * kPanel - tile.first, kTileKeys)) {
    keys = std::clamp<Index>(seen_ + queries - 1, 0, tile.count);
  }

  // How many of the keys each query sees, for the vector that starts at `lane`.
  Ints seen(int lane) const {
    const Ints query = lane_numbers() + lane;
    return (query + int32_t(seen_)) & (query < int32_t(queries));
  }

 private:
  Index seen_;
};

template <class Body>
void for_patches(const Block& block, const KeyTile& tile, const Body& body) {
  for (Index panel = 0; panel < block.panels(); ++panel) {
    if (const Patch patch(block, tile, panel); patch.keys > 0) body(patch);
  }
}

// Every query that sees a key, in blocks. A document's blocks come longest first, so that the threads end together.
struct Schedule {
  std::vector<Block> blocks;
  std::vector<Range> blind;              // the other queries, counted through the whole batch
  Index most_panels = 0, most_keys = 0;  // of a block, and of a tile
  int workers;

  // `query` and `key` are [batch, tokens, ...]. A query and a key take about `depth` multiplications, and a
  // thread keeps `query_floats` for each query of its block.
  Schedule(const Tensor& query, const Tensor& key, const Tensor& query_ends, const Tensor& key_ends, Index depth,
           Index query_floats) {
    const std::vector<Block> documents = documents_of(query, key, query_ends, key_ends);
    double work = 0;
    Index panels = 0;
    for (const Block& document : documents) {
      work += double(document.panels()) * kTileVectors * (document.keys() + kPanel) * depth;
      panels += document.panels();
    }
    workers = workers_for(panels, work);
    const Index size =
        workers == 1 ? kBlockQueries : std::clamp(panels / (4 * workers) * kPanel, kPanel, kBlockQueries);
    for (const Block& document : documents) {
      for (Index skip = (document.queries - 1) / size * size; skip >= 0; skip -= size) {
        blocks.push_back({document.batch, document.first_query + skip, std::min(size, document.queries - skip),
                          document.first_key, document.seen + skip, skip + size < document.queries});
        most_panels = std::max(most_panels, blocks.back().panels());
      }
      most_keys = std::max(most_keys, std::min(kTileKeys, document.keys()));
    }
    const double query_numbers = double(query.size[0]) * query.size[1] * depth;
    workers = workers_with_room(workers, double(most_panels) * kPanel * query_floats, query_numbers);
  }

 private:
  std::vector<Block> documents_of(const Tensor& query, const Tensor& key, const Tensor& query_ends,
                                  const Tensor& key_ends) {
    const Index tokens = query.size[1];
    std::vector<Block> documents;
    for (Index batch = 0; batch < query.size[0]; ++batch) {
      for_documents(batch, {query_ends, tokens}, {key_ends, key.size[1]}, [&](const Document& document) {
        const Index first = document.first_seeing(), seeing = document.queries.end - first;
        if (seeing > 0)
          documents.push_back({batch, first, seeing, document.keys.begin, document.seen_by(first), false});
        blind.push_back({batch * tokens + document.queries.begin, batch * tokens + first});
      });
    }
    return documents;
  }
};

// Calls body(lane) for each vector of a panel.
template <class Body>
HMOPS_INLINE void for_lanes(const Body& body) {
  for (int lane = 0; lane < kPanel; lane += kLanes) body(lane);
}

// One number for each query of a panel.
struct alignas(64) PerQuery {
  float values[kPanel];

  Vec operator()(int lane) const { return load(values + lane); }
  void set(int lane, Vec x) { store(values + lane, x); }
  // From a tensor whose axis `axis` holds the queries. `offset` places the other axes, but for the batch.
  void read(const Tensor& tensor, int axis, Index offset, const Block& block, Index panel) {
    const Index step = tensor.stride[axis], count = block.queries_of(panel);
    widen(tensor, tensor.offset(block.batch) + offset + (block.first_query + panel * kPanel) * step, step, count,
          values);
    std::fill(values + count, values + kPanel, 0.0f);
  }
};

}  // namespace hmops::dsa::dense
