import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hmops
from hmops import diagnostics
from hmops.core.dispatch import observers
from tests.diagnostics.helpers import captured, fused_matmul_step, route


def step():
    x, weight = torch.randn(5, 4, requires_grad=True), torch.randn(2, 4, 6, requires_grad=True)
    hmops.swiglu(hmops.grouped_matmul(x, weight, None, [2, 5])).sum().backward()


def names(capture):
    return [f"{call.op.removeprefix('hmops::')} {call.direction}" for call in capture.calls]


def test_holds_the_exact_inputs_and_outputs(tmp_path):
    logits = torch.randn(6, 5, dtype=torch.bfloat16).T
    with diagnostics.capture(tmp_path), hmops.backend("reference"):
        weights, indices = route(logits)
    (call,) = diagnostics.load(tmp_path).calls
    inputs, outputs = call.tensors()
    torch.testing.assert_close(inputs["logits"], logits, rtol=0, atol=0)
    assert torch.equal(outputs["weights"], weights)
    assert torch.equal(outputs["indices"], indices)
    assert (call.backend, call.inputs["logits"].strides) == ("reference", (1, 5))
    assert (call.options["top_k"], call.options["vision_bias"]) == (2, None)


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"direction": "forward"}, ["grouped_matmul forward", "swiglu forward"]),
        (
            {"direction": "backward"},
            ["swiglu_backward backward", "grouped_matmul backward", "grouped_matmul_outer backward"],
        ),
        ({"ops": "swiglu"}, ["swiglu forward", "swiglu_backward backward"]),
        ({"ops": ["hmops::*_outer", "mhc_pre"]}, ["grouped_matmul_outer backward"]),
        (
            {"ops": "grouped_matmul", "direction": "backward"},
            ["grouped_matmul backward", "grouped_matmul_outer backward"],
        ),
    ],
)
def test_filters(tmp_path, filters, expected):
    assert names(captured(tmp_path, step, **filters)) == expected


def test_schedule_attaches_nothing_outside_its_active_steps(tmp_path):
    attached = []
    with diagnostics.capture(tmp_path, wait=2, active=2) as recorder:
        for _ in range(5):
            attached.append(bool(observers.active or observers.before_mutation))
            hmops.swiglu(hmops.swiglu(torch.ones(1, 4)))
            recorder.step()
    assert attached == [False, False, True, True, False]
    assert [(c.step, c.occurrence) for c in diagnostics.load(tmp_path).calls] == [(2, 0), (2, 1), (3, 0), (3, 1)]


def test_an_exception_ends_the_capture_and_passes_on(tmp_path):
    with pytest.raises(ValueError, match="top_k"):
        captured(tmp_path, lambda: (step(), route(torch.ones(1, 1))))
    assert not observers.active
    assert len(diagnostics.load(tmp_path).calls) == 5


def test_nonfinite_only_keeps_faults_alone(tmp_path):
    padded = torch.ones(4, 2).index_fill(0, torch.tensor(3), torch.nan)
    with diagnostics.capture(tmp_path, nonfinite_only=True):
        hmops.swiglu(torch.ones(2, 2))
        hmops.swiglu(torch.full((8, 2), -3e38))  # finite, though its sum is not
        hmops.grouped_matmul(padded, torch.ones(1, 2, 2), None, [3])
        hmops.swiglu(padded)
    assert [(call.index, call.occurrence) for call in diagnostics.load(tmp_path).calls] == [(3, 2)]


def test_vmap_stores_a_shared_weight_once(tmp_path):
    x, weight = torch.randn(16, 3, 32), torch.randn(2, 32, 32)

    def loss(weight, x):
        return hmops.grouped_matmul(x, weight, None, [1, 3]).square().sum()

    with diagnostics.capture(tmp_path):
        gradients = torch.vmap(torch.func.grad(loss), (None, 0))(weight, x)
    forward, backward = diagnostics.load(tmp_path).calls
    assert (forward.batch_dims, backward.direction) == (1, "backward")
    assert torch.equal(forward.tensors()[0]["weight"], weight.expand(16, -1, -1, -1))
    assert forward.file.stat().st_size < 3 * weight.nbytes
    assert torch.equal(backward.tensors()[1]["y"], gradients)


def test_stand_ins_for_unsaved_inputs_are_not_stored(tmp_path):
    logits = torch.randn(3, 4, requires_grad=True)
    (call,) = captured(tmp_path, lambda: route(logits)[0][:, 0].sum().backward(), direction="backward").calls
    assert "logits" not in call.tensors()[0]
    assert (call.inputs["logits"].stored, call.inputs["logits"].shape) == (False, (3, 4))


def test_main_grad_is_held_before_and_after(tmp_path):
    capture = captured(tmp_path, fused_matmul_step, torch.full((2, 3, 4), 10.0), torch.ones(5, 3), ops="*accumulate_")
    inputs, outputs = capture.calls[0].tensors()
    assert inputs["main_grad"][:, 0, 0].tolist() == [10, 10]
    assert outputs["main_grad"][:, 0, 0].tolist() == [12, 13]
    assert diagnostics.replay(capture.calls[0]).agrees


def test_budget_stops_recording_but_not_training(tmp_path):
    with pytest.warns(RuntimeWarning, match="max_bytes = 5000") as warned:
        capture = captured(tmp_path, lambda: [step() for _ in range(5)], max_bytes=5000)
    assert sum("max_bytes" in str(warning.message) for warning in warned) == 1
    assert capture.endings == {0: "budget"}
    assert 3500 < sum(file.stat().st_size for file in tmp_path.glob("*/*")) <= 5000


def test_a_full_disk_warns_and_leaves_what_was_written(tmp_path, monkeypatch):
    write_bytes = Path.write_bytes

    def fill_up(path, data):
        if path.name != "000002.safetensors":
            return write_bytes(path, data)
        write_bytes(path, data[:10])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.warns(RuntimeWarning, match="No space left"):
        capture = captured(tmp_path, step)
    assert (len(capture.calls), capture.endings) == (2, {0: "error"})
    assert len(list(tmp_path.glob("*/*.safetensors"))) == 2


def test_a_folder_that_cannot_be_made_only_warns(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(RuntimeWarning, match="stopped recording"), diagnostics.capture(tmp_path / "file") as recorder:
        recorder.step()


def test_ranks_share_a_folder_and_nothing_is_overwritten(tmp_path, monkeypatch):
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        capture = captured(tmp_path, hmops.swiglu, torch.full((1, 2), float(rank)), ranks=[0, 2])
    assert [(call.rank, call.tensors()[0]["x"][0, 0]) for call in capture.calls] == [(0, 0), (2, 2)]
    before = {file: file.read_bytes() for file in tmp_path.glob("*/*")}
    with pytest.raises(FileExistsError, match="never overwritten"):
        captured(tmp_path, step)
    assert before == {file: file.read_bytes() for file in tmp_path.glob("*/*")}


def test_the_process_groups_rank_comes_before_the_environments(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 5)
    assert captured(tmp_path, step).endings == {5: "complete"}


def test_a_killed_run_is_readable(tmp_path):
    program = f"""
import os, signal, torch, hmops.diagnostics
with hmops.diagnostics.capture({str(tmp_path)!r}):
    hmops.swiglu(torch.ones(3, 2))
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    with open(tmp_path / "rank0" / "manifest.jsonl", "a") as manifest:
        manifest.write('{"index": 1, "st')  # as if the kill had come during a write
    capture = diagnostics.load(tmp_path)
    assert "1 call, killed or still running" in str(capture)
    assert capture.calls[0].tensors()[1]["y"].shape == (3, 1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ops": "mega_gat"}, ValueError, "ops holds 'mega_gat', expected a match for one of .*mega_gate"),
        ({"ops": hmops.swiglu}, TypeError, "ops holds a function"),
        ({"direction": "both"}, ValueError, "direction is 'both'"),
        ({"ranks": 0}, TypeError, "ranks is a int"),
        ({"ranks": ["0"]}, TypeError, "a rank is a str"),
        ({"wait": -1}, ValueError, "wait is -1"),
        ({"active": 0}, ValueError, "active is 0"),
        ({"max_bytes": 1e9}, TypeError, "max_bytes is a float"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        captured(tmp_path, step, **options)
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"needs safetensors: pip install 'hmops\[diagnostics\]'"):
        captured(tmp_path, step)
    with pytest.raises(ImportError, match=r"needs matplotlib: pip install 'hmops\[plot\]'"):
        diagnostics.plot_pipeline(diagnostics.pipeline("swiglu"))
