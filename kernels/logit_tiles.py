"""`linear_log_probs` over tiles of the logits. It is bound by its products, so a backend supplies only those.

A tile is some tokens by some words. Words are the outer loop, so that only their rows of dW are ever held in float32.
Nothing here reads a value on the host.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hmops.kernels.transfer import upload

# On an accelerator a tile takes 256 MiB, and its products then hide the cost of launching them.
ACCELERATOR_TILE = 4096, 16384


@dataclass
class Products:
    """A backend's matrix products. Each result and total is float32.

    Attributes:
        tile: The most tokens and words of a tile.
        multiply: a·b as a new tensor, where a's rows are tokens.
        add: total += a·b, likewise.
        add_over_tokens: total += a·b, where a's columns are tokens.
        rounds_cotangents: Whether the logits' cotangent is rounded to bfloat16 beside bfloat16 operands.
    """

    tile: tuple[int, int]
    multiply: Callable[[Tensor, Tensor], Tensor]
    add: Callable[[Tensor, Tensor, Tensor], Any]
    add_over_tokens: Callable[[Tensor, Tensor, Tensor], Any]
    rounds_cotangents: bool = False


class Targets:
    """Each as a column [T, 1]. They are int32, which Ascend keeps on its AI Core."""

    def __init__(self, targets: Tensor, vocabulary: int, ignore_index: int, device: torch.device) -> None:
        targets = upload(targets, device).long().unsqueeze(-1)
        words = targets.clamp(0, vocabulary - 1)
        self.words, self.is_ignored, self.is_unknown = words.int(), targets == ignore_index, words != targets

    def scored(self, values: Tensor) -> Tensor:
        return values.masked_fill(self.is_unknown, torch.nan).masked_fill_(self.is_ignored, 0)

    def within(self, words: slice) -> tuple[Tensor, Tensor]:
        """Each target's column among these words, or the nearest, and whether it is one of them."""
        offsets = self.words - words.start
        columns = offsets.clamp(0, words.stop - words.start - 1)
        return columns.long(), columns == offsets


def _pieces(count: int, most: int) -> list[slice]:
    return [slice(start, min(start + most, count)) for start in range(0, count, most)]


def _logits(products: Products, hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    logits = products.multiply(hidden, weight.mT)
    return logits if temperature == 1 else logits.div_(temperature)


def forward(
    products: Products, hidden_states: Tensor, weight: Tensor, targets: Tensor, ignore_index: int, temperature: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities, each token's largest logit, and its sum of exp(logit − that)."""
    given = Targets(targets, len(weight), ignore_index, weight.device)
    hidden = hidden_states.masked_fill(given.is_ignored, 0)
    # Finite, so that a first tile of -inf gives no NaN.
    maximum = hidden.new_full((len(hidden), 1), torch.finfo(torch.float32).min, dtype=torch.float32)
    exp_sum, picked = torch.zeros_like(maximum), torch.zeros_like(maximum)
    for words in _pieces(len(weight), products.tile[1]):
        columns, is_here = given.within(words)
        for rows in _pieces(len(hidden), products.tile[0]):
            logits = _logits(products, hidden[rows], weight[words], temperature)
            picked[rows] = logits.gather(-1, columns[rows]).where(is_here[rows], picked[rows])
            highest = logits.amax(-1, keepdim=True).maximum(maximum[rows])
            terms = logits.sub_(highest).exp_().sum(-1, keepdim=True)
            exp_sum[rows] = terms.addcmul_(exp_sum[rows], (maximum[rows] - highest).exp_())
            maximum[rows] = highest
    return given.scored(picked - maximum - exp_sum.log()).squeeze(-1), maximum.squeeze(-1), exp_sum.squeeze(-1)


def backward(
    products: Products,
    d_log_probs: Tensor,
    maximum: Tensor,
    exp_sum: Tensor,
    hidden_states: Tensor,
    weight: Tensor,
    targets: Tensor,
    ignore_index: int,
    temperature: float,
    wanted: Any,
) -> tuple[Tensor | None, Tensor | None]:
    given = Targets(targets, len(weight), ignore_index, weight.device)
    hidden = hidden_states.masked_fill(given.is_ignored, 0)
    of_target = given.scored(d_log_probs.unsqueeze(-1) / temperature)
    maximum, of_exponentials = maximum.unsqueeze(-1), -of_target / exp_sum.unsqueeze(-1)
    is_rounded = products.rounds_cotangents and hidden.dtype == weight.dtype == torch.bfloat16

    d_hidden = hidden.new_zeros(hidden.shape, dtype=torch.float32) if wanted.d_hidden_states else None
    d_weight = weight.new_empty(weight.shape) if wanted.d_weight else None
    for words in _pieces(len(weight), products.tile[1]):
        columns, is_here = given.within(words)
        at_columns = of_target.where(is_here, 0)
        total = None if d_weight is None else torch.zeros_like(d_weight[words], dtype=torch.float32)
        for rows in _pieces(len(hidden), products.tile[0]):
            d_logits = _logits(products, hidden[rows], weight[words], temperature)
            d_logits.sub_(maximum[rows]).exp_().mul_(of_exponentials[rows])
            d_logits.scatter_add_(-1, columns[rows], at_columns[rows])
            d_logits = d_logits.bfloat16() if is_rounded else d_logits
            if d_hidden is not None:
                products.add(d_hidden[rows], d_logits, weight[words])
            if total is not None:
                products.add_over_tokens(total, d_logits.mT, hidden[rows])
        if d_weight is not None and total is not None:
            d_weight[words] = total
    return None if d_hidden is None else d_hidden.masked_fill_(given.is_ignored, 0), d_weight
