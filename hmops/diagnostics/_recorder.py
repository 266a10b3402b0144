"""`capture`: which kernel calls are recorded, and when."""

import os
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from hmops.core.checks import check_count
from hmops.core.dispatch import observers
from hmops.core.primitive import Primitive, registry
from hmops.core.workers import default_workers
from hmops.diagnostics import _extras
from hmops.diagnostics._format import compact, encode_layout, encode_option, rank_folder
from hmops.diagnostics._layouts import forward_outputs, layouts_of
from hmops.diagnostics._summary import INPUT, KERNEL, fault_mask
from hmops.diagnostics._writer import Writer
from hmops.reference.precision import wide_dtype

_AUTOGRAD = ModuleTracker()  # never entered; its is_bw is torch's public way to ask whether backward is running


@contextmanager
def capture(
    folder: str | os.PathLike[str],
    *,
    ops: str | Collection[str] | None = None,
    direction: str | None = None,
    ranks: Collection[int] | None = None,
    wait: int = 0,
    active: int | None = None,
    nonfinite_only: bool = False,
    max_bytes: int = 1 << 30,
) -> Iterator["Recorder"]:
    """Record the inputs and outputs of every kernel call in this process, for `hmops inspect`.

    Args:
        folder: Each rank writes a subfolder of its own, and raises FileExistsError if that is already there.
        ops: Names or patterns with a *. An op's name covers its backward. By default every op.
        direction: "forward" or "backward". By default both.
        ranks: By default every rank.
        wait: How many steps to skip. `Recorder.step` ends a step.
        active: How many steps to record after those. By default all.
        nonfinite_only: Keep only calls with a NaN or an infinity that is neither padding nor a mask.
        max_bytes: For each rank. A call that would exceed it ends the recording with a warning, as a failed write does.

    Yields:
        A `Recorder`, whose `step` ends each training step.
    """
    settings = _Settings(_patterns(ops), direction, wait, active, bool(nonfinite_only), max_bytes)
    if ranks is not None and not isinstance(ranks, Collection):
        raise TypeError(f"capture: ranks is a {type(ranks).__name__}, expected a list of ranks or None")
    for wanted in ranks or ():
        check_count("capture: a rank", wanted, 0)
    _extras.safetensors()
    recorder, rank = Recorder(settings), _rank()
    if ranks is None or rank in ranks:
        recorder._begin(Path(folder).absolute() / rank_folder(rank), rank)
    try:
        yield recorder
    finally:
        recorder._close()


@dataclass(frozen=True)
class _Settings:
    ops: list[str] | None
    direction: str | None
    wait: int
    active: int | None
    nonfinite_only: bool
    max_bytes: int

    def __post_init__(self) -> None:
        if self.direction not in (None, "forward", "backward"):
            raise ValueError(f"capture: direction is {self.direction!r}, expected 'forward', 'backward' or None")
        check_count("capture: wait", self.wait, 0)
        check_count("capture: max_bytes", self.max_bytes, 1024)
        if self.active is not None:
            check_count("capture: active", self.active, 1)

    def covers_step(self, step: int) -> bool:
        return step >= self.wait and (self.active is None or step < self.wait + self.active)

    def covers_call(self, primitive: Primitive, direction: str) -> bool:
        named = self.ops is None or any(_matches(primitive, pattern) for pattern in self.ops)
        return named and self.direction in (None, direction)


class Recorder:
    """What `capture` yields."""

    def __init__(self, settings: _Settings) -> None:
        self._settings = settings
        self._writer: Writer | None = None
        self._step = self._index = 0
        self._occurrences: Counter[tuple[Primitive, str]] = Counter()
        self._before: dict[int, Tensor] = {}  # by thread: what a mutating op is about to change
        self._fed_by_inner_roundings: set[Primitive | None] = set()  # the derivatives of a forward that rounds inside
        self._observing = ExitStack()
        self._lock = threading.RLock()
        _recorders.add(self)

    def step(self) -> None:
        """End a training step. Call it outside compiled code."""
        with self._lock:
            self._step += 1
            self._occurrences.clear()
            self._follow_schedule()

    def _begin(self, folder: Path, rank: int) -> None:
        taken = False
        with self._never_raising():
            folder.parent.mkdir(parents=True, exist_ok=True)
            try:
                folder.mkdir()  # atomic, so of two processes that claim one rank only one goes on
            except FileExistsError:
                taken = True
            else:
                self._writer = Writer(folder, self._settings.max_bytes)
                self._writer.begin(rank, asdict(self._settings))
        if taken:
            raise FileExistsError(f"capture: {folder} exists, and a capture is never overwritten")
        self._follow_schedule()

    def _close(self) -> None:
        with self._lock:
            self._observing.close()
            self._end("complete")

    def _follow_schedule(self) -> None:
        """Outside the active steps nothing is attached, so that they cost nothing."""
        self._observing.close()
        if self._writer is not None and self._settings.covers_step(self._step):
            self._observing.enter_context(observers.observe(self._after_call, self._before_mutation))

    def _before_mutation(self, primitive: Primitive, target: Tensor) -> None:
        with self._lock, self._never_raising():
            if self._writer is not None and self._settings.covers_call(primitive, _direction(primitive)):
                self._before[threading.get_ident()] = target.detach().clone()

    def _after_call(self, call: observers.KernelCall) -> None:
        with self._lock, self._never_raising():
            if self._writer is None:
                return
            direction = _direction(call.primitive)
            if self._settings.covers_call(call.primitive, direction):
                self._record(call, direction)
            if call.kernel.rounds_inside:
                self._fed_by_inner_roundings |= {call.primitive.backward, call.primitive.jvp, call.primitive.hvp}
            self._index += 1
            self._occurrences[call.primitive, direction] += 1

    def _record(self, call: observers.KernelCall, direction: str) -> None:
        primitive = call.primitive
        args = dict(zip(primitive.names, call.args, strict=True))
        outputs = {name: out for name, out in zip(primitive.outputs, call.outputs, strict=True) if out is not None}
        if not primitive.outputs:
            target = primitive.anchor
            outputs[target], args[target] = args[target], self._before.pop(threading.get_ident())
        inputs = {name: arg for name, arg in args.items() if isinstance(arg, Tensor) and name not in primitive.unsaved}
        if self._settings.nonfinite_only and _surely_finite([*inputs.values(), *outputs.values()]):
            return
        input_layouts, output_layouts = layouts_of(primitive, args, outputs, call.batch_dims)
        sides = (INPUT, inputs, input_layouts), (KERNEL, outputs, output_layouts)
        if self._settings.nonfinite_only and not any(
            fault_mask(tensor, layouts[name], origin).any()
            for origin, tensors, layouts in sides
            for name, tensor in tensors.items()
        ):
            return
        device = args[primitive.anchor].device
        reads_such_results = primitive in self._fed_by_inner_roundings and any(
            name in inputs for name in forward_outputs(primitive)
        )
        entry = {
            "index": self._index,
            "step": self._step,
            "op": primitive.qualname,
            "direction": direction,
            "occurrence": self._occurrences[primitive, direction],
            "backend": call.backend,
            "kernel": call.kernel.name,
            "rounds_inside": call.kernel.rounds_inside or reads_such_results,
            "result_form": call.kernel.result_form is not None,
            "device": str(device),
            "workers": default_workers(device),
            "batch_dims": call.batch_dims,
            "options": {name: encode_option(arg) for name, arg in args.items() if name not in input_layouts},
            "inputs": {name: encode_layout(layout) for name, layout in input_layouts.items()},
            "outputs": {name: encode_layout(layout) for name, layout in output_layouts.items()},
        }
        stored = {f"inputs.{name}": t for name, t in inputs.items()} | {f"outputs.{k}": t for k, t in outputs.items()}
        if self._writer is not None and not self._writer.add(entry, stored):
            self._end("budget")
            _warn(f"{primitive.name} in step {self._step} would exceed max_bytes = {self._settings.max_bytes}")

    def _end(self, ending: str) -> None:
        if self._writer is not None:
            with suppress(OSError):  # the capture then reads as one that was killed
                self._writer.end(ending)
        self._writer = None

    @contextmanager
    def _never_raising(self) -> Iterator[None]:
        try:
            yield
        except Warning:  # ours, which the user's filter has made an error
            raise
        except Exception as error:  # a full disk, or no memory for a copy: training matters more
            self._end("error")
            _warn(f"{type(error).__name__}: {error}")


_recorders: weakref.WeakSet[Recorder] = weakref.WeakSet()


def _after_fork() -> None:
    """A forked data loader inherits the observer, and the lock too, perhaps held by a thread that it does not have."""
    for recorder in _recorders:
        recorder._lock, recorder._writer = threading.RLock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _warn(reason: str) -> None:
    warnings.warn(f"hmops.diagnostics.capture has stopped recording: {reason}", RuntimeWarning, stacklevel=2)


def _rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


def _direction(primitive: Primitive) -> str:
    """A backward may be made of forward primitives, which only their time of calling gives away."""
    return "backward" if primitive.kind in ("backward", "hvp") or _AUTOGRAD.is_bw else "forward"


def _matches(primitive: Primitive, pattern: str) -> bool:
    names = primitive.qualname, primitive.facts.part_of
    return any(fnmatchcase(name if "::" in pattern else name.partition("::")[2], pattern) for name in names)


def _patterns(ops: str | Collection[str] | None) -> list[str] | None:
    if ops is None:
        return None
    patterns = list(ops) if isinstance(ops, Collection) and not isinstance(ops, str) else [ops]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"capture: ops holds a {type(pattern).__name__}, expected names of ops")
        if not any(_matches(primitive, pattern) for primitive in registry.values()):
            known = sorted({primitive.facts.part_of.partition("::")[2] for primitive in registry.values()})
            raise ValueError(f"capture: ops holds {pattern!r}, expected a match for one of {', '.join(known)}")
    return patterns


def _surely_finite(tensors: Iterable[Tensor]) -> bool:
    """One pass over each tensor and one host sync. A sum that overflows only costs a closer look."""
    sums = [compact(t).sum(dtype=wide_dtype(t.dtype)) for t in tensors if t.is_floating_point()]
    return not sums or bool(torch.stack([total.isfinite() for total in sums]).all())
