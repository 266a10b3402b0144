"""Which keys each query of a sparse op reads.

The keys of all batch rows form one bank, whose row 0 is zeros. A query's slots are rows of the bank, and an empty one
reads row 0, so that no NaN can get in.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.reference.dsa.chunks import query_chunks
from hmops.reference.dsa.documents import MOST_KEY_TOKENS, Document, Documents, Visible, most_key_tokens
from hmops.reference.precision import wide
from hmops.reference.sizes import smaller
from hmops.reference.stages import stage

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _State(threading.local):
    is_kernel = False


_state = _State()


def as_kernel(formula: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`formula` for registering as a kernel. Its tensors then hold values, so chunks can follow the documents.

    Where a formula is traced or differentiated instead, its lengths may be fake or mapped by vmap.
    """

    @functools.wraps(formula)
    def kernel(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        outer, _state.is_kernel = _state.is_kernel, True
        try:
            return formula(*args, **kwargs)
        finally:
            _state.is_kernel = outer

    return kernel


def flat(tensor: Tensor, axes: int) -> Tensor:
    """All but the last `axes` axes as one."""
    return tensor.reshape(math.prod(tensor.shape[:-axes]), *tensor.shape[-axes:])


def with_rope(main: Tensor, rope: Tensor | None) -> Tensor:
    return main if rope is None else torch.cat([main, rope], -1)


def bank_of(*parts: Tensor | None) -> Tensor:
    keys = torch.cat([part for part in parts if part is not None], -3)
    return F.pad(flat(wide(keys), 1), (0, 0, 1, 0))


def chunk_stage(name: str, value: Tensor) -> Tensor:
    """A stage of a chunk, which a replay shows as one batch row."""
    return stage(name, value, lambda part: part.unsqueeze(0))


class Chunk(NamedTuple):
    """Some queries, counted through all batch rows, with their slots [queries, slots]."""

    queries: slice
    slots: Tensor

    @property
    def filled(self) -> Tensor:
        """Which slots hold a key: [queries, 1, slots]."""
        return (self.slots > 0).unsqueeze(1)

    def rows(self, tensor: Tensor) -> Tensor:
        """Its part of a flat tensor, wide. A query with no key may hold NaN, and so gets zeros."""
        has_keys = self.filled.any(-1).view(self.slots.shape[0], *[1] * (tensor.ndim - 1))
        return wide(tensor[self.queries]).where(has_keys, 0)

    def gather(self, bank: Tensor) -> Tensor:
        """[queries, slots, width]."""
        return bank.index_select(0, self.slots.flatten()).view(*self.slots.shape, bank.shape[1])

    def scatter_add(self, bank: Tensor, terms: Tensor) -> Tensor:
        """The transpose of `gather`, added to a copy of `bank`."""
        return bank.index_add(0, self.slots.flatten(), terms.flatten(0, 1))


class Slots(NamedTuple):
    """A call's slots in `bank_of(entries, window_kv)`: those of `topk_indices`, or all entries, and then the window."""

    query: Tensor
    entries: Tensor | None
    topk_indices: Tensor | None
    query_lengths: Tensor | None
    key_lengths: Tensor | None
    ratio: int
    window_kv: Tensor | None = None
    window: int | None = None

    def chunks(self, slot_elements: int) -> Iterator[Chunk]:
        """Of all queries, for work that needs so many elements of memory for a slot."""
        visible, device = self._visible_in_bank(), self.query.device
        indices = None if self.topk_indices is None else flat(self.topk_indices, 1)

        def chunk(queries: slice, listed: int, recent: int) -> Chunk:
            first_token, tokens, first_entry, entries = (field[queries] for field in visible)
            wanted = torch.arange(listed, device=device) if indices is None else indices[queries].long()
            of_entries = (first_entry + wanted).where((wanted >= 0) & (wanted < entries), 0)
            back = torch.arange(recent, 0, -1, device=device)
            of_window = (first_token + tokens - back).where(back <= tokens, 0)
            return Chunk(queries, torch.cat([of_entries, of_window], 1))

        most_listed = _rows(self.entries) if indices is None else indices.shape[1]
        most_recent = smaller(self.window or 0, _rows(self.window_kv))
        count = math.prod(self.query.shape[:-2])
        bank_size = math.prod(self.query.shape[:-3]) * self._keys_of_row() * self.query.shape[-1]
        if not all(isinstance(size, int) for size in (count, bank_size, most_listed, most_recent, slot_elements)):
            yield chunk(slice(None), most_listed, most_recent)  # a loop would tie the graph to these sizes
            return

        def widths(key_tokens: int) -> tuple[int, int]:
            listed = min(key_tokens // self.ratio, most_listed) if indices is None else most_listed
            return listed, min(key_tokens, most_recent)

        def elements(key_tokens: int) -> int:
            return sum(widths(key_tokens)) * slot_elements

        # A chunk no smaller than the bank pays for the copy in `scatter_add`.
        for queries, key_tokens in query_chunks(self._listed(count), self.query.shape[-3], elements, bank_size):
            yield chunk(queries, *widths(key_tokens))

    def _keys_of_row(self) -> int:
        return _rows(self.entries) + _rows(self.window_kv)

    def _documents(self, device: torch.device | str) -> Documents:
        key_tokens = most_key_tokens(self.query.shape[-3], self.key_lengths, self.window_kv)
        return Documents.of(self.query_lengths, self.key_lengths, self.query.shape[:-2], key_tokens, device)

    def _visible_in_bank(self) -> Visible:
        """As columns [all queries, 1]."""
        batch, entry_rows = self.query.shape[:-3], _rows(self.entries)
        first_token, tokens, first_entry, entries = self._documents(self.query.device).visible(self.ratio, entry_rows)
        origin = 1 + self._keys_of_row() * torch.arange(math.prod(batch), device=self.query.device).view(*batch, 1)
        fields = origin + entry_rows + first_token, tokens, origin + first_entry, entries
        return Visible(*(field.reshape(field.numel(), 1) for field in fields))

    def _listed(self, count: int) -> list[Document]:
        """The documents if they can be read and would narrow the chunks. Else one, whose queries may see any key."""
        narrows = self.topk_indices is None or self.window_kv is not None
        if _state.is_kernel and narrows and count and _can_read(self.key_lengths):
            return self._documents("cpu").listed()
        return [Document(0, 0, count, 0, MOST_KEY_TOKENS)]


def _rows(keys: Tensor | None) -> int:
    return 0 if keys is None else keys.shape[-3]


def _can_read(lengths: Tensor | None) -> bool:
    """A graph that is being captured allows no sync."""
    if lengths is None or lengths.is_cpu:
        return True
    is_capturing = getattr(torch.get_device_module(lengths.device), "is_current_stream_capturing", None)
    return not (is_capturing and is_capturing())
