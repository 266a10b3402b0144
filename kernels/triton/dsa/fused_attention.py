"""Sparse attention on CUDA: one kernel forward, and backward one for the queries and one for the keys."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hmops.kernels.interface import Kernel, Spec
from hmops.kernels.triton.chips import tile_count
from hmops.kernels.triton.device import fused_attention as device
from hmops.kernels.triton.dsa.fused import declines_heads, head_tiles, rope_tiles
from hmops.kernels.triton.dsa.key_sums import USUAL_WIDTH, add_in_order, copy_rows, must_add_in_order, runs_of_terms
from hmops.kernels.triton.dsa.slots import Slots, band_ranges, slots_of
from hmops.kernels.triton.launch import chip_for, launch, schedule_of
from hmops.kernels.triton.operands import dense, dense_wide


class _Operands(NamedTuple):
    """Contiguous, and in the order in which the kernels over queries take them."""

    query: Tensor
    query_rope: Tensor | None
    entries: Tensor | None
    entry_ropes: Tensor | None
    window_kv: Tensor | None
    sinks: Tensor | None

    @classmethod
    def of(cls, query: Tensor, *others: Tensor | None, sinks: Tensor | None) -> "_Operands":
        return cls._make((query.contiguous(), *map(dense, others), None if sinks is None else dense_wide(sinks)))


def _over_queries(
    kernel: Any, arrays: Sequence[Tensor | None], operands: _Operands, slots: Slots, scale: float
) -> None:
    """Few heads share contiguous keys with their neighbours', which takes two launches: see device/neighbours.py."""
    batch, queries, heads, _ = operands.query.shape
    tiles = head_tiles(kernel, operands.query) | rope_tiles(operands.query_rope)
    entry_rows, window_rows = (0 if keys is None else keys.shape[1] for keys in (operands.entries, operands.window_kv))

    def run(programs: int, together: int, unfinished: Tensor | None) -> None:
        launch(
            kernel, (programs, batch), *arrays, *operands, slots.indices, slots.visible, unfinished,
            queries, entry_rows, window_rows, slots.top_k, scale, QUERIES=together, **tiles,
        )  # fmt: skip

    most_heads = schedule_of(kernel, operands.query).heads
    neighbours = most_heads // heads
    if slots.indices is not None or neighbours < 2:
        return run(queries * tile_count(heads, tiles["HEADS"]), 1, None)
    tiles["HEADS"], unfinished = most_heads, operands.query.new_ones((batch, queries, heads), dtype=torch.int8)
    run(queries // neighbours, neighbours, unfinished)  # even with no program, so that no later count compiles it
    run(queries, 1, unfinished)


def dsa_sparse_attention(
    query_nope: Tensor,
    compressed_kv: Tensor | None,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    window_kv: Tensor | None,
    sinks: Tensor | None,
    topk_indices: Tensor | None,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    scale: float,
    compress_ratio: int,
    sliding_window: int | None,
    out: Any,
) -> None:
    operands = _Operands.of(query_nope, query_rope, compressed_kv, key_rope, window_kv, sinks=sinks)
    documents = actual_seq_qlen, actual_seq_kvlen, compress_ratio
    slots = slots_of(query_nope, compressed_kv, topk_indices, *documents, window_kv, sliding_window)
    _over_queries(device.attend, out, operands, slots, scale)


class _KeyGradients:
    """Launches over tiles of `keys`, which are the entries or the window's tokens, and over their ropes if any."""

    def __init__(
        self, readers: Sequence[Tensor | None], query: Tensor, keys: Tensor, ropes: Tensor | None, scale: float
    ):
        self.readers, self.query, self.keys, self.ropes, self.scale = readers, query, keys, ropes, scale
        self.tiles = head_tiles(device.key_gradients, query) | rope_tiles(ropes)

    def _arrays(self, *shape: int) -> list[Tensor]:
        """Wide, for the keys and then any ropes."""
        parts = (part for part in (self.keys, self.ropes) if part is not None)
        return [part.new_empty((len(part), *shape, part.shape[3]), dtype=torch.float32) for part in parts]

    def _launch(
        self, targets: Sequence[Tensor], spans: Tensor, indices: Tensor | None, band: range, pieces: int,
        target_rows: int = 0, in_order: bool = False,
    ) -> None:  # fmt: skip
        (batch, queries, *_), top_k = self.query.shape, 0 if indices is None else indices.shape[3]
        launch(
            device.key_gradients, (len(band) * pieces, batch), targets[0], None if self.ropes is None else targets[1],
            *self.readers, self.keys, self.ropes, indices, spans, queries, self.keys.shape[1], band.start, len(band),
            target_rows, top_k, pieces, queries.bit_length(), self.scale, IN_ORDER=in_order, **self.tiles,
        )  # fmt: skip

    def of_contiguous(self, gradients: Sequence[Tensor | None], spans: Tensor) -> None:
        """With no atomics. Where the tiles are too few to give every core work, their readers are cut into pieces."""
        if self.ropes is not None:  # their sums and the readers' masks do not fit in registers beside more heads
            self.tiles["HEADS"] = 16
        tiles = tile_count(self.keys.shape[1], self.tiles["SLOTS"])
        pieces = min(chip_for(self.keys).parts_to_fill(len(self.keys) * tiles), self.query.shape[1])
        sums = self._arrays(pieces, self.keys.shape[1], 1)
        self._launch(sums, spans, None, range(tiles), pieces)
        for gradient, wide in zip(gradients, sums, strict=False):
            if gradient is not None:
                gradient.copy_(wide.sum(1) if pieces > 1 else wide[:, 0])

    def of_listed(self, gradients: Sequence[Tensor | None], slots: Slots) -> None:
        queries, pieces = self.query.shape[1], tile_count(slots.top_k, self.tiles["SLOTS"])
        banks = [bank.zero_() for bank in self._arrays(1 + self.keys.shape[1])]
        if must_add_in_order(self.keys):
            for band in band_ranges(queries, slots.entry_slots, USUAL_WIDTH):
                rows = slots.listed(band).rows[..., slots.window_slots :]
                for run in runs_of_terms(band, self.tiles["WIDTH"]):
                    terms, count = self._arrays(len(run), slots.entry_slots), len(run) * slots.entry_slots
                    self._launch(terms, slots.visible, slots.indices, run, pieces, count, in_order=True)
                    add_in_order(
                        rows[:, run.start - band.start : run.stop - band.start], *zip(terms, banks, strict=True)
                    )
                    del terms  # before the next are allocated
        else:
            targets = [bank[:, 1:] for bank in banks]
            self._launch(targets, slots.visible, slots.indices, range(queries), pieces, banks[0].shape[1])
        for gradient, bank in zip(gradients, banks, strict=False):
            copy_rows(gradient, bank)


def dsa_sparse_attention_backward(
    d_output: Tensor,
    output: Tensor | None,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    query_nope: Tensor,
    compressed_kv: Tensor | None,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    window_kv: Tensor | None,
    sinks: Tensor | None,
    topk_indices: Tensor | None,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    scale: float,
    compress_ratio: int,
    sliding_window: int | None,
    out: Any,
) -> None:
    """Where the output was not saved, as in an explicit VJP, it runs the forward again."""
    operands = _Operands.of(query_nope, query_rope, compressed_kv, key_rope, window_kv, sinks=sinks)
    documents, d_output = (actual_seq_qlen, actual_seq_kvlen, compress_ratio), d_output.contiguous()
    slots = slots_of(query_nope, compressed_kv, topk_indices, *documents, window_kv, sliding_window)
    means = query_nope.new_empty(query_nope.shape[:3], dtype=torch.float32)
    if output is None:
        output, softmax_max, softmax_sum = torch.empty_like(d_output), torch.empty_like(means), torch.empty_like(means)
        _over_queries(device.attend, (output, softmax_max, softmax_sum), operands, slots, scale)
    statistics = softmax_max.contiguous(), softmax_sum.contiguous()

    sink_terms = None if out.d_sinks is None else torch.empty_like(means)
    arrays = out.d_query_nope, out.d_query_rope, sink_terms, means, d_output, output.contiguous(), *statistics
    _over_queries(device.query_gradients, arrays, operands, slots, scale)
    if sink_terms is not None:
        out.d_sinks.copy_(sink_terms.sum(1))

    readers = means, d_output, *statistics, operands.query, operands.query_rope
    if operands.window_kv is not None and out.d_window_kv is not None:
        window = _KeyGradients(readers, operands.query, operands.window_kv, None, scale)
        window.of_contiguous([out.d_window_kv], slots.visible[..., 2:])
    if operands.entries is not None and (out.d_compressed_kv is not None or out.d_key_rope is not None):
        entries = _KeyGradients(readers, operands.query, operands.entries, operands.entry_ropes, scale)
        if slots.indices is None:
            entries.of_contiguous([out.d_compressed_kv, out.d_key_rope], slots.visible)
        else:
            entries.of_listed([out.d_compressed_kv, out.d_key_rope], slots)


def _declines(query_nope: Spec, query_rope: Spec | None, **_: Any) -> str | None:
    return declines_heads(device.attend, query_nope, query_rope)


KERNELS = {
    run.__name__: Kernel(run, _declines, rounds_inside=True, name="the fused kernel")
    for run in (dsa_sparse_attention, dsa_sparse_attention_backward)
}
