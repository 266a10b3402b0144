"""What `hmops bench` measures of this family. Each builder makes its tensors on the default device."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hmops.bench.case import BF16, Case, Workloads, same_call
from hmops.ops.mhc import plain


def sinkhorn(tokens: int = 16384, streams: int = 4) -> Case:
    return same_call(plain, [torch.randn(tokens, streams, streams)], lambda lib, logits: lib.sinkhorn(logits))


def _projection(tokens: int, streams: int, width: int, dtype: torch.dtype) -> list[Tensor]:
    rows = streams * (streams + 2)
    x = torch.randn(tokens, streams * width).to(dtype)
    return [x, 0.01 * torch.randn(rows, streams * width), torch.rand(3), torch.randn(rows)]


def mhc(tokens: int = 1024, streams: int = 4, width: int = 4096, dtype: torch.dtype = BF16) -> Case:
    def sublayer(lib: Any, *inputs: Tensor) -> Tensor:
        y, h_post, h_res, residual = lib.mhc_pre(*inputs, streams)
        return lib.mhc_post(y, residual, h_post, h_res, streams)

    return same_call(plain, _projection(tokens, streams, width, dtype), sublayer)


def mhc_pre(tokens: int) -> Case:
    return same_call(plain, _projection(tokens, 4, 4096, BF16), lambda lib, *inputs: lib.mhc_pre(*inputs, 4)[0])


def mhc_post(tokens: int) -> Case:
    streams = torch.randn(tokens, 4096).to(BF16), torch.randn(tokens, 4 * 4096).to(BF16)
    inputs = [*streams, torch.rand(tokens, 4), torch.rand(tokens, 4, 4)]
    return same_call(plain, inputs, lambda lib, *inputs: lib.mhc_post(*inputs, 4), per_token=4)


def mhc_head(tokens: int) -> Case:
    x, phi, alpha, beta = _projection(tokens, 4, 4096, BF16)
    return same_call(plain, [x, phi[:4], alpha[:1], beta[:4]], lambda lib, *inputs: lib.mhc_head(*inputs, 4))


WORKLOADS = Workloads(
    speed={"sinkhorn": (sinkhorn, 15), "mhc_bf16": (mhc, 2.5), "mhc_fp32": (partial(mhc, dtype=torch.float32), 2)},
    shapes={
        "mhc_2_streams": partial(mhc, streams=2),
        "mhc_8_streams": partial(mhc, 512, 8, 2048),
        "mhc_odd": partial(mhc, 1021, 4, 3001),
    },
    small=[sinkhorn, mhc_pre, mhc_post, mhc_head],
    vmap={"mhc": partial(mhc, 64, 4, 256), "mhc_short": partial(mhc, 4, 4, 32)},
    growth={"sinkhorn": (sinkhorn, 131072, 10), "mhc": (mhc, 1024, 10)},
    tangents={"sinkhorn": (sinkhorn, 11, 11), "mhc_fp32": (partial(mhc, dtype=torch.float32), 1.8, 1.5)},
)
