"""DeepSeek sparse attention (DSA) in plain torch.

Tensors are [batch, tokens, heads, width], and each batch row packs *documents*. The family shares these words:

    query       a token that attends
    key token   a token that can be attended to. A document may have more of them than queries.
    entry       a key that stands for `ratio` key tokens; at ratio 1 it is a token's own key
    window      a query's latest key tokens
    slot        a place in a query's list of keys, which may be empty
    bank        all keys of a call as the rows of one matrix
    chunk       consecutive queries that are worked on together, so that memory stays linear
    teacher     the attention's distribution over keys, p, from which the indexer learns
    student     the indexer's, y

`d_x` is the cotangent of x, except among a jvp rule's arguments, and `t_x` is its tangent.
"""
