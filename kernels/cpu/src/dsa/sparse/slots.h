// Which keys each query reads. Queries are counted through the whole batch, and so are the keys: each batch row has its
// entries and then its window's tokens.
#pragma once

#include "dsa/documents.h"

namespace hmops::dsa::sparse {

// The entries and the window's tokens that a query sees, within its batch row.
struct Span {
  Index first_entry = 0, entries = 0, first_token = 0, tokens = 0;
};

class Slots {
 public:
  // `query`, `entries`, `window` and `indices` are [batch, rows, ...]. All but the first may be None.
  Slots(const Tensor& query, const Tensor& entries, const Tensor& window, const Tensor& indices,
        const Tensor& query_ends, const Tensor& key_ends, Index ratio, Index window_size)
      : indices_(indices),
        length_(query.size[1]),
        entries_(entries ? entries.size[1] : 0),
        tokens_(window ? window.size[1] : 0),
        spans_(query.size[0] * length_) {
    const Index key_tokens = !key_ends ? length_ : window ? tokens_ : kMostKeyTokens;
    for (Index batch = 0; batch < query.size[0]; ++batch) {
      Range owned{0, 0};
      for_documents(batch, {query_ends, length_}, {key_ends, key_tokens}, [&](const Document& document) {
        owned = next_range(owned.end, document.key_tokens() / ratio, true, entries_);
        for (Index i = document.first_seeing(); i < document.queries.end; ++i) {
          const Index seen = document.seen_by(i);
          const Index visible = std::min(seen / ratio, owned.end - owned.begin), recent = std::min(seen, window_size);
          spans_[batch * length_ + i] = {owned.begin, visible, document.keys.begin + seen - recent, recent};
          const Index count = (indices && visible ? indices.size[3] : visible) + recent;
          most_ = std::max(most_, count);
          total_ += count;
        }
      });
    }
  }

  Index queries() const { return spans_.size(); }
  Index batch_of(Index query) const { return query / length_; }
  Index token_of(Index query) const { return query % length_; }
  const Span& operator[](Index query) const { return spans_[query]; }
  // Bounds on the slots of one query, and of all.
  Index most() const { return most_; }
  double total() const { return total_; }

  // Lists the keys of a query's valid slots, and gives their number.
  Index list(Index query, Index* keys) const {
    const Span& span = spans_[query];
    const Index batch = batch_of(query), token = token_of(query), origin = batch * (entries_ + tokens_);
    Index count = 0;
    for (Index slot = 0, slots = indices_ && span.entries ? indices_.size[3] : span.entries; slot < slots; ++slot) {
      const Index entry = !indices_                        ? slot
                          : indices_.dtype == DType::Int32 ? *indices_.at<int32_t>(batch, token, 0, slot)
                                                           : *indices_.at<int64_t>(batch, token, 0, slot);
      if (0 <= entry && entry < span.entries) keys[count++] = origin + span.first_entry + entry;
    }
    for (Index i = 0; i < span.tokens; ++i) keys[count++] = origin + entries_ + span.first_token + i;
    return count;
  }

 private:
  static constexpr Index kMostKeyTokens = Index{1} << 40;

  Tensor indices_;
  Index length_, entries_, tokens_, most_ = 0;
  double total_ = 0;
  std::vector<Span> spans_;
};

}  // namespace hmops::dsa::sparse
