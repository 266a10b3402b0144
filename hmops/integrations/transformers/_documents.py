"""Where a batch's documents and padding lie, in O(S) memory. It travels through the model in place of the mask."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils import is_tracing

_HOLES = "attention_mask has padding between real tokens, which a patched model serves only outside torch.compile"


class Documents:
    """Each row is padding, then documents, then padding.

    Queries stay where they are, and keys move to the front of their row. The ops then find that the leading padding
    has seen no key, and that the trailing padding is in no document. It is no dataclass, which FSDP would take apart.
    """

    def __init__(self, tokens: Tensor, mask: Tensor | None, restarts: Tensor | None) -> None:
        """`tokens` is [B, S, ...]. The others are [B, S], and mark real tokens and those that begin a document."""
        self.index = torch.arange(tokens.shape[1], device=tokens.device).expand(tokens.shape[:2])
        self.is_padded = mask is not None and _may_hold(mask == 0)
        self.real = torch.ones_like(self.index, dtype=torch.bool) if mask is None else mask.to(tokens.device) != 0
        self.counts = F.pad(self.real.cumsum(-1), (1, 0))  # which is how transformers' caches know the real tokens
        self.start = (self.counts[:, 1:] == 0).sum(-1, keepdim=True)
        self.stop = self.start + self.counts[:, -1:]

        self.query_ends, self.first = self.stop, self.start  # `first` is where each token's document starts
        self.is_packed = False  # as far as is known, which in a traced call it never is
        if restarts is not None:
            restarts = restarts.to(tokens.device) & self.real & (self.index > self.start)
            self.first = self.index.where(restarts, self.start).cummax(-1).values
            self.query_ends = self.index.where(restarts, self.stop).sort().values
            if _has_values(restarts):
                most = int(_every_sample(restarts.sum(-1)).max())
                self.query_ends, self.is_packed = self.query_ends[:, : most + 1], most > 0
        self.key_ends = self.query_ends - self.start

    @property
    def ends(self) -> tuple[Tensor, Tensor]:
        return self.query_ends, self.key_ends

    @property
    def positions(self) -> Tensor:
        """Each real token's place in its document."""
        return (self.index - self.first).clamp(min=0)

    def has_holes(self) -> bool:
        """A compiled graph cannot choose another way, so it raises."""
        if not self.is_padded:
            return False
        holes = self.real & (self.index >= self.stop)
        if _has_values(holes):
            return _may_hold(holes)
        torch._assert_async(~holes.any(), _HOLES)
        return False

    def to_front(self, keys: Tensor) -> Tensor:
        """[B, S, ...] with each row's real tokens first."""
        return rows_at(keys, self.index + self.start) if self.is_padded else keys


def rows_at(values: Tensor, places: Tensor) -> Tensor:
    """values[b, places[b, i]], or the nearest row that exists."""
    batch = torch.arange(values.shape[0], device=values.device).unsqueeze(-1)
    return values[batch, places.clamp(0, values.shape[1] - 1)]


def find_restarts(
    tokens: Tensor, position_ids: Tensor | None, offsets: Tensor | None, at_gaps: bool, mask: Tensor | None
) -> Tensor | None:
    """Where documents begin: at `offsets` into the flattened batch, or else where the positions do not rise."""
    rows, length = tokens.shape[:2]
    if offsets is not None:
        places = torch.arange(rows * length, device=offsets.device)
        if mask is not None:  # flash attention's offsets count the real tokens alone
            counts = (mask != 0).flatten().cumsum(0).to(offsets.device)
            places = (counts - 1).where(offsets[-1] == counts[-1], places)
        return (torch.searchsorted(offsets, places, right=True) > torch.searchsorted(offsets, places)).view(
            rows, length
        )
    if position_ids is None or position_ids.ndim > 2:  # an image's have several axes, and do not rise
        return None
    steps = position_ids - position_ids.roll(1, -1)
    return (steps != 1 if at_gaps else steps < 1).expand(rows, length)


def _every_sample(values: Tensor) -> Tensor:
    """Under vmap, all the samples' values. They only choose among ways that are right for each."""
    return torch.func.debug_unwrap(values)


def _may_hold(condition: Tensor) -> bool:
    return not _has_values(condition) or bool(_every_sample(condition).any())


def _has_values(tensor: Tensor) -> bool:
    return not (is_tracing(tensor) or tensor.is_meta)
