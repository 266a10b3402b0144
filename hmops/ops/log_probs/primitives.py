"""The primitive of `linear_log_probs`."""

import math
from typing import Any

from torch import Tensor

from hmops.core.checks import INTEGERS, check_dtype, check_floats, check_range, check_shape, holds
from hmops.core.define import define_op, register_tangent_primitives
from hmops.kernels.interface import Spec
from hmops.reference import log_probs as reference
from hmops.reference.precision import wide_dtype


def _shapes(hidden_states: Spec, weight: Spec, targets: Spec, temperature: float) -> tuple[Spec, Spec, Spec]:
    check_floats("hidden_states", hidden_states, ..., "H")
    check_floats("weight", weight, "V", hidden_states.shape[-1])
    check_shape("targets", targets, *hidden_states.shape[:-1])
    check_dtype("targets", targets, *INTEGERS)
    if not holds(weight.shape[0] > 0):
        raise ValueError("weight has no rows, expected a vocabulary of at least 1")
    check_range("temperature", temperature)
    if not temperature > 0:
        raise ValueError(f"temperature is {temperature}, expected a number above 0")
    per_token = Spec(targets.shape, wide_dtype(hidden_states.dtype))
    return per_token, per_token, per_token


def _check_targets(targets: Tensor, weight: Tensor, ignore_index: int) -> None:
    vocabulary, targets = weight.shape[0], targets.long()
    unknown = targets[(targets != ignore_index) & ((targets < 0) | (targets >= vocabulary))]
    if len(unknown):
        raise ValueError(
            f"targets holds {int(unknown[0])}, expected numbers from 0 to {vocabulary - 1}, or {ignore_index} to ignore"
        )


def _flops(weight: Spec, hidden_states: Spec, targets: Tensor | None, ignore_index: int) -> int:
    """Ignored tokens are left out, where the targets are known."""
    tokens = math.prod(hidden_states.shape[:-1]) if targets is None else int((targets.long() != ignore_index).sum())
    return 2 * tokens * math.prod(weight.shape)


def _vjp_flops(weight: Spec, hidden_states: Spec, targets: Tensor | None, ignore_index: int, wanted: Any) -> int:
    """The logits again, and one product for each gradient."""
    return (1 + sum(map(bool, wanted))) * _flops(weight, hidden_states, targets, ignore_index)


log_probs_op = define_op(
    "hmops::linear_log_probs",
    reference.linear_log_probs,
    reference.linear_log_probs_vjp,
    _shapes,
    jvp=reference.linear_log_probs_jvp,
    hvp=reference.linear_log_probs_hvp,
    outputs=("log_probs",),
    residuals=("maximum", "exp_sum"),
    differentiable=("hidden_states", "weight"),
    rows=("hidden_states", "targets"),
    host_inputs=("targets",),
    check_values=_check_targets,
    axes={"hidden_states": "h", "weight": "v h", "targets log_probs maximum exp_sum": ""},
    flops=_flops,
    vjp_flops=_vjp_flops,
    stages="""
        Project  hidden_states weight* -> logits
        Max      logits -> maximum
        ExpSum   logits maximum -> exp_sum
        Pick     logits maximum exp_sum targets -> log_probs
    """,
    vjp_stages="""
        LogitsGrad  d_log_probs hidden_states weight* targets -> logits_grad
        HiddenGrad  logits_grad weight* -> d_hidden_states
        WeightGrad  logits_grad hidden_states -> d_weight*
    """,
)
# As kernels the rules are opaque, so that no graph keeps their chunks.
register_tangent_primitives(log_probs_op)
log_probs_op.register_jvp_kernel("reference")(reference.linear_log_probs_jvp)
log_probs_op.register_hvp_kernel("reference")(reference.linear_log_probs_hvp)
