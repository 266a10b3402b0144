"""Strategies for sizes, tensors and lists. Elements come from a drawn seed, which is far cheaper than drawing each."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

try:
    import hypothesis
    from hypothesis import strategies as st
except ImportError as error:
    raise ImportError("property tests need Hypothesis: pip install 'hmops[testing]'") from error

__all__ = ["hypothesis", "st"]

T = TypeVar("T")
OrStrategy: TypeAlias = T | st.SearchStrategy[T]

random_seeds = st.integers(0, 2**16)
_STYLES = st.sampled_from(["round", "normal", "normal", "normal", "sparse"])
_LAYOUTS = st.sampled_from(["contiguous", "contiguous", "transposed", "padded", "stepped"])


def drawn(draw: st.DrawFn, value: Any) -> Any:
    return draw(value) if isinstance(value, st.SearchStrategy) else value


@functools.cache
def sizes(min_size: int = 0, max_size: int = 70) -> st.SearchStrategy[int]:
    """Lengths of an axis: small ones, those next to a power of two, where vectors and tiles end, and any other."""
    if not 0 <= min_size <= max_size:
        raise ValueError(f"sizes: the range is {min_size} to {max_size}, expected 0 <= min_size <= max_size")
    edges = {2**power + step for power in range(3, max_size.bit_length() + 1) for step in (-1, 0, 1)}
    small = st.integers(min_size, min(max_size, min_size + 5))
    at_edges = st.sampled_from([size for size in sorted(edges) if min_size <= size <= max_size] or [max_size])
    return small | at_edges | st.integers(min_size, max_size)


@functools.cache
def magnitudes(dtype: torch.dtype = torch.float32) -> st.SearchStrategy[float]:
    """Scales for `tensors`, up to where a product of three values would leave the range of wide arithmetic."""
    powers = (0, 3, -3, 6, -6, 10, -10) if dtype == torch.float16 else (0, 3, -3, 6, -6, 12, -12, 24, -24)
    return st.sampled_from([2.0**power for power in powers])


@st.composite
def layouts(draw: st.DrawFn, tensor: Tensor) -> Tensor:
    """`tensor`'s values with other strides. Any gaps between them hold NaN, or the largest integer."""
    return laid_out(draw, tensor)


# The ops' strategies draw through plain functions like this one: building a strategy for each tensor costs more.
def laid_out(draw: st.DrawFn, tensor: Tensor) -> Tensor:
    layout = draw(_LAYOUTS) if tensor.ndim and tensor.numel() else "contiguous"
    if layout == "contiguous":
        return tensor.contiguous()
    axis = draw(st.integers(0, tensor.ndim - 1))
    if layout == "transposed":
        return tensor.transpose(axis, -1).contiguous().transpose(axis, -1)
    gap = torch.nan if tensor.is_floating_point() else tensor.dtype == torch.bool or torch.iinfo(tensor.dtype).max
    shape, step = list(tensor.shape), 1 + (layout == "stepped")
    shape[axis] = step * shape[axis] + 1
    return tensor.new_full(shape, gap)[(slice(None),) * axis + (slice(1, None, step),)].copy_(tensor)


def arranged(draw: st.DrawFn, tensor: Tensor, repeatable_axes: int) -> Tensor:
    """In any layout, or with one slice repeated at stride 0 along one of the first `repeatable_axes` axes."""
    if repeatable_axes and tensor.numel() and rarely(draw):
        axis = draw(st.integers(0, repeatable_axes - 1))
        return tensor.narrow(axis, 0, 1).contiguous().expand_as(tensor)
    return laid_out(draw, tensor)


def rarely(draw: st.DrawFn) -> bool:
    return draw(st.integers(0, 9)) == 7  # not an end of the range, since Hypothesis favours those


def values(draw: st.DrawFn, shape: Sequence[int]) -> Tensor:
    """Float64 numbers of size about 1. They shrink to halves, which are easy to read."""
    style, generator = draw(_STYLES), torch.Generator().manual_seed(draw(random_seeds))
    normal = torch.randn(tuple(shape), dtype=torch.float64, generator=generator, device="cpu")
    if style == "round":
        return (2 * normal.abs()).ceil().copysign(normal) / 2
    return normal if style == "normal" else normal.masked_fill(normal.abs() < 0.7, 0)


@st.composite
def tensors(
    draw: st.DrawFn,
    shape: OrStrategy[Sequence[OrStrategy[int]]],
    dtype: OrStrategy[torch.dtype] = torch.float32,
    *,
    scale: OrStrategy[float] = 1.0,
    requires_grad: bool = False,
    device: torch.device | str = "cpu",
) -> Tensor:
    """Float tensors that are contiguous, transposed, sliced or expanded.

    Args:
        shape: It, or each of its sizes, may be a strategy.
        dtype: A float dtype, or a strategy for one.
        scale: About how large the elements are, or a strategy for that.
        requires_grad: Marks the tensor as one to differentiate.
        device: Where the tensor lies. Every device gets the same numbers and strides.
    """
    axes = [drawn(draw, size) for size in drawn(draw, shape)]
    chosen = drawn(draw, dtype)
    if not chosen.is_floating_point:
        raise TypeError(f"tensors: dtype is {chosen}, expected a float dtype")
    return float_tensor(draw, axes, chosen, drawn(draw, scale), device).requires_grad_(requires_grad)


def float_tensor(
    draw: st.DrawFn, shape: Sequence[int], dtype: torch.dtype, scale: float, device: torch.device | str = "cpu"
) -> Tensor:
    return arranged(draw, (values(draw, shape) * scale).to(dtype).to(device), len(shape)).detach()


@st.composite
def group_lists(draw: st.DrawFn, total: int, count: OrStrategy[int], group_list_type: int = 0) -> list[int]:
    """Lists that split rows into groups.

    They may be even, uneven, empty or nearly all in one group, and may leave rows uncovered.

    Args:
        total: How many rows there are.
        count: How many groups, or a strategy for that.
        group_list_type: 0 for running ends, 1 for sizes.
    """
    if group_list_type not in (0, 1):
        raise ValueError(f"group_lists: group_list_type is {group_list_type}, expected 0 or 1")
    groups = drawn(draw, count)
    covered = total - (draw(st.integers(0, total)) if draw(st.sampled_from([False, False, True])) else 0)
    shares = draw(st.lists(st.sampled_from([1, 0, 2, 3, 50]), min_size=groups, max_size=groups))
    ends = [covered * share // max(sum(shares), 1) for share in itertools.accumulate(shares)]
    return [end - start for start, end in itertools.pairwise([0, *ends])] if group_list_type else ends


@st.composite
def document_lengths(
    draw: st.DrawFn, queries: int, keys: int, layout: str = "TND", count: OrStrategy[int] | None = None
) -> tuple[list[int], list[int]]:
    """`query_lengths` and `key_lengths` for token axes of these sizes.

    A document may be empty, may have more queries than keys, and may be followed by padding.

    Args:
        queries: The size of the queries' token axis.
        keys: That of the keys'.
        layout: "TND" gives the running ends of packed documents, and "BSND" the valid length of each row.
        count: How many documents or rows, or a strategy for that. By default one to four.
    """
    if layout not in ("TND", "BSND"):
        raise ValueError(f"document_lengths: layout is {layout!r}, expected 'TND' or 'BSND'")
    documents = drawn(draw, st.integers(1, 4) if count is None else count)

    def lengths(tokens: int) -> list[int]:
        if layout == "TND":
            return draw(group_lists(tokens, documents))
        return [tokens - draw(st.integers(0, tokens)) for _ in range(documents)]

    query_lengths = lengths(queries)
    return query_lengths, lengths(keys) if queries != keys or draw(st.booleans()) else list(query_lengths)
