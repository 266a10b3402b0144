// The documents that are packed into each batch row. Whatever the lengths hold, they stay within the tensors.
#pragma once

#include "groups.h"

namespace hmops::dsa {

// Its queries and its key tokens are counted within its batch row.
struct Document {
  Index batch;
  Range queries, keys;

  Index key_tokens() const { return keys.end - keys.begin; }
  // The key tokens before its first query. If that is negative, its first queries see nothing.
  Index query_offset() const { return key_tokens() - (queries.end - queries.begin); }
  Index first_seeing() const { return queries.begin + std::max<Index>(0, -query_offset()); }
  // How many key tokens a query sees, from `first_seeing` on.
  Index seen_by(Index query) const { return query_offset() + query - queries.begin + 1; }
};

// Running ends [batch, documents] within `rows`, or None for one document of all those rows.
struct Ends {
  const Tensor& ends;
  Index rows;

  Range after(Range previous, Index batch, Index document) const {
    return next_range(previous.end, ends ? ends.integer(batch, document) : rows, false, rows);
  }
};

// Calls body(document) on each of one batch row. Its padding comes last, as a document with no keys.
template <class Body>
void for_documents(Index batch, const Ends& queries, const Ends& keys, const Body& body) {
  Document document{batch, {0, 0}, {0, 0}};
  for (Index i = 0; i < (queries.ends ? queries.ends.size[1] : 1); ++i) {
    document = {batch, queries.after(document.queries, batch, i), keys.after(document.keys, batch, i)};
    body(document);
  }
  body(Document{batch, {document.queries.end, queries.rows}, {document.keys.end, document.keys.end}});
}

}  // namespace hmops::dsa
