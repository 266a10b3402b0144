"""Example calls of mHC, for `hmops check`, the compile checks and the shared suites."""

from functools import partial
from typing import Any

from torch import Tensor

import hmops
from hmops.testing._records import Draw, Record


def projection_operands(draw: Draw, tokens: int, n: int, width: int, branches: int = 3) -> tuple[Tensor, ...]:
    """x, phi, alpha, beta and gamma. The head has one branch."""
    rows, features = sum((n, n, n * n)[:branches]), n * width
    phi = draw(rows, features, scale=features**-0.5, wide=True)
    return draw(tokens, features), phi, draw(branches, wide=True), draw(rows, wide=True), draw(features, wide=True)


def post_operands(draw: Draw, tokens: int, n: int, width: int) -> tuple[Tensor, ...]:
    """h_res is far from symmetric: the vendor's manuals disagree on whether it acts transposed."""
    return draw(tokens, width), draw(tokens, n * width), draw(tokens, n, wide=True), draw(tokens, n, n, wide=True)


def pre(name: str, n: int, width: int, gamma: bool = True, **options: Any) -> Record:
    def call(x: Tensor, phi: Tensor, alpha: Tensor, beta: Tensor, gamma: Tensor | None = None) -> tuple[Tensor, ...]:
        return hmops.mhc_pre(x, phi, alpha, beta, n, gamma=gamma, **options)

    return Record(name, call, lambda draw, tokens: projection_operands(draw, tokens, n, width)[: 4 + gamma], 4 + gamma)


def head(name: str, n: int, width: int) -> Record:
    def call(x: Tensor, phi: Tensor, alpha: Tensor, beta: Tensor, gamma: Tensor) -> tuple[Tensor]:
        return (hmops.mhc_head(x, phi, alpha, beta, n, gamma=gamma),)

    return Record(name, call, partial(projection_operands, n=n, width=width, branches=1), 5)


def post(name: str, n: int, width: int) -> Record:
    def call(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor) -> tuple[Tensor]:
        return (hmops.mhc_post(x, residual, h_post, h_res, n),)

    return Record(name, call, partial(post_operands, n=n, width=width), 4)


def _vanishing_column(draw: Draw, tokens: int) -> tuple[Tensor]:
    """Its gradient is far off if the vendor saves the first softmax with eps added, as its manual says."""
    logits = draw(tokens, 4, 4)
    logits[..., 0] = -200
    return (logits,)


ODD = (
    pre("mhc_pre", 3, 5, sinkhorn_iters=2),
    Record("sinkhorn", lambda logits: (hmops.sinkhorn(logits, 3),), lambda draw, tokens: (draw(tokens, 4, 4),), 1),
    post("mhc_post", 3, 5),
    head("mhc_head", 3, 5),
)
VENDOR = (
    # The large hc_eps shows whether the vendor's backward takes it out of h_pre again.
    pre("mhc_pre-4x256", 4, 256, hc_eps=0.05),
    pre("mhc_pre-6x64-no-gamma", 6, 64, gamma=False, sinkhorn_iters=3, norm_eps=0.01, hc_eps=0.05),
    post("mhc_post-4x256", 4, 256),
    Record("sinkhorn-vanishing-column", lambda logits: (hmops.sinkhorn(logits),), _vanishing_column, 1),
)
MODEL = (
    *(
        build(f"mhc_{build.__name__}-{n}x{width}", n, width)
        for n, width in [(4, 4096), (4, 7168), (2, 4096), (6, 128), (16, 4096)]
        for build in (pre, post, head)
    ),
    pre("mhc_pre-1x4096", 1, 4096, sinkhorn_iters=1),  # Triton makes a constant of each 1
    Record("sinkhorn-4x4", lambda logits: (hmops.sinkhorn(logits),), lambda draw, tokens: (draw(tokens, 4, 4),), 1),
)
