"""Calls of the gate."""

from typing import Any

import torch
from torch import Tensor

import hmops
from hmops.ops.gate.primitives import SCORING_FUNCS
from hmops.reference.gate import scores_of
from hmops.testing._blocks import laid_out, st, values
from hmops.testing._call import Call
from hmops.testing._operands import Operands, call_strategy, inverse_root


@call_strategy
def mega_gate(operands: Operands) -> Call:
    """Calls of `hmops.mega_gate`, with every scoring function, with and without image tokens."""
    tokens, experts, width = operands.axes(3)
    hidden = operands.tensor(*operands.leading(tokens), width, at_most=2**6)
    weight = operands.parameter(max(experts, 1), width, scale=inverse_root(width), at_most=2**6)
    rows, columns = hidden.detach().double().reshape(tokens, width), weight.detach().double().T
    bias, options = _routing(operands, rows @ columns, rows.abs() @ columns.abs())
    return Call(hmops.mega_gate, hidden, weight, bias, **options)


@call_strategy
def mega_gate_route(operands: Operands) -> Call:
    """Calls of `hmops.mega_gate_route`, with every scoring function, with and without image tokens."""
    tokens, experts = operands.axes(2)
    logits = operands.tensor(tokens, max(experts, 1), at_most=2**12)
    exact = logits.detach().double()
    bias, options = _routing(operands, exact, exact.abs())
    return Call(hmops.mega_gate_route, logits, bias, **options)


def _routing(operands: Operands, logits: Tensor, bounds: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """The text bias and the keywords. The error of a logit is relative to its entry in `bounds`."""
    draw, (tokens, experts) = operands.draw, logits.shape
    top_k = draw(st.integers(1, min(experts, operands.choice(8, 20))))
    options: dict[str, Any] = {"top_k": top_k, "routed_scaling_factor": operands.choice(1.0, 2.5, -0.5)}
    options["scoring_func"] = operands.choice(*SCORING_FUNCS)
    if top_k == 1 and operands.flag():
        options["normalize_top1"] = True
    has_images = operands.flag()
    mask = values(draw, [tokens]) > 0 if has_images else torch.zeros(tokens, dtype=torch.bool)
    biases = (values(draw, [2, experts]) * operands.choice(0.0, 0.125, 2.0)).to(operands.parameter_dtype())
    margin = 1e-3 + 1e-4 * float(bounds.max()) if tokens else 0.0
    _break_ties(biases, mask.long(), scores_of(logits, options["scoring_func"]), top_k, margin, operands.generator())
    text, vision = (laid_out(draw, bias.clone()) for bias in biases)
    if has_images:
        options |= {"vision_bias": vision, "image_mask": laid_out(draw, mask)}
    return text, options


def _break_ties(
    biases: Tensor, kinds: Tensor, scores: Tensor, top_k: int, margin: float, generator: torch.Generator
) -> None:
    """Raise `biases` [2, E], by ever longer steps, until each row's best K + 1 biased scores lie `margin` apart."""
    step = 4 * margin
    while True:
        best, experts = (scores + biases[kinds]).topk(min(top_k + 1, scores.shape[1]))
        rows, slots = (-best.diff() < margin + 1e-5 * best[:, 1:].abs()).nonzero(as_tuple=True)
        if len(rows) == 0:
            return
        crowded = torch.zeros_like(biases, dtype=torch.bool)
        crowded[kinds[rows], experts[rows, slots]] = True
        biases += crowded * step * torch.rand(biases.shape, generator=generator)
        step *= 1.5
