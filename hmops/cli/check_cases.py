"""What `hmops check` runs besides the catalogue, most of whose sizes the vendor's kernels decline.

These calls are within the vendor's limits, and probe the places where its manuals are silent or disagree.
"""

from functools import partial

import torch
from torch import Tensor

import hmops
from hmops.core import backends
from hmops.testing._catalogue import Draw, Record

TOKENS = 19

_SCALE = 192**-0.5


def _expert_operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
    """The weight is stored transposed, as models keep it. One group is empty, and the last row in none."""
    return draw(tokens, 256), draw(4, 128, 256, scale=0.1).mT, draw.ends(4, tokens)


def _accumulate(main_grad: Tensor, x: Tensor, d_y: Tensor, sizes: Tensor) -> tuple[Tensor]:
    total = main_grad.detach().clone()
    torch.ops.hmops.grouped_matmul_accumulate_(
        total, x.detach().mT, d_y.detach(), sizes, 1, backend=backends.forced.name
    )
    return (total,)


def _accumulate_operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
    ends = draw.ends(4, tokens)
    return draw(4, 64, 32, wide=True), draw(tokens, 64), draw(tokens, 32), ends.diff(prepend=ends.new_zeros(1))


def _pre(x: Tensor, phi: Tensor, alpha: Tensor, beta: Tensor, gamma: Tensor | None = None) -> tuple[Tensor, ...]:
    """The large hc_eps shows whether the vendor's backward takes it out of h_pre again."""
    return hmops.mhc_pre(x, phi, alpha, beta, 4, hc_eps=0.05, gamma=gamma)


def _pre_operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
    parameters = draw(24, 1024, scale=0.03, wide=True), draw(3, wide=True), draw(24, wide=True), draw(1024, wide=True)
    return draw(tokens, 1024), *parameters


def _post_operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
    """h_res is far from symmetric: the manuals disagree on whether it acts transposed."""
    return draw(tokens, 256), draw(tokens, 1024), draw(tokens, 4, wide=True), draw(tokens, 4, 4, wide=True)


def _vanishing_column(draw: Draw, tokens: int) -> tuple[Tensor]:
    """Its gradient is far off if the vendor saves the first softmax with eps added, as its manual says."""
    logits = draw(tokens, 4, 4)
    logits[..., 0] = -200
    return (logits,)


def _indexer_operands(draw: Draw, *tokens: int) -> tuple[Tensor, ...]:
    """Mild scores, since the vendor's loss is lower once a probability falls below 1e-8."""
    return draw(*tokens, 8, 128), draw(*tokens, 1, 128), draw(*tokens, 8, scale=0.03, wide=True)


def _loss_operands(draw: Draw, *tokens: int) -> tuple[Tensor, ...]:
    teacher = draw(*tokens, 32, 128), draw(*tokens, 32, 128), draw(*tokens, 32, 64), draw(*tokens, 1, 64)
    return *_indexer_operands(draw, *tokens), *teacher


def _documents(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
    """More keys than queries, an empty document, more queries than keys, and padding."""
    return tuple(torch.tensor([first, first, tokens - 1], device=draw.device) for first in (2, 4))


def _loss(layout: str, q: Tensor, k: Tensor, w: Tensor, *others: Tensor) -> tuple[Tensor]:
    """The vendor has no kernel for the teacher's statistics: attention's own forward returns them."""
    query, key, query_rope, key_rope, query_lengths, key_lengths = others
    ends = [lengths if layout == "TND" else lengths[:, None] for lengths in (query_lengths, key_lengths)]
    statistics = torch.ops.hmops.dsa_dense_attention_lse(*others[:4], *ends, _SCALE, backend=backends.REFERENCE)
    inputs = q, k, w, query, key, statistics[0], statistics[1], None
    loss = partial(hmops.dsa_dense_indexer_kl_loss, *inputs, scale=_SCALE, query_rope=query_rope, key_rope=key_rope)
    return (loss(query_lengths=query_lengths, key_lengths=key_lengths, layout=layout),)


def _padded_operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
    lengths = torch.tensor([tokens // 2, 3], device=draw.device)
    return *_loss_operands(draw, 2, tokens // 2), lengths, lengths


CASES = (
    Record(
        "mega_gate_route-256-experts",
        partial(hmops.mega_gate_route, top_k=6, routed_scaling_factor=1.5),
        lambda draw, tokens: (draw(tokens, 256), draw(256, scale=0.1, wide=True)),
        1,
    ),
    Record(
        "grouped_matmul-transposed",
        lambda x, weight, ends: (hmops.grouped_matmul(x, weight, None, ends),),
        _expert_operands,
        2,
    ),
    Record("grouped_matmul-main_grad", _accumulate, _accumulate_operands, 0),
    Record("mhc_pre-4x256", _pre, _pre_operands, 5),
    Record("mhc_pre-4x256-no-gamma", _pre, lambda draw, tokens: _pre_operands(draw, tokens)[:4], 4),
    Record(
        "mhc_post-4x256", lambda x, streams, post, res: (hmops.mhc_post(x, streams, post, res, 4),), _post_operands, 4
    ),
    Record("sinkhorn-vanishing-column", lambda logits: (hmops.sinkhorn(logits),), _vanishing_column, 1),
    Record(
        "dsa_dense_indexer_lse-8x128",
        lambda q, k, w, *ends: hmops.dsa_dense_indexer_lse(q, k, w, query_lengths=ends[0], key_lengths=ends[1]),
        lambda draw, tokens: (*_indexer_operands(draw, tokens), *_documents(draw, tokens)),
        0,
    ),
    Record(
        "dsa_dense_indexer_kl_loss-32x128",
        partial(_loss, "TND"),
        lambda draw, tokens: (*_loss_operands(draw, tokens), *_documents(draw, tokens)),
        3,
    ),
    Record("dsa_dense_indexer_kl_loss-32x128-bsnd", partial(_loss, "BSND"), _padded_operands, 3),
    Record("swiglu-no-limit", lambda x: (hmops.swiglu(x),), lambda draw, tokens: (draw(tokens, 256),), 1),
    Record("swiglu-limit-10", lambda x: (hmops.swiglu(x, limit=10.0),), lambda draw, t: (draw(t, 256, scale=8),), 1),
)
