"""The workloads. Each builder makes its tensors on the default device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import hmops
from hmops.bench import plain

BF16 = torch.bfloat16
Program = Callable[..., Tensor]


@dataclass
class Case:
    inputs: list[Tensor]  # all are differentiated
    ours: Program
    eager: Program
    per_token: int = 1  # how many of the first inputs hold tokens rather than parameters
    compiles: bool = True
    rivals: dict[str, Program] = field(default_factory=dict)

    def baselines(self) -> dict[str, Program]:
        baselines = {"eager": self.eager, **self.rivals}
        if self.compiles:
            baselines["compiled"] = torch.compile(self.eager, fullgraph=True, dynamic=False)
        return baselines


def _same_call(inputs: list[Tensor], run: Callable[..., Tensor], per_token: int = 1) -> Case:
    return Case(inputs, lambda *args: run(hmops, *args), lambda *args: run(plain, *args), per_token)


def route(tokens: int = 8192, experts: int = 384, top_k: int = 6) -> Case:
    bias = 0.1 * torch.randn(experts)

    def run(lib: Any, logits: Tensor) -> Tensor:
        return lib.mega_gate_route(logits, bias, top_k=top_k, routed_scaling_factor=1.5)[0]

    return _same_call([torch.randn(tokens, experts)], run)


def gate(tokens: int = 2048, width: int = 5120, experts: int = 384, top_k: int = 6) -> Case:
    bias = 0.1 * torch.randn(experts)

    def run(lib: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        return lib.mega_gate(hidden, weight, bias, top_k=top_k, routed_scaling_factor=1.5)[1]

    return _same_call([torch.randn(tokens, width).to(BF16), (0.02 * torch.randn(experts, width)).to(BF16)], run)


def sinkhorn(tokens: int = 16384, streams: int = 4) -> Case:
    return _same_call([torch.randn(tokens, streams, streams)], lambda lib, logits: lib.sinkhorn(logits))


def _projection(tokens: int, streams: int, width: int, dtype: torch.dtype) -> list[Tensor]:
    rows = streams * (streams + 2)
    x = torch.randn(tokens, streams * width).to(dtype)
    return [x, 0.01 * torch.randn(rows, streams * width), torch.rand(3), torch.randn(rows)]


def mhc(tokens: int = 1024, streams: int = 4, width: int = 4096, dtype: torch.dtype = BF16) -> Case:
    def sublayer(lib: Any, *inputs: Tensor) -> Tensor:
        y, h_post, h_res, residual = lib.mhc_pre(*inputs, streams)
        return lib.mhc_post(y, residual, h_post, h_res, streams)

    return _same_call(_projection(tokens, streams, width, dtype), sublayer)


def mhc_pre(tokens: int) -> Case:
    return _same_call(_projection(tokens, 4, 4096, BF16), lambda lib, *inputs: lib.mhc_pre(*inputs, 4)[0])


def mhc_post(tokens: int) -> Case:
    streams = torch.randn(tokens, 4096).to(BF16), torch.randn(tokens, 4 * 4096).to(BF16)
    inputs = [*streams, torch.rand(tokens, 4), torch.rand(tokens, 4, 4)]
    return _same_call(inputs, lambda lib, *inputs: lib.mhc_post(*inputs, 4), per_token=4)


def mhc_head(tokens: int) -> Case:
    x, phi, alpha, beta = _projection(tokens, 4, 4096, BF16)
    return _same_call([x, phi[:4], alpha[:1], beta[:4]], lambda lib, *inputs: lib.mhc_head(*inputs, 4))


def permute(tokens: int) -> Case:
    experts = torch.randint(384, (tokens, 6))
    return _same_call([torch.randn(tokens, 4096).to(BF16)], lambda lib, x: lib.moe_token_permute(x, experts)[0])


def unpermute(tokens: int, width: int = 4096) -> Case:
    rows = torch.randperm(6 * tokens).int()
    inputs = [torch.randn(6 * tokens, width).to(BF16), torch.rand(tokens, 6)]
    return _same_call(inputs, lambda lib, x, probs: lib.moe_token_unpermute(x, rows, probs), per_token=2)


def swiglu(tokens: int) -> Case:
    return _same_call([torch.randn(tokens, 4096).to(BF16)], lambda lib, x: lib.swiglu(x))


def gmm(
    tokens: int = 4096,
    groups: int = 32,
    shape: tuple[int, int] = (1024, 512),
    dtype: torch.dtype = BF16,
    transposed: bool = False,
) -> Case:
    share = torch.arange(1, groups + 1.0, device="cpu").rsqrt()  # uneven, as a router's loads are
    sizes = torch.multinomial(share, tokens, True).bincount(minlength=groups).tolist()
    ends = torch.tensor(sizes).cumsum(0)
    weight = (0.03 * torch.randn(groups, *shape)).to(dtype)
    inputs = [torch.randn(tokens, shape[0]).to(dtype), weight.mT.contiguous().mT if transposed else weight]
    case = Case(inputs, lambda x, w: hmops.grouped_matmul(x, w, None, ends), partial(plain.grouped_matmul, sizes=sizes))
    case.compiles = False  # the split depends on the data
    device = weight.device.type
    if device != "cpu" or dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported():  # else 100x slower
        case.rivals["native loop"] = partial(plain.grouped_matmul, sizes=sizes, widen=False)
        if hasattr(F, "grouped_mm") and device in ("cpu", "cuda") and shape[0] % 8 == shape[1] % 8 == 0:
            case.rivals["F.grouped_mm"] = partial(F.grouped_mm, offs=ends.int())
    return case


def indexer_inputs(tokens: int, heads: int, width: int) -> list[Tensor]:
    indexer = torch.randn(tokens, heads, width), torch.randn(tokens, 1, width), 0.02 * torch.randn(tokens, heads)
    return [tensor.to(BF16) for tensor in indexer]


def dsa(tokens: int = 2048, documents: int = 1, heads: int = 16, width: int = 128) -> Case:
    scale = (width + 64) ** -0.5
    query, key = torch.randn(2, documents, tokens // documents, heads, width + 64).to(BF16)
    statistics = plain.max_and_sum(plain.attention_logits(query, key, scale))
    peak, total = (s.transpose(0, 1).reshape(heads, tokens, 1) for s in statistics)
    (q, q_rope), (k, k_rope) = ([p.contiguous() for p in t.flatten(0, 1).split([width, 64], -1)] for t in (query, key))
    ends = torch.arange(1, documents + 1, device="cpu") * (tokens // documents)
    options: dict[str, Any] = {"query_lengths": ends, "key_lengths": ends}

    def ours(index_query: Tensor, index_key: Tensor, head_weights: Tensor) -> Tensor:
        indexer = index_query, index_key, head_weights
        lse = hmops.dsa_dense_indexer_lse(*indexer, **options)
        return hmops.dsa_dense_indexer_kl_loss(
            *indexer, q, k, peak, total, lse, scale=scale, query_rope=q_rope, key_rope=k_rope, **options
        )

    def eager(*indexer: Tensor) -> Tensor:
        index_query, index_key, head_weights = (t.unflatten(0, (documents, -1)) for t in indexer)
        return plain.summed_kl(index_query, index_key, head_weights, query, key, scale) / tokens

    return Case(indexer_inputs(tokens, heads, width), ours, eager, per_token=3)


def dsa_lse(tokens: int) -> Case:
    ends = torch.tensor([tokens], device="cpu")
    return Case(
        indexer_inputs(tokens, 16, 128),
        lambda q, k, w: hmops.dsa_dense_indexer_lse(q, k, w, query_lengths=ends, key_lengths=ends)[1][0],
        lambda q, k, w: plain.max_and_sum(plain.indexer_scores(q, k, w))[1],
    )


def long_dsa(tokens: int) -> Case:
    """For memory alone: it has no baseline, which would not fit."""
    query, key = torch.randn(2, tokens, 4, 32).to(BF16)
    options: dict[str, Any] = {"scale": 32**-0.5, "query_lengths": [tokens], "key_lengths": [tokens]}

    def ours(q: Tensor, k: Tensor, w: Tensor) -> Tensor:
        return hmops.dsa_dense_indexer_kl_loss(q, k, w, query, key, None, None, None, **options)

    return Case(indexer_inputs(tokens, 4, 32), ours, ours, per_token=3)
