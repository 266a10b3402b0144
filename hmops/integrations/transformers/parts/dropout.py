"""Sparse attention with dropout on its probabilities, which no kernel has. Like the op, it reads only the slots."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hmops.core.torch_glue.torch_internals import under_torch_func
from hmops.reference.dsa.attention import Inputs
from hmops.reference.dsa.slots import Chunk, Slots
from hmops.reference.precision import wide


def attend_with_dropout(inputs: Inputs, slots: Slots, scale: float, rate: float) -> tuple[Tensor, ...]:
    """The op's three results. The softmax's statistics are those before dropout.

    Backward computes each chunk of queries again, so that neither its keys nor its probabilities are saved.
    """
    query, queries, bank = inputs.query_nope, scale * wide(inputs.queries()), inputs.bank()
    chunks = list(slots.chunks(sum(queries.shape[1:])))
    sizes = [chunk.slots.shape[0] for chunk in chunks]
    results = []
    with torch.autocast(query.device.type, enabled=False):
        each = zip(chunks, queries.split(sizes), inputs.sink_of_each_query().split(sizes), strict=True)
        for chunk, own_queries, sinks in each:
            arguments = own_queries, sinks, bank, chunk.slots, rate
            results.append(
                _attend(*arguments) if under_torch_func() else checkpoint(_attend, *arguments, use_reentrant=False)
            )
    output, *statistics = (torch.cat(parts).unflatten(0, query.shape[:-2]) for parts in zip(*results, strict=True))
    width = query.shape[-1]  # a value has zeros in place of the rope
    return F.pad(output[..., :width], (0, output.shape[-1] - width)).to(query.dtype), *statistics


def _attend(queries: Tensor, sinks: Tensor, bank: Tensor, slots: Tensor, rate: float) -> tuple[Tensor, ...]:
    chunk = Chunk(slice(None), slots)
    keys = chunk.gather(bank)
    logits = (chunk.rows(queries) @ keys.mT).where(chunk.filled, -torch.inf)
    logits = torch.cat([logits, sinks.unsqueeze(-1)], -1)
    maximum = logits.detach().amax(-1, keepdim=True)
    weights = (logits - maximum.where(maximum != -torch.inf, 0)).exp()
    total = weights.sum(-1, keepdim=True)
    probabilities = weights[..., :-1] / total.where(total != 0, 1)
    return F.dropout(probabilities, rate) @ keys, maximum.squeeze(-1), total.detach().squeeze(-1)
