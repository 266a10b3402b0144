"""Calls of the indexer loss."""

from typing import Any

import torch
from torch import Tensor

import hmops
from hmops.ops.dsa.primitives import attention_lse_op
from hmops.reference.precision import wide_dtype
from hmops.testing._blocks import arranged, document_lengths, sizes
from hmops.testing._call import Call
from hmops.testing._operands import Operands, call_strategy, inverse_root


class _Tokens:
    """The layout and the documents. `queries` and `keys` are the token axes."""

    def __init__(self, operands: Operands, queries: int, keys: int) -> None:
        self.operands, layout = operands, operands.choice("TND", "BSND")
        keys = keys if operands.flag() else queries
        batch = () if layout == "TND" else (operands.choice(1, 2, 3),)
        self.queries, self.keys = (*batch, queries), (*batch, keys)
        self.options: dict[str, Any] = {"layout": layout}
        self.ends: list[Tensor | None] = [None, None]
        if layout == "TND" or operands.flag():
            lengths = operands.draw(document_lengths(queries, keys, layout, *batch))
            self.options["query_lengths"], self.options["key_lengths"] = map(operands.index_list, lengths)
            self.ends = [torch.tensor(values).view(*batch, -1) for values in lengths]

    def padded(self, tensor: Tensor, side: int) -> Tensor:
        """`side` is 0 for queries and 1 for keys."""
        ends, tokens = self.ends[side], (self.queries, self.keys)[side][-1]
        return tensor if ends is None else self.operands.with_nan(tensor, torch.arange(tokens) >= ends[..., -1:])


def indexer_vectors(
    operands: Operands, queries: tuple[int, ...], keys: tuple[int, ...], exact: bool = False
) -> tuple[Tensor, Tensor]:
    """q·k is an odd multiple of a unit, and so never at relu's kink: of its products only the first is odd.

    If `exact`, all share one unit, so that no sum of them is rounded.
    """
    generator = operands.generator()

    def lattice(shape: tuple[int, ...], spacing: int, unit: float) -> Tensor:
        points = spacing * torch.randint(-3, 4, shape, generator=generator).double()
        points[..., :1] = 2 * torch.randint(-3, 3, points[..., :1].shape, generator=generator) + 1
        if operands.dtype.itemsize > 2 and not exact and operands.flag():  # a factor on a whole vector changes no sign
            points *= 0.5 + torch.rand((*shape[:-1], 1), generator=generator)
        scaled = (points * unit * operands.magnitude(torch.float16, at_most=8)).to(operands.dtype)
        return arranged(operands.draw, scaled, len(shape) - 1).detach().requires_grad_()

    return lattice(queries, 1, inverse_root(queries[-1]) / 2), lattice(keys, 2, 1 / 4)


def _indexer(operands: Operands) -> tuple[_Tokens, tuple[Tensor, Tensor, Tensor]]:
    queries, keys, heads, width = operands.axes(4, volume=8)
    heads = min(heads, max(1, 2**17 // max(1, queries**2)))  # the keys may become as many as the queries
    tokens = _Tokens(operands, queries, keys)
    q, k = indexer_vectors(operands, (*tokens.queries, heads, width), (*tokens.keys, 1, width))
    w = operands.parameter(*tokens.queries, heads, scale=inverse_root(heads), at_most=8)
    return tokens, (tokens.padded(q, 0), tokens.padded(k, 1), tokens.padded(w, 0))


@call_strategy
def dsa_dense_indexer_lse(operands: Operands) -> Call:
    """Calls of `hmops.dsa_dense_indexer_lse`, which has no gradient, in both layouts."""
    tokens, indexer = _indexer(operands)
    return Call(hmops.dsa_dense_indexer_lse, *(tensor.detach() for tensor in indexer), **tokens.options)


@call_strategy
def dsa_dense_indexer_kl_loss(operands: Operands) -> Call:
    """Calls of `hmops.dsa_dense_indexer_kl_loss`: both layouts, grouped heads, ropes, statistics given or not."""
    tokens, indexer = _indexer(operands)
    key_heads = operands.choice(1, 2, 3)
    heads = key_heads * operands.choice(1, 2)
    width = operands.draw(sizes(1, min(operands.max_size, 70)))

    def pair(query_heads: int, key_heads: int, width: int) -> tuple[Tensor, Tensor]:
        query = operands.tensor(*tokens.queries, query_heads, width, at_most=8, grad=False)
        key = operands.tensor(*tokens.keys, key_heads, width, at_most=8, grad=False)
        return tokens.padded(query, 0), tokens.padded(key, 1)

    teacher, scale = pair(heads, key_heads, width), inverse_root(width) * operands.choice(1.0, 0.3, -1.0)
    options = {"scale": scale, "loss_coefficient": operands.choice(1.0, 0.3), **tokens.options}
    if operands.flag():
        rope_width = min(width, operands.choice(1, 2, 9))
        ropes = pair(operands.choice(heads, 1), operands.choice(key_heads, 1), rope_width)
        options["query_rope"], options["key_rope"] = ropes
    statistics: Any = None, None
    lse = None
    with torch.no_grad(), hmops.backend("reference"):
        # Rounded to float32, statistics leave a teacher that does not quite sum to 1, which differences would notice.
        if (operands.extreme or wide_dtype(operands.dtype) == torch.float64) and operands.flag():
            rope_args = options.get("query_rope"), options.get("key_rope")
            statistics = attention_lse_op(*teacher, *rope_args, *tokens.ends, scale)
        if operands.flag():
            lse = hmops.dsa_dense_indexer_lse(*indexer, **tokens.options)
    return Call(hmops.dsa_dense_indexer_kl_loss, *indexer, *teacher, *statistics, lse, **options)
