"""Opening a capture. It is only ever read as JSON and safetensors, so one from a stranger runs no code."""

import io
import json
import math
import os
import zlib
from contextlib import suppress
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
    printable,
    tensor_file,
)
from hmops.diagnostics._summary import INPUT, KERNEL, Summary, summarize

Tensors = dict[str, Tensor]


@dataclass(frozen=True, repr=False, kw_only=True)
class Call:
    """One captured kernel call: a line of the manifest. Its tensors stay on disk until they are asked for.

    Attributes:
        rank: The process that made it.
        index: Its place among the kernel calls of the recorded steps.
        step: The training step.
        op: The primitive, such as "hmops::name_backward".
        direction: "forward" or "backward".
        occurrence: How many such calls of the op came before it in the step, which tells the layer.
        backend: The backend that ran it.
        kernel: The kernel's name, if its backend has several for the op.
        rounds_inside: Whether the kernel holds intermediate results in a narrow dtype, or reads those of one that does.
        result_form: Whether the kernel gives its outputs in a form of its own, equivalent to the reference's.
        device: Such as "npu:0".
        workers: The worker count of the device's default plan.
        batch_dims: How many leading axes of every tensor are vmap's.
        options: The arguments that are no tensors.
        inputs: The layout of each tensor argument, by name.
        outputs: The layout of each output, by name.
        file: Where the tensors are.
        crc32: That file's checksum.
    """

    rank: int
    index: int
    step: int
    op: str
    direction: str
    occurrence: int
    backend: str
    kernel: str
    rounds_inside: bool
    result_form: bool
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
        return printable(f"{place}: {self.op}[{self.backend}], {self.direction} #{self.occurrence}")

    def __repr__(self) -> str:
        return f"<Call {self}>"


@dataclass(frozen=True, repr=False)
class Capture:
    """What `load` gives.

    Attributes:
        folder: Where it is.
        calls: Those of every rank, in the order of step, index and rank.
        endings: By rank, how its recording ended: "complete", "budget", "error", or None if it was killed.
    """

    folder: Path
    calls: tuple[Call, ...]
    endings: dict[int, str | None]

    def __str__(self) -> str:
        lines = [str(self.folder)]
        for rank, ending in self.endings.items():
            count = sum(call.rank == rank for call in self.calls)
            state = "killed or still running" if ending is None else ENDINGS.get(ending, ending)
            lines.append(f"  rank {rank}: {count} call{'s' * (count != 1)}, {state}")
        return "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        return f"<Capture of {len(self.calls)} calls in {self.folder}>"


def load(folder: str | os.PathLike[str]) -> Capture:
    """Open a capture.

    Args:
        folder: What `capture` wrote, or one rank's subfolder of it.

    Raises:
        CaptureError: If the folder is damaged, or is something else.
    """
    folder = Path(folder)
    if not os.path.isdir(folder):
        raise CaptureError(f"{folder} is not a folder")
    calls: list[Call] = []
    endings: dict[int, str | None] = {}
    for manifest in [folder / MANIFEST] if os.path.exists(folder / MANIFEST) else folder.glob(f"rank*/{MANIFEST}"):
        if lines := _lines(manifest):
            rank = _rank_in_header(manifest, lines.pop(min(lines)))
            if rank in endings:
                raise CaptureError(f"{folder} holds rank {rank} twice")
            own_calls, endings[rank] = _calls_and_ending(manifest, lines, rank)
            calls += own_calls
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


def _lines(manifest: Path) -> dict[int, str]:
    """By their numbers, those that are not blank."""
    try:
        *whole, last = io.TextIOWrapper(io.BytesIO(_read(manifest)), "utf-8-sig").read().split("\n")
    except UnicodeDecodeError:
        raise CaptureError(f"{manifest} is not the manifest of an hmops capture: it is not UTF-8 text") from None
    with suppress(ValueError, RecursionError):  # a kill may have cut it short, where an editor only drops the newline
        json.loads(last)
        whole.append(last)
    return {number: line for number, line in enumerate(whole, 1) if line.strip()}


def _calls_and_ending(manifest: Path, lines: dict[int, str], rank: int) -> tuple[list[Call], str | None]:
    calls, ending = [], None
    backwards_of_cann: set[str] = set()
    for number, line in lines.items():
        try:
            entry = json.loads(line)
            if isinstance(entry, dict) and "end" in entry:
                ending = field(entry, "end", str)
                continue
            # Before kernels declared it, all of cann's rounded inside, and a backward may have read their results.
            op, rounded = field(entry, "op", str), field(entry, "backend", str) == "cann"
            if rounded:
                backwards_of_cann.add(f"{op}_backward")
            later_keys = {"kernel": "", "rounds_inside": rounded or op in backwards_of_cann, "result_form": False}
            calls.append(_call(later_keys | entry, rank, manifest.parent.absolute()))
        except (ValueError, RecursionError) as error:
            raise CaptureError(f"{manifest} is damaged in line {number}: {error}") from None
    return calls, ending


def _rank_in_header(manifest: Path, line: str) -> int:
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
    fields |= {key: field(entry, key, str) for key in ("op", "direction", "backend", "kernel", "device")}
    fields |= {key: field(entry, key, bool) for key in ("rounds_inside", "result_form")}
    for key, decode in (("options", decode_option), ("inputs", decode_layout), ("outputs", decode_layout)):
        fields[key] = {name: decode(value) for name, value in field(entry, key, dict).items()}
        if strange := [name for name in fields[key] if not name.isidentifier()]:
            raise ValueError(f"{key} holds {strange[0]!r}, expected the name of an argument or a result")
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
