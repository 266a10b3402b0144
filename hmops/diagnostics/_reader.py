"""Opening a capture. It is only ever read as JSON and safetensors, so one from a stranger runs no code."""

import json
import math
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from hmops.diagnostics import _extras
from hmops.diagnostics._format import (
    ENDINGS,
    FORMAT,
    MANIFEST,
    VERSION,
    CaptureError,
    Layout,
    decode_layout,
    decode_option,
    field,
    tensor_file,
)
from hmops.diagnostics._summary import INPUT, KERNEL, Summary, summarize

Tensors = dict[str, Tensor]


@dataclass(frozen=True, repr=False, kw_only=True)
class Call:
    """One kernel call. The fields are those of its manifest line; its tensors stay on disk until asked for."""

    rank: int
    index: int
    step: int
    op: str
    direction: str
    occurrence: int
    backend: str
    device: str
    workers: int
    batch_dims: int
    options: dict[str, Any]
    inputs: dict[str, Layout]
    outputs: dict[str, Layout]
    file: Path
    crc32: int

    def tensors(self) -> tuple[Tensors, Tensors]:
        """The inputs and the kernel's outputs, by name, on the CPU."""
        safetensors = _extras.safetensors()
        for name, layout in (*self.inputs.items(), *self.outputs.items()):
            # An expanded tensor takes no room in the file, but looking at it does.
            if math.prod(max(size, 1) for size in layout.shape) * layout.dtype.itemsize > _memory():
                raise CaptureError(
                    f"{self.file}: {name} has shape {list(layout.shape)}, which exceeds this machine's memory"
                )
        data = _read(self.file)
        if zlib.crc32(data) != self.crc32:
            raise CaptureError(f"{self.file} is damaged: its checksum is wrong")
        try:
            stored = safetensors.load(data)
            return _expanded(stored, "inputs", self.inputs), _expanded(stored, "outputs", self.outputs)
        except Exception as error:  # safetensors' own errors have no narrower base
            raise CaptureError(f"{self.file} does not match its manifest: {error!r}") from None

    def summaries(self) -> tuple[Summary, ...]:
        """Of each input, then of each of the kernel's outputs."""
        sides = zip((INPUT, KERNEL), self.tensors(), (self.inputs, self.outputs), strict=True)
        return tuple(
            summarize(origin, name, tensor, layouts[name], self.batch_dims)
            for origin, tensors, layouts in sides
            for name, tensor in tensors.items()
        )

    def __str__(self) -> str:
        place = f"rank {self.rank}, step {self.step}, call {self.index}"
        return f"{place}: {self.op}[{self.backend}], {self.direction} #{self.occurrence}"

    def __repr__(self) -> str:
        return f"<Call {self}>"


@dataclass(frozen=True, repr=False)
class Capture:
    """`calls` are in the order of step, index and rank. `endings` is each rank's last word, or None if it has none."""

    folder: Path
    calls: tuple[Call, ...]
    endings: dict[int, str | None]

    def __str__(self) -> str:
        lines = [str(self.folder)]
        for rank, ending in self.endings.items():
            count = sum(call.rank == rank for call in self.calls)
            state = "killed or still running" if ending is None else ENDINGS.get(ending, ending)
            lines.append(f"  rank {rank}: {count} call{'s' * (count != 1)}, {state}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Capture of {len(self.calls)} calls in {self.folder}>"


def load(folder: str | os.PathLike[str]) -> Capture:
    """Open what `capture` wrote, or one rank's subfolder. Raises CaptureError if it is damaged or something else."""
    folder = Path(folder)
    if not os.path.isdir(folder):
        raise CaptureError(f"{folder} is not a folder")
    calls: list[Call] = []
    endings: dict[int, str | None] = {}
    for manifest in [folder / MANIFEST] if os.path.exists(folder / MANIFEST) else folder.glob(f"rank*/{MANIFEST}"):
        lines = _read(manifest).split(b"\n")[:-1]  # a kill may have cut the last line short
        if not lines:
            continue
        rank = _rank_in_header(manifest, lines[0])
        if rank in endings:
            raise CaptureError(f"{folder} holds rank {rank} twice")
        endings[rank] = None
        for number, line in enumerate(lines[1:], 2):
            try:
                entry = json.loads(line)
                if isinstance(entry, dict) and "end" in entry:
                    endings[rank] = field(entry, "end", str)
                else:
                    calls.append(_call(entry, rank, manifest.parent.absolute()))
            except (ValueError, RecursionError) as error:
                raise CaptureError(f"{manifest} is damaged in line {number}: {error}") from None
    if not endings:
        raise CaptureError(f"{folder} holds no hmops capture")
    calls.sort(key=lambda call: (call.step, call.index, call.rank))
    return Capture(folder, tuple(calls), dict(sorted(endings.items())))


def as_capture(source: Capture | str | os.PathLike[str]) -> Capture:
    return source if isinstance(source, Capture) else load(source)


def _memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CaptureError(f"cannot read {path}: {error.strerror}") from None


def _rank_in_header(manifest: Path, line: bytes) -> int:
    try:
        header = json.loads(line)
        if field(header, "format", str) != FORMAT:
            raise ValueError
        version = field(header, "version", int)
        if version == VERSION:
            return field(header, "rank", int)
    except (ValueError, RecursionError):
        raise CaptureError(f"{manifest} is not the manifest of an hmops capture") from None
    raise CaptureError(f"{manifest} has format version {version}, and this hmops reads only {VERSION}: upgrade it")


def _call(entry: Any, rank: int, folder: Path) -> Call:
    counts = ("index", "step", "occurrence", "workers", "batch_dims", "crc32")
    fields: dict[str, Any] = {key: field(entry, key, int) for key in counts}
    fields |= {key: field(entry, key, str) for key in ("op", "direction", "backend", "device")}
    for key, decode in (("options", decode_option), ("inputs", decode_layout), ("outputs", decode_layout)):
        fields[key] = {name: decode(value) for name, value in field(entry, key, dict).items()}
    if not fields["workers"]:
        raise ValueError("workers is 0")
    return Call(rank=rank, file=folder / tensor_file(fields["index"]), **fields)


def _expanded(stored: Tensors, side: str, layouts: dict[str, Layout]) -> Tensors:
    tensors = {}
    for name, layout in layouts.items():
        if layout.stored:
            tensor = stored[f"{side}.{name}"]
            sizes = tuple(n if stride else min(n, 1) for n, stride in zip(layout.shape, layout.strides, strict=True))
            if (tensor.dtype, tensor.shape) != (layout.dtype, sizes):
                raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}")
            tensors[name] = tensor.expand(layout.shape)
    return tensors
