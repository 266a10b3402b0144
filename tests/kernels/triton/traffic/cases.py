"""The calls that are counted: DeepSeek-V3.2's and V4's layers. A call's tensors are the op's inputs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import hmops

Call = partial[Any]


def new(*shape: int, dtype: torch.dtype = torch.bfloat16, grad: bool = True) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad and dtype.is_floating_point)


wide, fixed, ints = partial(new, dtype=torch.float32), partial(new, grad=False), partial(new, dtype=torch.int32)


def attention(t: int, heads: int, ratio: int | None, top_k: int | None) -> Call:
    ropes = (new(1, t, heads, 64), new(1, t, 1, 64)) if ratio == 1 else (None, None)
    window = {} if ratio == 1 else {"window_kv": new(1, t, 1, 512), "sliding_window": 128, "sinks": wide(heads)}
    operands = new(1, t, heads, 512), ratio and new(1, t // ratio, 1, 512), *ropes, top_k and ints(t, 1, top_k)
    return partial(hmops.dsa_sparse_attention, *operands, 0.04, None, None, compress_ratio=ratio or 1, **window)


def indexer(t: int, ratio: int, grad: bool = True) -> tuple[Tensor, ...]:
    return new(1, t, 64, 128, grad=grad), new(1, t // ratio, 1, 128, grad=grad), wide(1, t, 64, grad=grad)


def gate(hidden: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    logits, *routing = hmops.mega_gate(hidden, weight, bias, top_k=8, routed_scaling_factor=2.5)
    return logits.detach(), *routing  # a model gives the logits no cotangent


def sequence_cases(t: int) -> Iterator[tuple[str, Call]]:
    layers = {"v3.2": (128, 1, 2048), "csa64": (64, 4, 512), "csa128": (128, 4, 512), "hca": (64, 128, None)}
    for name, layer in (layers | {"sliding": (64, None, None)}).items():
        yield f"attention-{name}", attention(t, *layer)
    for name, n, r, k in (("v3.2", 128, 1, 2048), ("v4", 64, 4, 512)):
        yield f"topk-{name}", partial(hmops.dsa_indexer, *indexer(t, r, grad=False), None, None, k, compress_ratio=r)
        teacher = fixed(1, t, n, 512), fixed(1, t // r, 1, 512), ints(t, 1, k), *wide(2, 1, t, n, grad=False)
        ropes = (fixed(1, t, n, 64), fixed(1, t, 1, 64)) if r == 1 else (None, None)
        operands = *indexer(t, r), *teacher, *ropes, None, None, 0.04, 1.0
        yield f"sparse-kl-{name}", partial(hmops.dsa_kl_loss, *operands, compress_ratio=r)
    operands = *indexer(t, 1), *fixed(2, 1, t, 128, 128), *wide(2, 1, 128, t, 1, grad=False), None
    options = {"query_rope": fixed(1, t, 128, 64), "key_rope": fixed(1, t, 1, 64), "scale": 0.07, "layout": "BSND"}
    yield "dense-kl", partial(hmops.dsa_dense_indexer_kl_loss, *operands, **options)
    for r, d in ((4, 1024), (128, 512)):
        yield f"compress-{r}", partial(hmops.dsa_compress, new(1, t, d), new(1, t, d), wide(r, d), None, overlap=r == 4)


def cases(t: int = 8192) -> Iterator[tuple[str, Call]]:
    yield from ((f"{name}-{length}K", call) for length in (8, 64) for name, call in sequence_cases(1024 * length))
    for d, k in ((4096, 6), (7168, 8)):
        yield f"gate-{d}", partial(gate, new(t, d), new(256, d), wide(256, grad=False))
        yield f"mhc-pre-{d}", partial(hmops.mhc_pre, new(t, 4 * d), wide(24, 4 * d), wide(3), wide(24), 4)
        yield f"mhc-post-{d}", partial(hmops.mhc_post, new(t, d), new(t, 4 * d), wide(t, 4), wide(t, 4, 4), 4)
        experts = new(t, d), ints(t, k), wide(t, k), new(32, d, 4096), new(32, 2048, d)
        yield f"experts-{d}", partial(hmops.moe_experts, *experts)
