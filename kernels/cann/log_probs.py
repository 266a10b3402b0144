"""`linear_log_probs` on the vendor's fused forward, and otherwise in tiles on its matmul.

Both round the logits to the operands' dtype, as `F.linear` does, so the tiles' backward serves either forward.
"""

from functools import partial

from torch import Tensor

from hmops.kernels import logit_tiles
from hmops.kernels.cann.kernel import A2_AND_A3, VendorKernel
from hmops.kernels.cann.limits import HALVES, at_most, one_of
from hmops.kernels.cann.operands import dense
from hmops.kernels.cann.vendor import VendorOp
from hmops.kernels.interface import Spec

_MAX_AND_SUM = VendorOp("npu_fused_linear_online_max_sum")


def _product(a: Tensor, b: Tensor) -> Tensor:
    return a @ b if a.dtype == b.dtype else a.float() @ b.float()


def _add(total: Tensor, a: Tensor, b: Tensor) -> None:
    total.add_(_product(a, b))


PRODUCTS = logit_tiles.Products(
    logit_tiles.ACCELERATOR_TILE, lambda a, b: _product(a, b).float(), _add, _add, rounds_cotangents=True
)


def _fused(hidden_states: Tensor, weight: Tensor, targets: Tensor, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    given = logit_tiles.Targets(targets, len(weight), ignore_index, weight.device)
    hidden, words = dense(hidden_states.masked_fill(given.is_ignored, 0)), dense(given.words.squeeze(-1))
    # The vendor's manual counts the range's end in, but its kernel leaves it out.
    maximum, exp_sum, below_maximum, *_ = _MAX_AND_SUM(hidden, dense(weight), words, 0, len(weight))
    return given.scored((below_maximum - exp_sum.log()).unsqueeze(-1)).squeeze(-1), maximum, exp_sum


def _fused_declines(hidden_states: Spec, weight: Spec, temperature: float) -> str | None:
    return (
        _MAX_AND_SUM.missing()
        or one_of("hidden_states", hidden_states.dtype, *HALVES)
        or one_of("weight", weight.dtype, hidden_states.dtype)
        or at_most("H", weight.shape[1], 65534)
        or one_of("temperature", temperature, 1)
    )


KERNELS = {
    "linear_log_probs": [
        VendorKernel(_fused, _fused_declines, chips=A2_AND_A3, name=_MAX_AND_SUM.name),
        VendorKernel(partial(logit_tiles.forward, PRODUCTS), name="tiles"),
    ],
    "linear_log_probs_backward": VendorKernel(partial(logit_tiles.backward, PRODUCTS)),
}
