"""The comparisons: which cases, measured how, against which goal."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import grad, jvp, vmap

from hmops.bench.case import Builder, Case, Program, Workloads
from hmops.bench.examples import workloads_of
from hmops.bench.measure import (
    MIB,
    can_measure_peak,
    median_seconds,
    peak_growth,
    relative_error,
    saved_bytes,
    training_step,
)
from hmops.core.define import ops_with_examples
from hmops.core.signature import as_tuple
from hmops.families import modules_named

SAMPLES = 32
WRONG = 2e-2  # a relative error that bfloat16 does not explain


class Setting(NamedTuple):
    device: torch.device
    rounds: int

    def build(self, builder: Builder, *args: Any) -> Case:
        torch.manual_seed(0)
        with self.device:
            return builder(*args)


@dataclass
class Result:
    """`value` should reach `goal`, or stay within it in a suite where lower is better."""

    value: float
    goal: float | None = None
    error: float | None = None
    details: dict[str, float] = field(default_factory=dict)


class Suite(NamedTuple):
    measures: str
    cases: dict[str, Callable[[Setting], Result | None]]
    higher_is_better: bool = True

    def verdict(self, result: Result) -> str:
        if result.error is not None and not result.error < WRONG:
            return "WRONG"
        if result.goal is None:
            return ""
        return (
            "ok" if (result.value >= result.goal if self.higher_is_better else result.value <= result.goal) else "short"
        )


def _race(contenders: dict[str, Callable[[], Any]], setting: Setting, goal: float) -> Result:
    """The fastest baseline's time over ours. Goals above 1 were set for the CPU alone."""
    goal = goal if setting.device.type == "cpu" else 1
    error = relative_error(contenders["hmops"](), contenders["eager"]())
    seconds = median_seconds(contenders, setting.device, setting.rounds)
    fastest = min(time for name, time in seconds.items() if name != "hmops")
    return Result(fastest / seconds["hmops"], goal, error, {f"{name} ms": 1e3 * time for name, time in seconds.items()})


def _speed(builder: Builder, goal: float, setting: Setting, compile_ours: bool = False) -> Result:
    case = setting.build(builder)
    torch.compiler.reset()  # the cases share code objects, and would use up its recompile limit
    ours = torch.compile(case.ours, fullgraph=True) if compile_ours else case.ours
    steps = {name: training_step(program, case.inputs) for name, program in {"hmops": ours, **case.baselines()}.items()}
    return _race(steps, setting, goal)


def _saved(builder: Builder, setting: Setting) -> Result | None:
    case = setting.build(builder)
    if not case.inputs:
        return None
    ours, eager = saved_bytes(case.ours, case.inputs), saved_bytes(case.eager, case.inputs)
    return Result(eager / ours, details={"hmops MiB": ours / MIB, "eager MiB": eager / MIB})


@functools.cache
def _empty_op() -> Program:
    def empty(x: Tensor) -> Tensor:
        return x.new_empty(0)

    return torch.library.custom_op("hmops_bench::empty", empty, mutates_args=())


def _small(builder: Builder, setting: Setting) -> Result:
    case = setting.build(builder, 1)
    with torch.inference_mode():
        calls = {"hmops": lambda: [case.ours(*case.inputs)], "eager": lambda: [case.eager(*case.inputs)]}
        result = _race(calls, setting, 1)
        empty = median_seconds({"": partial(_empty_op(), case.inputs[0])}, setting.device, setting.rounds)[""]
    result.details["empty op ms"] = 1e3 * empty
    result.goal = min(1, result.details["eager ms"] / (4e3 * empty))  # four empty calls are always allowed
    return result


def _per_sample(builder: Builder, setting: Setting) -> Result:
    case = setting.build(builder)
    tokens = [torch.stack([x.roll(i, 0) for i in range(SAMPLES)]) for x in case.inputs[: case.per_token]]
    shared = case.inputs[case.per_token :]

    def gradients(program: Program) -> Callable[[], Any]:
        loss = grad(lambda *inputs: program(*inputs).float().square().sum(), tuple(range(len(case.inputs))))
        return partial(vmap(loss, (0,) * len(tokens) + (None,) * len(shared)), *tokens, *shared)

    return _race({"hmops": gradients(case.ours), "eager": gradients(case.eager)}, setting, 1)


def _tangent(builder: Builder, goal: float, setting: Setting, *, of_gradient: bool, compiled: bool) -> Result:
    case = setting.build(builder)
    primals, tangents = tuple(case.inputs), tuple(map(torch.randn_like, case.inputs))

    def with_tangents(program: Program) -> Callable[[], Any]:
        gradient = grad(lambda *inputs: program(*inputs).sin().sum(), tuple(range(len(primals))))
        return lambda: as_tuple(jvp(gradient if of_gradient else program, primals, tangents)[1])

    contenders = {"hmops": with_tangents(case.ours), "eager": with_tangents(case.eager)}
    if compiled:
        torch.compiler.reset()
        whole = partial(torch.compile, fullgraph=True, dynamic=False)
        contenders |= {"hmops": whole(contenders["hmops"]), "compiled": whole(contenders["eager"])}
    return _race(contenders, setting, goal if compiled else 1)


def _threads(builder: Builder, setting: Setting) -> Result | None:
    threads = torch.get_num_threads()
    if setting.device.type != "cpu" or threads < 2:
        return None
    case = setting.build(builder)
    step = training_step(case.ours, case.inputs)

    def on(count: int) -> None:
        torch.set_num_threads(count)
        step()

    try:
        seconds = median_seconds({"1": partial(on, 1), "2": partial(on, 2)}, setting.device, setting.rounds)
    finally:
        torch.set_num_threads(threads)
    return Result(seconds["1"] / seconds["2"], 1.7, details={f"{n} thread ms": 1e3 * t for n, t in seconds.items()})


def _growth(builder: Builder, tokens: int, work: int, setting: Setting) -> Result:
    built = {str(count): setting.build(builder, count) for count in (tokens, 10 * tokens)}
    steps = {count: training_step(case.ours, case.inputs) for count, case in built.items()}
    seconds = median_seconds(steps, setting.device, setting.rounds)
    few, many = seconds.values()
    return Result(many / few, work, details={f"{count} tokens ms": 1e3 * time for count, time in seconds.items()})


def _memory_growth(builder: Builder, tokens: int, setting: Setting) -> Result | None:
    if not can_measure_peak(setting.device):
        return None
    peaks = {count: peak_growth(builder, count, setting.device) / MIB for count in (tokens, 10 * tokens)}
    few, many = peaks.values()
    return Result(many / max(few, 1), 10, details={f"{count} tokens MiB": peak for count, peak in peaks.items()})


def _peak(builder: Builder, tokens: int, most: int, backend: str, setting: Setting) -> Result | None:
    if not can_measure_peak(setting.device):
        return None
    return Result(peak_growth(builder, tokens, setting.device, backend) / MIB, most, details={"tokens": tokens})


def suites() -> dict[str, Suite]:
    found = {
        "speed": Suite("forward + backward: the fastest baseline's time over hmops'", {}),
        "shapes": Suite("the same, on other shapes", {}),
        "small": Suite("one token, forward, inference mode: eager's time over hmops'", {}),
        "vmap": Suite(f"vmap(grad) over {SAMPLES} samples: eager's time over hmops'", {}),
        "jvp": Suite("forward mode: the fastest baseline's time over hmops'", {}),
        "hvp": Suite("jvp(grad): the fastest baseline's time over hmops'", {}),
        "threads": Suite("one thread's time over two's", {}),
        "saved": Suite("bytes saved for backward: eager's over hmops'", {}),
        "growth": Suite("growth of time, and of peak memory, at ten times the tokens", {}, higher_is_better=False),
        "peak": Suite("MiB that a step on a long sequence adds to the peak", {}, higher_is_better=False),
    }
    built_in = [module.WORKLOADS for module in modules_named("workloads")]
    for workloads in (*built_in, *map(workloads_of, ops_with_examples())):
        for suite, name, measure in _measurements(workloads):
            found[suite].cases[name] = measure
    return found


def _measurements(workloads: Workloads) -> Iterator[tuple[str, str, Callable[[Setting], Result | None]]]:
    for name, (builder, goal) in workloads.speed.items():
        yield "speed", name, partial(_speed, builder, goal)
        if name in workloads.also_compiled:
            yield "speed", f"{name}_compiled", partial(_speed, builder, goal, compile_ours=True)
        yield "threads", name, partial(_threads, builder)
        yield "saved", name, partial(_saved, builder)
    yield from (("shapes", name, partial(_speed, builder, 1)) for name, builder in workloads.shapes.items())
    yield from (("small", builder.__name__, partial(_small, builder)) for builder in workloads.small)
    yield from (("vmap", name, partial(_per_sample, builder)) for name, builder in workloads.vmap.items())
    for name, (builder, *goals) in workloads.tangents.items():
        for suite, goal in zip(("jvp", "hvp"), goals, strict=True):
            measure = partial(_tangent, builder, goal, of_gradient=suite == "hvp")
            yield suite, name, partial(measure, compiled=False)
            yield suite, f"{name}_compiled", partial(measure, compiled=True)
    for name, (builder, tokens, work) in workloads.growth.items():
        yield "growth", f"{name}_time", partial(_growth, builder, tokens, work)
        yield "growth", f"{name}_memory", partial(_memory_growth, builder, tokens)
    for name, setup in workloads.peak.items():
        yield "peak", name, partial(_peak, *setup, "auto")
        yield "peak", f"{name}_reference", partial(_peak, *setup, "reference")


def select(names: list[str]) -> Iterator[tuple[str, str]]:
    """Each name is a suite or suite.case, or the only one is "all"."""
    known = suites()
    for name in list(known) if names == ["all"] else names:
        suite, _, case = name.partition(".")
        if suite not in known:
            raise ValueError(f"unknown suite {suite!r}, expected one of {', '.join(known)}")
        if case and case not in known[suite].cases:
            raise ValueError(f"unknown case {case!r}, expected one of {', '.join(known[suite].cases)}")
        yield from ((suite, each) for each in ([case] if case else known[suite].cases))
