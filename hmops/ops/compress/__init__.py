"""DeepSeek-V4's compressor, which pools groups of tokens into the entries of sparse attention."""

import torch
from torch import Tensor

from hmops.ops.compress.primitives import compress_op
from hmops.ops.index_lists import IndexList
from hmops.ops.token_rows import TokenRows


def dsa_compress(
    kv: Tensor, gate: Tensor, position_bias: Tensor, actual_seq_len: IndexList | None, *, overlap: bool = False
) -> tuple[Tensor, Tensor]:
    """Pools each whole group of r tokens by a softmax, for each channel, of `gate` plus `position_bias`.

    `kv` and `gate` are [B, S, c·D] and `position_bias` is [r, c·D]. With `overlap` c is 2: a group gives its second
    halves to its own entry, and its first halves to the next. `actual_seq_len` holds the documents' running ends over
    the flattened [B, S], or is None for one document in each batch row. Returns the entries [B, S // r, D], back to
    back and then zeros, and [B, S // r] int64: where in its document each one's group starts.
    """
    rows = TokenRows("dsa_compress", "kv", kv, ("c·D",), {"actual_seq_len": actual_seq_len})
    gates = rows.queries("gate", gate, kv.shape[2])
    bias = rows.parameter("position_bias", position_bias, "r", kv.shape[2])
    batch_size = torch.sym_max(kv.shape[0], 1) if rows.merges else 1
    pooled, positions = compress_op(rows.first, gates, bias, *rows.ends, overlap, batch_size)
    length = kv.shape[1] // position_bias.shape[0]
    return rows.batched(pooled, length), rows.batched(positions, length)
