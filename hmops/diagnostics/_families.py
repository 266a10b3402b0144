"""What a shape rule does not say: where an op's token rows lie, which of them are padding, and where -inf is meant."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.core.primitive import Primitive
from hmops.diagnostics._format import Layout
from hmops.diagnostics._rows import runs
from hmops.reference import dsa
from hmops.reference.dsa_chunked import _chunks
from hmops.reference.grouped_matmul import group_ends

_GROUPED_ROW_AXES = {
    "hmops::grouped_matmul": {"x": 0, "y": 0},
    "hmops::grouped_matmul_outer": {"x": 1, "weight": 0},
    "hmops::grouped_matmul_accumulate_": {"x": 1, "weight": 0},
}
_DSA_HEADS_FIRST = {"softmax_max", "softmax_sum", "indexer_max", "indexer_sum", "maximum", "exp_sum", "attention"}
_DSA_NO_TOKENS = {"query_lengths", "key_lengths", "kl", "d_kl"}
_DSA_QUERIES = {"index_query", "head_weights", "query", "query_rope", *_DSA_HEADS_FIRST}
_DSA_KEYS = {"index_key", "key", "key_rope"}
_GATE_MASKS = {"correction_bias", "vision_bias", "biased_scores"}
_MASKS = {
    "hmops::mega_gate": _GATE_MASKS,
    "hmops::mega_gate_route": {*_GATE_MASKS, "logits", "kept"},
    "hmops::sinkhorn": {"h_res"},
}


def public_name(primitive: Primitive) -> str:
    """The op whose work this primitive does."""
    name = primitive.qualname
    return "hmops::grouped_matmul" if name in _GROUPED_ROW_AXES else name.removesuffix("_backward")


def may_mask(primitive: Primitive, name: str) -> bool:
    return name in _MASKS.get(public_name(primitive), ())


def layouts_of(
    primitive: Primitive, args: Mapping[str, Any], outputs: Mapping[str, Tensor], batch_dims: int
) -> tuple[dict[str, Layout], dict[str, Layout]]:
    """Of a call's tensor inputs, and of its outputs."""
    leading = args[primitive.anchor].ndim - primitive.row_ndim - batch_dims
    padding = _padding(primitive, args)

    def layout(name: str, tensor: Tensor) -> Layout:
        axes = _row_axes(primitive, name, leading)
        return Layout(
            tensor.dtype,
            tuple(tensor.shape),
            tensor.stride(),
            row_axes=() if axes is None else (*range(batch_dims), *(batch_dims + axis for axis in axes)),
            padding=padding.get(name, ()),
            may_mask=may_mask(primitive, name),
            stored=name not in primitive.unsaved,
        )

    inputs = {name: layout(name, value) for name, value in args.items() if isinstance(value, Tensor)}
    return inputs, {name: layout(name, tensor) for name, tensor in outputs.items()}


def stage_row_axes(primitive: Primitive, port: str) -> tuple[int, ...]:
    """Of a stage that is sharded by rows. The reference sees one leading axis."""
    return (_row_axes(primitive, port, 1) or ()) if _is_dsa(primitive) else (0,)


def piece_starts(primitive: Primitive, args: Mapping[str, Any]) -> list[int] | None:
    """The first row of each piece, for a reference that works through one sample's rows piece by piece."""
    if primitive.qualname == "hmops::grouped_matmul":
        return [0, *group_ends(args["group_list"], args["group_list_type"], len(args["x"])).tolist()]
    if not _is_dsa(primitive):
        return None
    leading = args[primitive.anchor].ndim - primitive.row_ndim
    call = {name: arg[None].flatten(0, leading) if isinstance(arg, Tensor) else arg for name, arg in args.items()}
    return [row.start * call[primitive.anchor].shape[1] + queries.start for row, queries, _, _ in _chunks(call)]


def _is_dsa(primitive: Primitive) -> bool:
    return primitive.qualname.startswith("hmops::dsa_")


def _row_axes(primitive: Primitive, name: str, leading: int) -> tuple[int, ...] | None:
    if _is_dsa(primitive):
        return None if name in _DSA_NO_TOKENS else (*range(leading), leading + (name in _DSA_HEADS_FIRST))
    if primitive.qualname in _GROUPED_ROW_AXES:
        axis = _GROUPED_ROW_AXES[primitive.qualname].get(name)
        return None if axis is None else (axis,)
    if primitive.qualname.startswith("hmops::moe_token_"):
        return (0,)
    return tuple(range(leading)) if name in primitive.row_inputs | primitive.row_outputs else None


def _padding(primitive: Primitive, args: Mapping[str, Any]) -> dict[str, tuple[tuple[int, int], ...]]:
    if primitive.qualname in _GROUPED_ROW_AXES:
        axes = _GROUPED_ROW_AXES[primitive.qualname]
        total = args["x"].shape[axes["x"] - 2]
        ends = F.pad(group_ends(args["group_list"].cpu(), args["group_list_type"], total), (1, 0))
        return dict.fromkeys(axes.keys() - {"y"}, _runs_of(torch.arange(total, device="cpu") >= ends[..., -1:]))
    if not _is_dsa(primitive):
        return {}
    query, key = (args[name] for name in (("query", "key") if "query" in args else ("index_query", "index_key")))
    query_ends, key_ends = (
        dsa.document_ends(args[lengths], torch.empty((*tokens.shape[:-2], 0, 0), device="cpu"))
        for lengths, tokens in (("query_lengths", query), ("key_lengths", key))
    )
    first, stop = dsa.key_spans(query_ends, key_ends, query.shape[-3])
    edges = first.new_zeros(*first.shape[:-1], key.shape[-3] + 1)
    viewers = edges.scatter_add(-1, first, torch.ones_like(first)).scatter_add(-1, stop, -torch.ones_like(stop))
    unseen = viewers.cumsum(-1)[..., :-1] == 0
    return dict.fromkeys(_DSA_QUERIES, _runs_of(stop == first)) | dict.fromkeys(_DSA_KEYS, _runs_of(unseen))


def _runs_of(marks: Tensor) -> tuple[tuple[int, int], ...]:
    return runs(marks.flatten().nonzero().flatten().tolist())
