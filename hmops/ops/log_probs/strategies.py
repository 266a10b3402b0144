"""Calls of `linear_log_probs`."""

import torch

import hmops
from hmops.testing._call import Call
from hmops.testing._operands import Operands, call_strategy, inverse_root


@call_strategy
def linear_log_probs(operands: Operands) -> Call:
    """Calls of `hmops.linear_log_probs`, in which none, some or all of the tokens are ignored."""
    tokens, width, vocabulary = operands.axes(3, volume=1)
    vocabulary, leading, ignore_index = max(vocabulary, 1), operands.leading(tokens), operands.choice(-100, 0)
    targets = torch.randint(vocabulary, leading, generator=operands.generator())
    targets[torch.rand(leading, generator=operands.generator()) < operands.choice(0, 0.3, 1)] = ignore_index
    hidden = operands.with_nan(operands.tensor(*leading, width, at_most=4), targets == ignore_index)
    weight = operands.parameter(vocabulary, width, scale=inverse_root(width), at_most=4)
    options = {"ignore_index": ignore_index, "temperature": operands.choice(1.0, 0.5, 1.3)}
    return Call(hmops.linear_log_probs, hidden, weight, operands.indices(targets), **options)
