"""What `hmops bench` measures of this family. Each builder makes its tensors on the default device."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

import hmops
from hmops.bench.case import BF16, Case, Workloads
from hmops.ops.grouped_matmul import plain
from hmops.reference.packed import FP4_BLOCK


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


def _fp8(*shape: int) -> hmops.PackedWeight:
    codes = torch.randint(0x7F, shape, dtype=torch.uint8) + 0x80 * torch.randint(2, shape, dtype=torch.uint8)
    scales = (1 + torch.rand(shape[0], shape[1] // 128, shape[2] // 128)) / 4096
    return hmops.PackedWeight(codes.view(torch.float8_e4m3fn), scales, (128, 128))


def _fp4(*shape: int) -> hmops.PackedWeight:
    codes = torch.randint(256, (*shape[:2], shape[2] // 2), dtype=torch.uint8)
    scales = torch.randint(119, 122, (*shape[:2], shape[2] // FP4_BLOCK[1]), dtype=torch.uint8)
    return hmops.PackedWeight(codes, scales.view(torch.float8_e8m0fnu), FP4_BLOCK)


def packed(draw_weight: Callable[..., hmops.PackedWeight], tokens: int, groups: int = 32, width: int = 1024) -> Case:
    """Frozen weights. The baseline is hmops itself, on the same weights decoded beforehand."""
    ends = torch.randint(groups, (tokens,)).bincount(minlength=groups).cumsum(0)
    weight = draw_weight(groups, width, width)
    ours, decoded = (partial(hmops.grouped_matmul, weight=w, group_list=ends) for w in (weight, weight.decode(BF16)))
    return Case([torch.randn(tokens, width).to(BF16)], ours, decoded, compiles=False)


WORKLOADS = Workloads(
    speed={
        "gmm_fp32": (partial(gmm, dtype=torch.float32), 1.05),
        "gmm_bf16": (gmm, 1.45),
        "gmm_thin": (partial(gmm, 512, 64), 3.5),
        "gmm_fp8": (partial(packed, _fp8, 6144), 1.0),
        "gmm_fp4": (partial(packed, _fp4, 6144), 1.0),
        "gmm_fp8_thin": (partial(packed, _fp8, 96), 1.4),
        "gmm_fp4_thin": (partial(packed, _fp4, 96), 1.8),
    },
    shapes={"gmm_odd": partial(gmm, 4093, 31, (1001, 499)), "gmm_transposed": partial(gmm, transposed=True)},
    small=[gmm],
    vmap={"gmm": partial(gmm, 128, 8, (256, 128)), "gmm_short": partial(gmm, 8, 4, (32, 32))},
    growth={"gmm": (gmm, 4096, 10)},
)
