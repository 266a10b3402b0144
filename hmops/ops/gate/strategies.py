"""Calls of the gate."""

from typing import Any

import torch
from torch import Tensor

import hmops
from hmops.ops.gate.primitives import SCORING_FUNCS
from hmops.reference.gate import group_merits, open_experts, scores_of
from hmops.testing._blocks import laid_out, st, values
from hmops.testing._call import Call
from hmops.testing._operands import Operands, call_strategy, inverse_root


@call_strategy
def mega_gate(operands: Operands) -> Call:
    """Calls of `hmops.mega_gate`, with every scoring function, image tokens, groups and given experts."""
    tokens, experts, width = operands.axes(3)
    hidden = operands.tensor(*operands.leading(tokens), width, at_most=2**6)
    weight = operands.parameter(max(experts, 1), width, scale=inverse_root(width), at_most=2**6)
    rows, columns = hidden.detach().double().reshape(tokens, width), weight.detach().double().T
    bias, options = _routing(operands, rows @ columns, rows.abs() @ columns.abs())
    return Call(hmops.mega_gate, hidden, weight, bias, **options)


@call_strategy
def mega_gate_route(operands: Operands) -> Call:
    """Calls of `hmops.mega_gate_route`, with every scoring function, image tokens, groups and given experts."""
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
    if operands.flag():
        options["normalize"] = False
    groups, way = (1, 1, 1), operands.choice("freely", "in groups", "as given")
    if way == "in groups":
        count = operands.choice(*(n for n in range(1, experts + 1) if experts % n == 0))
        width = experts // count
        groups = count, draw(st.integers(-(-top_k // width), count)), draw(st.integers(1, min(width, 4)))
        options |= zip(("num_groups", "top_k_groups", "group_top_k"), groups, strict=True)
    elif way == "as given":
        given = torch.randint(experts, (tokens, top_k), generator=operands.generator())
        options["expert_indices"] = laid_out(draw, given.to(operands.choice(torch.int64, torch.int32)))
    has_images = operands.flag()
    mask = values(draw, [tokens]) > 0 if has_images else torch.zeros(tokens, dtype=torch.bool)
    biases = (values(draw, [2, experts]) * operands.choice(0.0, 0.125, 2.0)).to(operands.parameter_dtype())
    margin = 1e-3 + 1e-4 * float(bounds.max()) if tokens else 0.0
    scores = scores_of(logits, options["scoring_func"])
    _break_ties(biases, mask.long(), scores, top_k, groups, margin, operands.generator())
    text, vision = (laid_out(draw, bias.clone()) for bias in biases)
    if has_images:
        options |= {"vision_bias": vision, "image_mask": laid_out(draw, mask)}
    return text, options


def _break_ties(
    biases: Tensor,
    kinds: Tensor,
    scores: Tensor,
    top_k: int,
    groups: tuple[int, int, int],
    margin: float,
    generator: torch.Generator,
) -> None:
    """Raise `biases` [2, E], by ever longer steps, until each row's best K + 1 open experts lie `margin` apart.

    So must its last open group and its first closed one.
    """
    count, opened, summed = groups
    step = 4 * margin

    def close_calls(best: Tensor, margin: float) -> tuple[Tensor, ...]:
        return (-best.diff() < margin + 1e-5 * best[:, 1:].abs()).nonzero(as_tuple=True)

    while True:
        biased, crowded = scores + biases[kinds], torch.zeros_like(biases, dtype=torch.bool)
        experts = open_experts(biased, *groups)
        best, places = biased.gather(1, experts).topk(min(top_k + 1, experts.shape[1]))
        rows, slots = close_calls(best, margin)
        crowded[kinds[rows], experts.gather(1, places)[rows, slots]] = True
        merits, runs = group_merits(biased, count, summed).topk(min(opened + 1, count))
        rows, _ = close_calls(merits[:, opened - 1 :], summed * margin)
        crowded.view(2, count, -1)[kinds[rows], runs[rows, opened - 1]] = True
        if not crowded.any():
            return
        biases += crowded * step * torch.rand(biases.shape, generator=generator)
        step *= 1.5
