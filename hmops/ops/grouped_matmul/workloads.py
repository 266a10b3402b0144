"""What `hmops bench` measures of this family. Each builder makes its tensors on the default device."""

from functools import partial

import torch
import torch.nn.functional as F

import hmops
from hmops.bench.case import BF16, Case, Workloads
from hmops.ops.grouped_matmul import plain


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


WORKLOADS = Workloads(
    speed={
        "gmm_fp32": (partial(gmm, dtype=torch.float32), 1.05),
        "gmm_bf16": (gmm, 1.45),
        "gmm_thin": (partial(gmm, 512, 64), 3.5),
    },
    shapes={"gmm_odd": partial(gmm, 4093, 31, (1001, 499)), "gmm_transposed": partial(gmm, transposed=True)},
    small=[gmm],
    vmap={"gmm": partial(gmm, 128, 8, (256, 128)), "gmm_short": partial(gmm, 8, 4, (32, 32))},
    growth={"gmm": (gmm, 4096, 10)},
)
