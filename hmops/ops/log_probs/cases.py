"""Example calls of `linear_log_probs`, for `hmops check`, the compile checks and the shared suites."""

from torch import Tensor

import hmops
from hmops.testing._records import Draw, Record


def log_probs(name: str, width: int, vocabulary: int, temperature: float = 1.0) -> Record:
    def operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
        targets = draw.integers(vocabulary, tokens).masked_fill(draw.integers(4, tokens) == 0, -100)
        return draw(tokens, width), draw(vocabulary, width, scale=width**-0.5), targets

    return Record(name, lambda *tensors: (hmops.linear_log_probs(*tensors, temperature=temperature),), operands, 2)


ODD = (log_probs("linear_log_probs", 5, 11, temperature=0.7),)
VENDOR = (log_probs("linear_log_probs-32x130", 32, 130),)
MODEL = (log_probs("linear_log_probs-4096x129280", 4096, 129280),)
