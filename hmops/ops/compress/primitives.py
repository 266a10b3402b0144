"""The compressor's primitive. Its rows are batch rows, each with its own documents; see reference/compress.py."""

import torch
from torch import Tensor

from hmops.core.checks import INTEGERS, check_dtype, check_floats, check_range, check_shape, holds
from hmops.core.define import define_op
from hmops.kernels.interface import Spec
from hmops.ops.index_lists import check_ends
from hmops.ops.sparse.documents import MOST_RATIO, owned_entries
from hmops.reference import compress as reference
from hmops.reference.dsa import document_ends
from hmops.reference.key_slots import documents_of

_POOL = """
    Softmax  gate position_bias* -> shares
    Pool     shares kv -> pooled
"""
_GRADIENTS = """
    ValueGrad  d_pooled shares -> d_kv
    GateGrad   d_pooled shares kv pooled -> d_gate
    BiasGrad   d_gate -> d_position_bias*
"""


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
    if actual_seq_len is not None:
        check_shape("actual_seq_len", actual_seq_len, *batch, "documents")
        check_dtype("actual_seq_len", actual_seq_len, *INTEGERS)
    elif batch_size != 1:
        raise ValueError(f"batch_size is {batch_size}, expected 1 without actual_seq_len")
    entries = *batch, reference.entry_count(tokens, position_bias.shape[-2], batch_size)
    return Spec((*entries, width // (1 + overlap)), kv.dtype), Spec(entries, torch.int64)


def _check_ends(kv: Tensor, position_bias: Tensor, actual_seq_len: Tensor | None, batch_size: int) -> None:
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
    ends = document_ends(actual_seq_len, torch.empty((*kv.shape[:2], 0, 0), device="cpu"))
    spare = ends.diff(prepend=ends[:, :1] * 0) % position_bias.shape[1]
    stops = torch.nn.functional.pad(ends - spare, (0, 1)).gather(-1, documents_of(ends, kv.shape[1]))
    return {"t": torch.arange(kv.shape[1], device="cpu") >= stops}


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
    check_values=_check_ends,
    axes={"kv gate": "t c", "position_bias": "r c", "pooled": "e d", "positions": "e", "actual_seq_len": "documents"},
    tokens="t e",
    padding=_padding,
    masks=("gate", "position_bias"),
    stages=_POOL + "Positions actual_seq_len* -> positions",
    vjp_stages=_POOL + _GRADIENTS,
)
