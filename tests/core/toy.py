"""An op of a user's own, which hmops has never heard of: each query's best key, head by head.

It has two kinds of token, padding among the keys, and an index output. Only public names are used.
"""

import torch
from torch import Tensor

import hmops
from hmops.diagnostics import stage


def is_padding(keys: Tensor, key_count: Tensor) -> Tensor:
    return torch.arange(len(keys), device=keys.device) >= key_count.to(keys.device)


def scores(queries: Tensor, keys: Tensor, key_count: Tensor) -> Tensor:
    padding = is_padding(keys, key_count)
    dots = torch.einsum("qhd,khd->qhk", wide(queries), wide(keys).masked_fill(padding[:, None, None], 0))
    return stage("Scores", dots.masked_fill(padding, -torch.inf))


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def forward(queries: Tensor, keys: Tensor, key_count: Tensor, *, index: Tensor | None = None) -> tuple[Tensor, Tensor]:
    all_scores = scores(queries, keys, key_count)
    index = all_scores.argmax(-1, keepdim=True) if index is None else index
    return stage("Pick", all_scores.gather(-1, index).squeeze(-1)), index


def vjp(d_score: Tensor, index: Tensor, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    d_score, chosen = wide(d_score).unsqueeze(-1), index.expand_as(queries)
    d_keys = torch.zeros_like(wide(keys)).scatter_add(0, chosen, d_score * queries)
    return d_score * keys.gather(0, chosen), d_keys


def shapes(queries: hmops.Spec) -> tuple[hmops.Spec, hmops.Spec]:
    return hmops.Spec(queries.shape[:2], queries.dtype), hmops.Spec((*queries.shape[:2], 1), torch.int64)


def example(draw, tokens):
    return draw(tokens, 2, 4), draw(tokens + 3, 2, 4), draw.integers(2, 1) + tokens


best_key = hmops.define_op(
    "toy::best_key",
    forward,
    vjp,
    shapes,
    outputs=["score", "index"],
    differentiable=["queries", "keys"],
    host_inputs=["key_count"],
    axes={"queries": "q h d", "keys": "k h d", "score": "q h", "index": "q h _", "scores": "q h k"},
    tokens="q k",
    independent="q h",
    padding=lambda keys, key_count: {"k": is_padding(keys, key_count)},
    masks=["scores"],
    selects={"index": scores},
    flops=lambda queries, keys: 2 * queries.shape[0] * keys.shape[0] * keys.shape[1] * keys.shape[2],
    vjp_flops=lambda queries: 4 * queries.shape[0] * queries.shape[1] * queries.shape[2],
    stages="""
        Scores  queries keys* key_count* -> scores
        Pick    scores -> score
    """,
    example=example,
)


@best_key.register_kernel("last_wins")
def kernel(queries, keys, key_count):
    """It breaks ties the other way."""
    score, index = scores(queries, keys, key_count).flip(-1).max(-1, keepdim=True)
    return score.squeeze(-1), len(keys) - 1 - index


best_key.register_vjp_kernel("last_wins")(vjp)
