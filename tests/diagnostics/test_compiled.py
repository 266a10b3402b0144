"""One training step, compiled whole by Inductor, as the capture, the command and the profiler see it."""

import re

import pytest
import torch

import hmops
from hmops import diagnostics
from hmops.cli import main

TOKENS, WIDTH = 24, 8


def loss_of(x, phi, router, experts, gain, plan):
    y, h_post, h_res, residual = hmops.mhc_pre(x, phi, torch.ones(3), torch.zeros(8), 2)
    _, weights, indices = hmops.mega_gate(y * gain, router, torch.zeros(4), plan, top_k=2, routed_scaling_factor=1.0)
    mixed = hmops.moe_experts(y, indices, weights, experts, experts[..., :WIDTH])
    return hmops.mhc_post(mixed, residual, h_post, h_res, 2).square().mean()


@pytest.fixture(scope="module")
def step():
    generator = torch.Generator().manual_seed(0)
    shapes = (TOKENS, 2 * WIDTH), (8, 2 * WIDTH), (4, WIDTH), (4, WIDTH, 2 * WIDTH)
    x, *parameters = (0.3 * torch.randn(shape, generator=generator) for shape in shapes)
    compiled, plan = torch.compile(loss_of, fullgraph=True), hmops.build_mega_gate_plan("cpu", num_workers=4)

    def run(nan_in=None, function=compiled):
        gain = torch.ones(TOKENS, 1)
        if nan_in is not None:
            gain[nan_in] = torch.nan
        function(x, *(parameter.requires_grad_() for parameter in parameters), gain, plan).backward()

    run()
    with torch.compiler.set_stance("fail_on_recompile"):  # neither a capture nor the profiler changes the graph
        yield run


@pytest.mark.parametrize("nonfinite_only", [False, True])
def test_a_nan_planted_in_one_token_is_traced_to_its_op_and_row(step, tmp_path, capsys, nonfinite_only):
    with diagnostics.capture(tmp_path, nonfinite_only=nonfinite_only) as recorder:
        for nan_in in None, None, 13:
            step(nan_in)
            recorder.step()
    assert main(["inspect", str(tmp_path), "--workers", "4"]) == 1
    verdict = capsys.readouterr().out.partition("first non-finite value: ")[2].splitlines()
    assert re.fullmatch(r"rank 0, step 2, call \d+: hmops::mega_gate\[\w+\], forward #0", verdict[0])
    assert verdict[1:3] == [
        "  input hidden_states: 8 not finite in row 13 of 24, worker 2 of 4",
        "  replay, stage Project: 4 not finite in row 13 of 24, worker 2 of 4",
    ]


def test_the_same_calls_are_captured_compiled_and_eager(step, tmp_path):
    seen = []
    for name, options in ("compiled", {}), ("eager", {"function": loss_of}):
        with diagnostics.capture(tmp_path / name):
            step(**options)
        seen.append(sorted((call.op, call.direction) for call in diagnostics.load(tmp_path / name).calls))
    assert seen[0] == seen[1]
    assert seen[0].count(("hmops::grouped_matmul", "backward")) == 2


@pytest.mark.parametrize("options", [{}, {"function": loss_of}], ids=["compiled", "eager"])
def test_every_kernel_call_is_in_the_profile_with_its_backend(step, tmp_path, options):
    with torch.profiler.profile() as profile, diagnostics.capture(tmp_path):
        step(**options)
    ranges = [event.name for event in profile.events() if re.fullmatch(r"hmops::\w+\[\w+\]", event.name)]
    assert sorted(ranges) == sorted(f"{call.op}[{call.backend}]" for call in diagnostics.load(tmp_path).calls)
    assert any(name.startswith("hmops::mega_gate_backward[") for name in ranges)
