"""Finding where a NaN or an infinity first appears."""

import os
from dataclasses import dataclass

from hmops.core.checks import check_count
from hmops.diagnostics._format import CaptureError
from hmops.diagnostics._reader import Call, Capture, as_capture
from hmops.diagnostics._replay import replay
from hmops.diagnostics._rows import Rows, listed
from hmops.diagnostics._summary import INPUT, KERNEL, REPLAY, Summary, fault_mask

_CAUSES = {
    "input": "It was already in the call's input: look at what ran before.",
    "op": "The inputs are finite, and the reference makes it too: look at their range.",
    "kernel": "The inputs are finite, and so are the replay's outputs: the kernel made it.",
    "unknown": "The inputs are finite, and there is no replay to tell the op from its kernel.",
}


@dataclass(frozen=True, repr=False)
class Finding:
    """The first call with a NaN or an infinity, and where that came from.

    Attributes:
        call: The call.
        cause: "input", "op", "kernel" or, if the call cannot be replayed, "unknown".
        evidence: The faulty inputs, the replay's first faulty stage, and the kernel's faulty outputs.
        num_workers: How many workers the rows are taken to be sharded over.
        replay_error: Why the call cannot be replayed, if it cannot.
    """

    call: Call
    cause: str
    evidence: tuple[Summary, ...]
    num_workers: int
    replay_error: str | None = None

    @property
    def stage(self) -> str | None:
        """The first stage with a fault. It comes from the replay, since a fused kernel shows no stages."""
        return next((summary.name for summary in self.evidence if summary.origin == REPLAY), None)

    @property
    def rows(self) -> Rows | None:
        """The faulty rows of the earliest value that has token rows."""
        return next((summary.rows for summary in self.evidence if summary.rows), None)

    @property
    def workers(self) -> tuple[int, ...]:
        """The workers that own those rows."""
        return self.rows.workers(self.num_workers) if self.rows else ()

    def __str__(self) -> str:
        labels = {INPUT: "input", REPLAY: "replay, stage", KERNEL: "kernel, output"}
        lines = [f"first non-finite value: {self.call}"]
        for s in self.evidence:
            workers = f", {listed('worker', s.rows.workers(self.num_workers))} of {self.num_workers}" if s.rows else ""
            place = f" in {s.rows}" if s.rows else ""
            lines.append(f"  {labels[s.origin]} {s.name}: {s.faults} not finite{place}{workers}")
        return "\n".join([*lines, *(f"  {line}" for line in (_CAUSES[self.cause], self.replay_error) if line)])

    def __repr__(self) -> str:
        return f"<Finding in {self.call}>"


def first_nonfinite(capture: Capture | str | os.PathLike[str], *, num_workers: int | None = None) -> Finding | None:
    """The earliest call with a NaN or an infinity that is neither padding nor a mask, or None.

    Args:
        capture: A capture, or its folder.
        num_workers: How many workers to shard the rows over, in naming their owners. By default the captured device's.
    """
    if num_workers is not None:
        check_count("first_nonfinite: num_workers", num_workers, 1)
    for call in as_capture(capture).calls:
        if faulty := [summary for summary in call.summaries() if summary.faults]:
            return _explain(call, faulty, num_workers or call.workers)
    return None


def _explain(call: Call, faulty: list[Summary], num_workers: int) -> Finding:
    inputs, outputs = ([summary for summary in faulty if summary.origin == origin] for origin in (INPUT, KERNEL))
    try:
        replayed = replay(call)
    except CaptureError as error:
        return Finding(call, "input" if inputs else "unknown", tuple(faulty), num_workers, str(error))
    reproduced = any(fault_mask(t, call.outputs[name], REPLAY).any() for name, t in replayed.outputs.items())
    cause = "input" if inputs else "op" if reproduced else "kernel"
    stages = [stage for stage in replayed.stages if stage.faults and cause != "kernel"]
    return Finding(call, cause, (*inputs, *stages[:1], *outputs), num_workers)
