"""Pooling tokens into entries, for a call that may fill or continue a cache."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops import primitives
from hmops.integrations.transformers.documents import Documents
from hmops.ops.token_rows import count_up_to, for_each_row, rows_at


class Pooling:
    """One compressor's work in one call: `pool` gives the new entries, and `remember` all that the cache then holds.

    transformers' caches keep the *tail*, the tokens of the group that is still open and with overlap the group before.
    """

    def __init__(self, documents: Documents, ratio: int, overlap: bool, cache: Any, layer: int, name: str) -> None:
        self.documents, self.ratio, self.overlap = documents, ratio, overlap
        self.cache, self.layer, self.name = cache, layer, name

    def pool(self, kv: Tensor, gate: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """The entries that these tokens [B, S, C] complete, and their positions."""
        documents, ratio = self.documents, self.ratio
        kv, gate = documents.queries.to_front(kv), documents.queries.to_front(gate)
        if documents.span is not None:
            self.dtype = kv.dtype
            return documents.span.compress(kv, gate, bias, overlap=self.overlap)
        bias = for_each_row(bias, kv.shape[:1], kv.dtype)
        if self.cache is not None:
            self.tokens = self._after_tail(torch.cat([kv, gate], -1))
        if documents.past:
            return self._pool_after_tail(bias)
        # Spare rows keep a short sequence's entries from being empty, and suit the cache.
        kv, gate = (F.pad(tokens, (0, 0, 0, 2 * ratio)) for tokens in (kv, gate))
        return primitives.dsa_compress(kv, gate, bias, documents.ends, self.overlap)

    def remember(self, entries: Tensor) -> Tensor:
        """`entries` [B, Sc, D] are the new ones, normed and rotated. Returns those that the call attends to."""
        if self.documents.span is not None:
            return self.documents.span.gather_entries(entries.to(self.dtype), self.ratio)
        if self.cache is None:
            return entries
        documents = self.documents
        groups = self.tokens.unfold(1, (1 + self.overlap) * self.ratio, self.ratio).mT
        completed = documents.keys.total // self.ratio - self._cached_tokens() // self.ratio
        tail = rows_at(self.tokens, completed * self.ratio + count_up_to(groups.shape[2], entries.device))
        dtype = self.tokens[:, :1].sum().dtype  # of the stock code's entries, which autocast may widen
        known = self.cache.update_compressed_states(
            entries[:, : groups.shape[1] - 1].to(dtype),
            self.layer,
            documents.keys.counts,
            documents.positions.shape[1],
            group_size=self.ratio,
            name=self.name,
            tail=tail,
            groups=groups[:, :-1],
        )
        return known if documents.past else entries

    def _cached_tokens(self) -> Tensor:
        """[B, 1]: how many real ones."""
        return self.documents.keys.total - self.documents.queries.total

    def _after_tail(self, tokens: Tensor) -> Tensor:
        """The tail and then the new real tokens, from the start of a group on, with zeros after them."""
        ratio, length = self.ratio, tokens.shape[1]
        tail_length = (1 + self.overlap) * ratio
        room = (length + ratio - 1) // ratio * ratio
        places = count_up_to(tail_length + room, tokens.device) - (tail_length - ratio + self._cached_tokens() % ratio)
        is_new = (places >= 0) & (places < self.documents.queries.total)
        tail = self.cache.get_compression_tail(self.layer, name=self.name)
        earlier = 0 if tail is None else F.pad(tail, (0, 0, 0, room))
        return rows_at(tokens, places).where(is_new.unsqueeze(-1), earlier)

    def _pool_after_tail(self, bias: Tensor) -> tuple[Tensor, Tensor]:
        ratio, cached_groups = self.ratio, self._cached_tokens() // self.ratio
        kv, gate = self.tokens[:, :-ratio].chunk(2, -1)
        if self.overlap:  # a row's first entry has no group before it
            is_absent = (cached_groups == 0) & (count_up_to(gate.shape[1], gate.device) < ratio)
            gate = gate.masked_fill(is_absent.unsqueeze(-1), torch.finfo(gate.dtype).min)
        entries = primitives.dsa_compress(kv, gate, bias, None, self.overlap)[0][:, int(self.overlap) :]
        return entries, (cached_groups + count_up_to(entries.shape[1], gate.device)) * ratio
