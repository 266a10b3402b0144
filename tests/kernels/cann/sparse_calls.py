"""Calls of the sparse stage's primitives at the vendor's widths. A long prefix of keys lets a few queries choose."""

from typing import NamedTuple

import torch

import hmops
from hmops import primitives
from hmops.testing._catalogue import Draw

QUERIES = 9


class Layer(NamedTuple):
    ratio: int | None
    count: int | None  # of slots
    prefix: int  # key tokens before the first query
    rope: bool = False
    window: int | None = None
    sinks: bool = False
    heads: int = 2


LAYERS = {
    "v3.2": Layer(1, 1024, 1020, rope=True),
    "v3.2 with sinks and no ropes": Layer(1, 1024, 1020, sinks=True),
    "v3.2 with more slots than keys": Layer(1, 1500, 20, rope=True),
    "v3.2 warming up": Layer(1, None, 20, rope=True),
    "v4 sliding": Layer(None, None, 130, window=128, sinks=True),
    "v4 compressed": Layer(4, 512, 2046, window=128, sinks=True),
    "v4 warming up, with no sinks": Layer(4, None, 130, window=128),
    "v4 heavily compressed": Layer(128, None, 252, window=128, sinks=True),
}


def lengths(kind, prefix):
    """Each batch row's query ends and key ends."""
    queries, keys = {
        "one row": ([[9]], [[prefix + 9]]),
        "empty documents and padding": ([[0, 5, 5, 8], [2, 2, 2, 2]], [[0, *[prefix + 5] * 2, prefix + 8], [2] * 4]),
        "more queries than keys": ([[4, 6, 9], [9, 9, 9]], [[2, 2, prefix + 7], [0, 0, 0]]),
        "keys with no query": ([[2, 2, 6], [0, 3, 9]], [[3, 6, prefix + 9], [5, 8, prefix + 9]]),
    }[kind]
    return torch.tensor(queries), torch.tensor(keys)


LENGTHS = "one row", "empty documents and padding", "more queries than keys", "keys with no query"


class Stage:
    """The three primitives' arguments for one layer, by name. The indices are the reference's."""

    def __init__(self, layer, ends, dtype=torch.bfloat16, queries=QUERIES, index_heads=64):
        draw, ratio = Draw(dtype, "cpu", 0), layer.ratio or 1
        rows, tokens = (2 if ends[0] is None else len(ends[0])), layer.prefix + queries + 3
        entries = tokens // ratio + 1
        documents = {"actual_seq_qlen": ends[0], "actual_seq_kvlen": ends[1], "compress_ratio": ratio}
        scored = {
            "index_query": draw(rows, queries, index_heads, 128, scale=0.05),
            "index_key": draw(rows, entries, 1, 128),
            "merge_weight": draw(rows, queries, index_heads, scale=0.2),
        }
        self.indexer = scored | documents | {"sparse_count": layer.count}
        with hmops.backend("reference"):
            indices = layer.count and primitives.dsa_indexer(**self.indexer)
        query, key = draw(rows, queries, layer.heads, 512, scale=0.05), draw(rows, entries, 1, 512)
        shared = documents | {
            "query_rope": draw(rows, queries, layer.heads, 64, scale=0.05) if layer.rope else None,
            "key_rope": draw(rows, entries, 1, 64) if layer.rope else None,
            "topk_indices": indices,
            "scale": 0.7,
            "from_indexer": True,
        }
        self.attention = shared | {
            "query_nope": query,
            "compressed_kv": layer.ratio and key,
            "window_kv": layer.window and draw(rows, tokens, 1, 512),
            "sinks": draw(rows, layer.heads, wide=True) + 4 if layer.sinks else None,
            "sliding_window": layer.window,
        }
        with hmops.backend("reference"):
            _, maximum, total = primitives.dsa_sparse_attention(**self.attention)
        self.loss = scored | shared | {"query": query, "key": key, "softmax_max": maximum, "softmax_sum": total}
