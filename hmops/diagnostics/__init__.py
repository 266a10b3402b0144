"""A look inside fused ops: record their calls, find the first NaN, and replay a call stage by stage."""

from hmops.diagnostics._compare import CallPair, Comparison, compare
from hmops.diagnostics._difference import Difference
from hmops.diagnostics._format import CaptureError, Layout
from hmops.diagnostics._nonfinite import Finding, first_nonfinite
from hmops.diagnostics._pipelines import pipeline
from hmops.diagnostics._plot import plot_pipeline
from hmops.diagnostics._reader import Call, Capture, load
from hmops.diagnostics._recorder import Recorder, capture
from hmops.diagnostics._replay import Replay, replay
from hmops.diagnostics._rows import Rows
from hmops.diagnostics._summary import Summary
from hmops.ops.pipeline import Pipeline, Stage
from hmops.reference.stages import stage

__all__ = [
    "Call",
    "CallPair",
    "Capture",
    "CaptureError",
    "Comparison",
    "Difference",
    "Finding",
    "Layout",
    "Pipeline",
    "Recorder",
    "Replay",
    "Rows",
    "Stage",
    "Summary",
    "capture",
    "compare",
    "first_nonfinite",
    "load",
    "pipeline",
    "plot_pipeline",
    "replay",
    "stage",
]
