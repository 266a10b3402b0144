"""The capture format, as docs/guides/diagnostics.md defines it. Every later hmops must be able to read version 1."""

import math
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

FORMAT = "hmops-capture"
VERSION = 1
MANIFEST = "manifest.jsonl"
ENDINGS = {"complete": "complete", "budget": "stopped at its byte budget", "error": "stopped by a failed write"}

T = TypeVar("T")


class CaptureError(ValueError):
    """A folder is no capture or is damaged, or a call cannot be replayed."""

    def __str__(self) -> str:
        return printable(super().__str__())


@dataclass(frozen=True)
class Layout:
    """What a capture says about one tensor. It needs no knowledge of the op to be understood.

    Attributes:
        dtype: The tensor's dtype.
        shape: Its shape.
        strides: Its strides, as the op got or gave it.
        row_axes: The axes across which token rows are numbered, vmap's included.
        padding: The [start, stop) runs of rows that the op ignores.
        may_mask: Whether -inf is a way to rule an entry out, and so no fault.
        stored: False for an input of a backward whose values the forward did not keep.
    """

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    row_axes: tuple[int, ...] = ()
    padding: tuple[tuple[int, int], ...] = ()
    may_mask: bool = False
    stored: bool = True

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.row_axes)


def printable(text: str) -> str:
    """Names come from users and from strangers' files. None may start a line of a report, or steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def rank_folder(rank: int) -> str:
    return f"rank{rank}"


def tensor_file(index: int) -> str:
    return f"{index:06d}.safetensors"


def compact(tensor: Tensor) -> Tensor:
    """One slice of each expanded axis: vmap hands every sample the same weights."""
    return tensor.detach()[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def encode_layout(layout: Layout) -> dict[str, Any]:
    return asdict(layout) | {"dtype": dtype_name(layout.dtype)}


def decode_layout(entry: dict[str, Any]) -> Layout:
    layout = Layout(
        _decode_dtype(field(entry, "dtype", str)),
        shape=_counts(field(entry, "shape", list)),
        strides=_counts(field(entry, "strides", list)),
        row_axes=_counts(field(entry, "row_axes", list)),
        padding=tuple((start, stop) for start, stop in map(_counts, field(entry, "padding", list))),
        may_mask=field(entry, "may_mask", bool),
        stored=field(entry, "stored", bool),
    )
    if list(layout.row_axes) != sorted(set(layout.row_axes) & set(range(len(layout.shape)))):
        raise ValueError(f"row_axes is {list(layout.row_axes)}, expected rising axes of {list(layout.shape)}")
    return layout


def encode_option(value: Any) -> Any:
    """JSON has neither dtypes nor non-finite numbers."""
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def decode_option(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return _decode_dtype(field(value, "dtype", str)) if "dtype" in value else float(field(value, "float", str))


def field(entry: Any, key: str, kind: type[T]) -> T:
    value = entry.get(key) if isinstance(entry, dict) else None
    if type(value) is not kind or (isinstance(value, int) and value < 0):
        raise ValueError(f"{key} is missing or malformed")
    return value


def _counts(values: Any) -> tuple[int, ...]:
    if not isinstance(values, list) or not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise ValueError(f"{values} is no list of counts")
    return tuple(values)


def _decode_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is no dtype")
    return dtype
