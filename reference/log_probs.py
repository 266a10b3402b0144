"""The log-probability of each token's target under softmax(h·Wᵀ / temperature), a chunk of tokens at a time.

Unlike the other references, these take no extra leading axes.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hmops.reference.precision import wide, wide_dtype
from hmops.reference.stages import piece_from, stage
from hmops.reference.sums import long_matmul

CHUNK_ELEMENTS = 1 << 20  # of a chunk's logits, unless a quarter of the weight is more


class Chunk(NamedTuple):
    """Some tokens. An ignored one has zeros for its hidden state, so that a NaN there goes nowhere."""

    rows: slice
    hidden: Tensor
    targets: Tensor  # [rows, 1], within the vocabulary
    is_ignored: Tensor  # [rows, 1]
    is_unknown: Tensor  # [rows, 1], the targets out of range

    def scored(self, values: Tensor) -> Tensor:
        """`values` [rows, 1], but zero where the target is ignored, and NaN where it is out of range."""
        return values.masked_fill(self.is_unknown, torch.nan).masked_fill(self.is_ignored, 0)

    def share(self, per_token: Tensor) -> Tensor:
        return wide(per_token[self.rows]).masked_fill(self.is_ignored, 0)

    def one_hot(self, vocabulary: int) -> Tensor:
        return torch.arange(vocabulary, device=self.targets.device) == self.targets


def _chunks(hidden_states: Tensor, weight: Tensor, targets: Tensor, ignore_index: int) -> Iterator[Chunk]:
    tokens, (vocabulary, width) = hidden_states.shape[0], weight.shape
    targets = targets.to(hidden_states.device).long().unsqueeze(-1)
    slices = [slice(None)]  # cutting a symbolic count would tie a graph to it
    if all(isinstance(size, int) for size in (tokens, vocabulary, width)):
        height = max(1, CHUNK_ELEMENTS // vocabulary, width // 4)
        slices = [slice(start, start + height) for start in range(0, max(tokens, 1), height)]
    for rows in slices:
        given = targets[rows]
        known, is_ignored = given.clamp(0, vocabulary - 1), given == ignore_index
        hidden = wide(hidden_states[rows]).masked_fill(is_ignored, 0)
        with piece_from(rows.start or 0):
            yield Chunk(rows, hidden, known, is_ignored, known != given)


def linear_log_probs(
    hidden_states: Tensor, weight: Tensor, targets: Tensor, ignore_index: int, temperature: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Also each token's largest logit, and its sum of exp(logit − that), from which backward kernels start."""
    weight, results = weight.to(wide_dtype(hidden_states.dtype)), []
    for chunk in _chunks(hidden_states, weight, targets, ignore_index):
        logits = stage("Project", chunk.hidden @ weight.mT / temperature)
        maximum = stage("Max", logits.detach().amax(-1, keepdim=True))
        shifted = logits - maximum
        exp_sum = stage("ExpSum", shifted.exp().sum(-1, keepdim=True))
        log_probs = stage("Pick", chunk.scored(shifted.gather(-1, chunk.targets) - exp_sum.log()).squeeze(-1))
        results.append((log_probs, maximum.squeeze(-1), exp_sum.squeeze(-1)))
    log_probs, maximum, exp_sum = map(torch.cat, zip(*results, strict=True))
    return log_probs, maximum, exp_sum


def _softmax(chunk: Chunk, weight: Tensor, temperature: float) -> Tensor:
    return (chunk.hidden @ weight.mT / temperature).softmax(-1)


def _logits_tangent(chunk: Chunk, weight: Tensor, t_hidden: Tensor | None, t_weight: Tensor | None) -> Tensor:
    """Before the temperature. At least one of the tangents is given."""
    pairs = (t_hidden, weight), (chunk.hidden, t_weight)
    first, *others = (a @ b.to(a.dtype).mT for a, b in pairs if a is not None and b is not None)
    return sum(others, first)


def linear_log_probs_vjp(
    d_log_probs: Tensor,
    hidden_states: Tensor,
    weight: Tensor,
    targets: Tensor,
    ignore_index: int,
    temperature: float,
    wanted: Any,
) -> tuple[Tensor | None, Tensor | None]:
    weight, d_hidden = weight.to(d_log_probs.dtype), []
    d_weight = weight.new_zeros(())
    for chunk in _chunks(hidden_states, weight, targets, ignore_index):
        scale = chunk.scored(d_log_probs[chunk.rows].unsqueeze(-1)) / temperature
        one_hot = chunk.one_hot(weight.shape[0]).to(weight.dtype)
        d_logits = stage("LogitsGrad", scale * (one_hot - _softmax(chunk, weight, temperature)))
        if wanted.d_hidden_states:
            d_hidden.append(stage("HiddenGrad", long_matmul(d_logits, weight).masked_fill(chunk.is_ignored, 0)))
        if wanted.d_weight:
            d_weight = d_weight + long_matmul(d_logits.mT, chunk.hidden)
    return torch.cat(d_hidden) if d_hidden else None, stage("WeightGrad", d_weight) if wanted.d_weight else None


def linear_log_probs_jvp(
    d_hidden_states: Tensor | None,
    d_weight: Tensor | None,
    hidden_states: Tensor,
    weight: Tensor,
    targets: Tensor,
    ignore_index: int,
    temperature: float,
) -> Tensor | None:
    if d_hidden_states is None and d_weight is None:
        return None
    weight, tangents = weight.to(wide_dtype(hidden_states.dtype)), []
    for chunk in _chunks(hidden_states, weight, targets, ignore_index):
        t_hidden = None if d_hidden_states is None else chunk.share(d_hidden_states)
        t_logits = _logits_tangent(chunk, weight, t_hidden, d_weight) / temperature
        mean = (_softmax(chunk, weight, temperature) * t_logits).sum(-1, keepdim=True)
        tangents.append(chunk.scored(t_logits.gather(-1, chunk.targets) - mean).squeeze(-1))
    return torch.cat(tangents)


def linear_log_probs_hvp(
    t_hidden_states: Tensor | None,
    t_weight: Tensor | None,
    d_log_probs: Tensor,
    hidden_states: Tensor,
    weight: Tensor,
    targets: Tensor,
    ignore_index: int,
    temperature: float,
    wanted: Any,
) -> tuple[Tensor | None, Tensor | None]:
    if t_hidden_states is None and t_weight is None:
        return None, None
    weight, of_hidden = weight.to(d_log_probs.dtype), []
    of_weight = weight.new_zeros(())
    t_weight = None if t_weight is None else t_weight.to(weight.dtype)
    for chunk in _chunks(hidden_states, weight, targets, ignore_index):
        scale = chunk.scored(d_log_probs[chunk.rows].unsqueeze(-1)) / temperature
        probs = _softmax(chunk, weight, temperature)
        t_hidden = None if t_hidden_states is None else chunk.share(t_hidden_states)
        t_logits = _logits_tangent(chunk, weight, t_hidden, t_weight) / temperature
        d_logits = scale * (chunk.one_hot(weight.shape[0]).to(weight.dtype) - probs)
        t_d_logits = scale * probs * ((probs * t_logits).sum(-1, keepdim=True) - t_logits)
        if wanted.t_d_hidden_states:
            through_weight = 0 if t_weight is None else long_matmul(d_logits, t_weight)
            of_hidden.append((long_matmul(t_d_logits, weight) + through_weight).masked_fill(chunk.is_ignored, 0))
        if wanted.t_d_weight:
            through_hidden = 0 if t_hidden is None else long_matmul(d_logits.mT, t_hidden)
            of_weight = of_weight + long_matmul(t_d_logits.mT, chunk.hidden) + through_hidden
    return torch.cat(of_hidden) if of_hidden else None, of_weight if wanted.t_d_weight else None
