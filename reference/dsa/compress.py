"""Pooling each document's tokens into entries, a group of `ratio` at a time. Tensors are [batch, tokens, width]."""

from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.reference.dsa.documents import Documents, document_of_each
from hmops.reference.precision import wide
from hmops.reference.stages import stage


def entry_count(tokens: int, ratio: int, batch_size: int) -> int:
    """The tokens were `batch_size` rows, each of which has room for its own whole groups."""
    return batch_size * (tokens // batch_size // ratio)


class _Groups(NamedTuple):
    """A token has one half, or two under overlap. `members` [entries, members] counts them from 1, with 0 for none."""

    members: Tensor
    halves: int
    positions: Tensor

    @property
    def real(self) -> Tensor:
        """[entries, 1]."""
        return self.members[..., -1:] > 0

    def _index(self, width: int) -> Tensor:
        rows = self.members.flatten(-2).unsqueeze(-1)
        return rows.expand(*rows.shape[:-1], width)

    def gathered(self, tokens: Tensor) -> Tensor:
        """[entries, members, width]."""
        width = tokens.shape[-1] // self.halves
        rows = F.pad(wide(tokens).reshape(*tokens.shape[:-2], tokens.shape[-2] * self.halves, width), (0, 0, 1, 0))
        return rows.gather(-2, self._index(width)).reshape(*self.members.shape, width)

    def scattered(self, terms: Tensor, like: Tensor) -> Tensor:
        rows = terms.new_zeros(*like.shape[:-2], 1 + like.shape[-2] * self.halves, terms.shape[-1])
        return rows.scatter_add(-2, self._index(terms.shape[-1]), terms.flatten(-3, -2))[..., 1:, :].reshape(like.shape)


def _groups(kv: Tensor, ratio: int, lengths: Tensor | None, overlap: bool, batch_size: int) -> _Groups:
    documents = Documents.of(lengths, lengths, kv.shape[:-1], kv.shape[-2], kv.device)
    starts, count = documents.entry_starts(ratio), entry_count(kv.shape[-2], ratio, batch_size)
    document = document_of_each(starts[..., 1:], count)
    real = document < documents.key_ends.shape[-1]
    positions = (ratio * (torch.arange(count, device=kv.device) - starts.gather(-1, document))).where(real, 0)
    first_tokens = F.pad(documents.key_ends, (1, 0)).gather(-1, document) + positions
    tokens = first_tokens.unsqueeze(-1) + torch.arange(ratio, device=kv.device)
    members = ((1 + overlap) * (tokens + 1)).where(real.unsqueeze(-1), 0)
    if overlap:
        members = torch.cat([(2 * (tokens - ratio) + 1).where(positions.unsqueeze(-1) > 0, 0), members], -1)
    return _Groups(members, 1 + overlap, positions)


def _pooled(kv: Tensor, gate: Tensor, position_bias: Tensor, groups: _Groups) -> tuple[Tensor, Tensor, Tensor]:
    """The members' values and shares, and the entries."""
    values = groups.gathered(kv)
    bias = torch.cat(position_bias.tensor_split(groups.halves, -1), -2).unsqueeze(-3)
    logits = (groups.gathered(gate).to(values.dtype) + bias.to(values.dtype)).where(groups.real.unsqueeze(-1), 0)
    absent = ((groups.members == 0) & groups.real).unsqueeze(-1)
    shares = stage("Softmax", logits.masked_fill(absent, -torch.inf).softmax(-2))
    return values, shares, stage("Pool", (shares * values).sum(-2))


def dsa_compress(
    kv: Tensor,
    gate: Tensor,
    position_bias: Tensor,
    actual_seq_len: Tensor | None,
    overlap: bool = False,
    batch_size: Annotated[int, "size"] = 1,
) -> tuple[Tensor, Tensor]:
    """The entries, each a softmax-weighted mean of a group of tokens, and where in its document each group starts."""
    groups = _groups(kv, position_bias.shape[-2], actual_seq_len, overlap, batch_size)
    return _pooled(kv, gate, position_bias, groups)[-1], stage("Positions", groups.positions)


def dsa_compress_vjp(
    d_pooled: Tensor,
    kv: Tensor,
    gate: Tensor,
    position_bias: Tensor,
    actual_seq_len: Tensor | None,
    overlap: bool,
    batch_size: int,
) -> tuple[Tensor, Tensor, Tensor]:
    groups = _groups(kv, position_bias.shape[-2], actual_seq_len, overlap, batch_size)
    values, shares, pooled = _pooled(kv, gate, position_bias, groups)
    present = (groups.members > 0).unsqueeze(-1)
    d_values = shares * wide(d_pooled).where(groups.real, 0).unsqueeze(-2)
    d_logits = (d_values * (values - pooled.unsqueeze(-2))).where(present, 0)
    return (
        stage("ValueGrad", groups.scattered(d_values, kv)),
        stage("GateGrad", groups.scattered(d_logits, gate)),
        stage("BiasGrad", torch.cat(d_logits.sum(-3).tensor_split(groups.halves, -2), -1)),
    )
