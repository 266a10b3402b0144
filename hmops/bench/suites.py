"""The comparisons: which cases, measured how, against which goal."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import grad, vmap

from hmops.bench import cases
from hmops.bench.cases import Case, Program
from hmops.bench.measure import (
    MIB,
    can_measure_peak,
    median_seconds,
    peak_growth,
    relative_error,
    saved_bytes,
    training_step,
)

Builder = Callable[..., Case]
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
    """The fastest baseline's time over ours."""
    error = relative_error(contenders["hmops"](), contenders["eager"]())
    seconds = median_seconds(contenders, setting.device, setting.rounds)
    fastest = min(time for name, time in seconds.items() if name != "hmops")
    return Result(fastest / seconds["hmops"], goal, error, {f"{name} ms": 1e3 * time for name, time in seconds.items()})


def _speed(builder: Builder, goal: float, setting: Setting, compile_ours: bool = False) -> Result:
    case = setting.build(builder)
    torch.compiler.reset()  # the cases share code objects, and would use up its recompile limit
    ours = torch.compile(case.ours, fullgraph=True) if compile_ours else case.ours
    steps = {name: training_step(program, case.inputs) for name, program in {"hmops": ours, **case.baselines()}.items()}
    return _race(steps, setting, goal if setting.device.type == "cpu" else 1)


def _saved(builder: Builder, setting: Setting) -> Result:
    case = setting.build(builder)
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


def _peak(backend: str, setting: Setting) -> Result | None:
    if not can_measure_peak(setting.device):
        return None
    return Result(peak_growth(cases.long_dsa, 16384, setting.device, backend) / MIB, 128)


# The goals are for two AVX2 cores.
_HEADLINE: dict[str, tuple[Builder, float]] = {
    "route": (cases.route, 6),
    "gate": (cases.gate, 2.2),
    "sinkhorn": (cases.sinkhorn, 15),
    "mhc_bf16": (cases.mhc, 2.5),
    "mhc_fp32": (partial(cases.mhc, dtype=torch.float32), 2),
    "gmm_fp32": (partial(cases.gmm, dtype=torch.float32), 1.05),
    "gmm_bf16": (cases.gmm, 1.45),
    "gmm_thin": (partial(cases.gmm, 512, 64), 3.5),
    "dsa": (cases.dsa, 1.7),
}
_OTHER_SHAPES: dict[str, Builder] = {
    "route_256_top8": partial(cases.route, experts=256, top_k=8),
    "gate_odd": partial(cases.gate, 2047, 3001, 250, 8),
    "mhc_2_streams": partial(cases.mhc, streams=2),
    "mhc_8_streams": partial(cases.mhc, 512, 8, 2048),
    "mhc_odd": partial(cases.mhc, 1021, 4, 3001),
    "gmm_odd": partial(cases.gmm, 4093, 31, (1001, 499)),
    "gmm_transposed": partial(cases.gmm, transposed=True),
    "dsa_64_documents": partial(cases.dsa, 4096, 64),
}
_ONE_TOKEN = (
    cases.route,
    cases.gate,
    cases.sinkhorn,
    cases.mhc_pre,
    cases.mhc_post,
    cases.mhc_head,
    cases.permute,
    cases.unpermute,
    cases.swiglu,
    cases.gmm,
    cases.dsa_lse,
    cases.dsa,
)
_ONE_SAMPLE: dict[str, Builder] = {
    "gate": partial(cases.gate, 64, 512, 64),
    "mhc": partial(cases.mhc, 64, 4, 256),
    "gmm": partial(cases.gmm, 128, 8, (256, 128)),
    "dsa": partial(cases.dsa, 128, 1, 4, 32),
    "unpermute": partial(cases.unpermute, 64, 512),
    "gate_short": partial(cases.gate, 4, 128, 16, 2),
    "mhc_short": partial(cases.mhc, 4, 4, 32),
    "gmm_short": partial(cases.gmm, 8, 4, (32, 32)),
    "dsa_short": partial(cases.dsa, 8, 1, 2, 16),
}
# The smaller token count, and how many times the work grows at ten times that.
_GROWING: dict[str, tuple[Builder, int, int]] = {
    "route": (cases.route, 32768, 10),
    "gate": (cases.gate, 2048, 10),
    "sinkhorn": (cases.sinkhorn, 131072, 10),
    "mhc": (cases.mhc, 1024, 10),
    "gmm": (cases.gmm, 4096, 10),
    "dsa": (cases.long_dsa, 1024, 100),
}

SUITES = {
    "speed": Suite(
        "forward + backward: the fastest baseline's time over hmops'",
        {name: partial(_speed, builder, goal) for name, (builder, goal) in _HEADLINE.items()}
        | {"gate_compiled": partial(_speed, cases.gate, 2.2, compile_ours=True)},
    ),
    "shapes": Suite(
        "the same, on other shapes", {name: partial(_speed, builder, 1) for name, builder in _OTHER_SHAPES.items()}
    ),
    "small": Suite(
        "one token, forward, inference mode: eager's time over hmops'",
        {builder.__name__: partial(_small, builder) for builder in _ONE_TOKEN},
    ),
    "vmap": Suite(
        f"vmap(grad) over {SAMPLES} samples: eager's time over hmops'",
        {name: partial(_per_sample, builder) for name, builder in _ONE_SAMPLE.items()},
    ),
    "threads": Suite(
        "one thread's time over two's", {name: partial(_threads, builder) for name, (builder, _) in _HEADLINE.items()}
    ),
    "saved": Suite(
        "bytes saved for backward: eager's over hmops'",
        {name: partial(_saved, builder) for name, (builder, _) in _HEADLINE.items()},
    ),
    "growth": Suite(
        "growth of time, and of peak memory, at ten times the tokens",
        {f"{name}_time": partial(_growth, *setup) for name, setup in _GROWING.items()}
        | {f"{name}_memory": partial(_memory_growth, *setup[:2]) for name, setup in _GROWING.items()},
        higher_is_better=False,
    ),
    "peak": Suite(
        "MiB that the indexer loss adds to the peak at 16,384 tokens",
        {"dsa": partial(_peak, "auto"), "dsa_reference": partial(_peak, "reference")},
        higher_is_better=False,
    ),
}


def select(names: list[str]) -> Iterator[tuple[str, str]]:
    """Each name is a suite, or suite.case."""
    for name in names:
        suite, _, case = name.partition(".")
        if suite not in SUITES:
            raise ValueError(f"unknown suite {suite!r}, expected one of {', '.join(SUITES)}")
        if case and case not in SUITES[suite].cases:
            raise ValueError(f"unknown case {case!r}, expected one of {', '.join(SUITES[suite].cases)}")
        yield from ((suite, each) for each in ([case] if case else SUITES[suite].cases))
