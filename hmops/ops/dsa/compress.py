"""DeepSeek-V4's compressor, which pools groups of tokens into the entries of sparse attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.core.checks import check_floats, check_range, holds
from hmops.core.define import define_op
from hmops.kernels.interface import Spec
from hmops.ops.dsa.batch_layout import BatchLayout
from hmops.ops.dsa.documents import MOST_RATIO, check_length_shapes, owned_entries
from hmops.ops.dsa.exporting import is_known, with_opaque_length
from hmops.ops.index_lists import IndexList, check_ends
from hmops.reference.dsa import compress as reference
from hmops.reference.dsa.documents import Documents, document_of_each
from hmops.reference.sizes import larger


def dsa_compress(
    kv: Tensor, gate: Tensor, position_bias: Tensor, actual_seq_len: IndexList | None, *, overlap: bool = False
) -> tuple[Tensor, Tensor]:
    """Pool each whole group of r tokens into an entry, by a softmax, for each channel, of `gate` plus `position_bias`.

    Args:
        kv: [B, S, c·D], where c is 2 with `overlap` and else 1.
        gate: [B, S, c·D].
        position_bias: [r, c·D], a row for each place in a group.
        actual_seq_len: The documents' running ends over the B·S tokens. With None, each batch row is one document.
        overlap: Whether a group gives its second halves to its own entry, and its first halves to the next.

    Returns:
        The entries [B, S // r, D], back to back and then zeros, and [B, S // r] in int64: where in its document each
        one's group starts.
    """
    if torch.compiler.is_exporting() and not is_known(kv.shape[1] >= 2 * position_bias.shape[0]):
        kv, gate = with_opaque_length(kv, gate)
    layout = BatchLayout("dsa_compress", "kv", kv, ("c·D",), {"actual_seq_len": actual_seq_len})
    gates = layout.queries("gate", gate, kv.shape[2])
    bias = layout.parameter("position_bias", position_bias, "r", kv.shape[2])
    batch_size = larger(kv.shape[0], 1) if layout.merges else 1
    pooled, positions = compress_op(layout.first, gates, bias, *layout.ends, overlap, batch_size)
    length = kv.shape[1] // position_bias.shape[0]
    return layout.batched(pooled, length), layout.batched(positions, length)


def _shapes(
    kv: Spec, gate: Spec, position_bias: Spec, actual_seq_len: Spec | None, overlap: bool, batch_size: int
) -> tuple[Spec, Spec]:
    check_floats("kv", kv, ..., "T", "c·D")
    *batch, tokens, width = kv.shape
    check_floats("gate", gate, *kv.shape)
    check_floats("position_bias", position_bias, *batch, "r", width)
    check_range("the count of position_bias's rows", position_bias.shape[-2], 1, MOST_RATIO)
    check_range("batch_size", batch_size, 1)
    if overlap and not holds(width % 2 == 0):
        raise ValueError(f"kv has {width} channels, expected two equal halves under overlap")
    check_length_shapes(batch, actual_seq_len=actual_seq_len)
    if actual_seq_len is None and batch_size != 1:
        raise ValueError(f"batch_size is {batch_size}, expected 1 without actual_seq_len")
    entries = *batch, reference.entry_count(tokens, position_bias.shape[-2], batch_size)
    return Spec((*entries, width // (1 + overlap)), kv.dtype), Spec(entries, torch.int64)


def _check_values(kv: Tensor, position_bias: Tensor, actual_seq_len: Tensor | None, batch_size: int) -> None:
    ratio = position_bias.shape[1]
    room = reference.entry_count(kv.shape[1], ratio, batch_size)
    for ends in () if actual_seq_len is None else actual_seq_len.tolist():
        check_ends("actual_seq_len", ends, kv.shape[1])
        if (needed := owned_entries(ends, ratio)) > room:
            raise ValueError(
                f"the documents own {needed} entries, but the batch rows have room for {room}: "
                f"pass them as one row, or as rows of a multiple of {ratio} tokens"
            )


def _padding(kv: Tensor, position_bias: Tensor, actual_seq_len: Tensor | None) -> dict[str, Tensor]:
    """The tokens that are in no whole group."""
    ends = Documents.of(actual_seq_len, actual_seq_len, kv.shape[:2], kv.shape[1], "cpu").key_ends
    spare = ends.diff(prepend=ends[:, :1] * 0) % position_bias.shape[1]
    stops = F.pad(ends - spare, (0, 1)).gather(-1, document_of_each(ends, kv.shape[1]))
    return {"t": torch.arange(kv.shape[1], device="cpu") >= stops}


_POOL_STAGES = """
    Softmax  gate position_bias* -> shares
    Pool     shares kv -> pooled
"""
_GRADIENT_STAGES = """
    ValueGrad  d_pooled shares -> d_kv
    GateGrad   d_pooled shares kv pooled -> d_gate
    BiasGrad   d_gate -> d_position_bias*
"""

compress_op = define_op(
    "hmops::dsa_compress",
    reference.dsa_compress,
    reference.dsa_compress_vjp,
    _shapes,
    outputs=("pooled", "positions"),
    differentiable=("kv", "gate", "position_bias"),
    rows=("kv", "gate", "position_bias", "actual_seq_len"),
    row_ndim=2,
    broadcasts=True,
    host_inputs=("actual_seq_len",),
    check_values=_check_values,
    axes={"kv gate": "t c", "position_bias": "r c", "pooled": "e d", "positions": "e", "actual_seq_len": "documents"},
    tokens="t e",
    padding=_padding,
    masks=("gate", "position_bias"),
    stages=_POOL_STAGES + "Positions actual_seq_len* -> positions",
    vjp_stages=_POOL_STAGES + _GRADIENT_STAGES,
)
