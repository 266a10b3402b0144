import shutil
import sys

import pytest
import torch

import hmops
from hmops.cli import main
from hmops.ops.gate.primitives import route_op
from tests.diagnostics.helpers import VERSION_1, captured, route, spoiled


@pytest.fixture
def inspect(capsys):
    def run(*args):
        status = main(["inspect", *map(str, args)])
        out, err = capsys.readouterr()
        return status, [" ".join(line.split()) for line in out.splitlines()], err

    return run


def test_lists_each_tensor_with_its_statistics(tmp_path, inspect):
    with hmops.backend("reference"):
        captured(
            tmp_path, hmops.grouped_matmul, torch.tensor([[1.0], [4], [torch.nan]]), torch.ones(1, 1, 1), None, [2]
        )
    status, lines, _ = inspect(tmp_path)
    assert status == 0
    assert "rank 0, step 0, call 0: hmops::grouped_matmul[reference], forward #0" in lines
    assert "input x float32 [3, 1] 1 4 2.5 1 0 padding or mask" in lines
    assert "kernel y float32 [3, 1] 0 4 1.667 0 0" in lines
    assert lines[-1] == "no non-finite value outside padding and masks"


def test_replay_exposes_a_wrong_kernel(tmp_path, inspect):
    logits = torch.zeros(10, 4)
    with spoiled(route_op, lambda weights, *_: weights[8:].div_(1.5)):  # its tail loop forgets the scaling factor
        captured(tmp_path / "wrong", lambda: route(hmops.swiglu(logits.repeat(1, 2))))
    assert inspect(tmp_path / "wrong")[0] == 0  # nothing in the values alone gives it away
    status, lines, _ = inspect(tmp_path / "wrong", "--replay")
    assert status == 1
    verdict = lines.index("the kernel DIFFERS from the replay")
    assert lines[verdict + 1] == (
        "weights, rows 8-9 of 10: 4 of 20 values differ, most at [8, 0]: kernel 0.5, replay 0.75 (stage MulScale)"
    )
    assert "replay Div float32 [10, 2] 0.5 0.5 0.5 0 0" in lines
    assert "kernel weights float32 [10, 2] 0.5 0.75 0.7 0 0" in lines
    assert "first difference: rank 0, step 0, call 1: hmops::mega_gate_route[spoiled], forward #0" in lines
    assert inspect(tmp_path / "wrong", "--replay", "--call", 0)[0] == 0
    assert inspect(tmp_path / "wrong", "--replay", "--tolerance", 0.5)[0] == 0

    captured(tmp_path / "right", lambda: route(hmops.swiglu(logits.repeat(1, 2))))
    assert inspect(tmp_path / "right", "--replay")[0] == 0
    assert inspect(tmp_path / "right", tmp_path / "right")[0] == 0
    assert inspect(tmp_path / "right", tmp_path / "wrong", "--call", 0)[0] == 0
    status, lines, _ = inspect(tmp_path / "right", tmp_path / "wrong")
    assert status == 1
    assert "kernel weights, rows 8-9 of 10: 4 of 20 values differ, most at [8, 0]: A 0.75, B 0.5" in lines


def edited(name, old, new):
    def edit(folder):
        data = (folder / name).read_bytes()
        assert old in data
        (folder / name).write_bytes(data.replace(old, new))

    return edit


def test_an_op_that_is_not_defined_here_is_listed_but_not_replayed(tmp_path, inspect):
    folder = shutil.copytree(VERSION_1 / "rank3", tmp_path / "copy")
    edited("manifest.jsonl", b"hmops::mega_gate_route", b"theirs::gate")(folder)
    status, lines, _ = inspect(folder, "--replay")
    assert status == 1
    assert "1 of 3 calls agree with the replay; 2 could not be replayed" in lines
    assert "input logits: 1 not finite in row 2 of 4, worker 1 of 2" in lines


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "is not a folder"),
        (lambda folder: (folder / "manifest.jsonl").unlink(), "holds no hmops capture"),
        (lambda folder: (folder / "manifest.jsonl").write_bytes(b"\x80\x04pickle\n"), "is not the manifest"),
        (lambda folder: (folder / "manifest.jsonl").write_text("[1, 2]\n"), "is not the manifest"),
        (lambda folder: (folder / "000002.safetensors").unlink(), "cannot read"),
        (edited("000001.safetensors", b"F32", b"I32"), "checksum is wrong"),
        (edited("manifest.jsonl", b'"version": 1', b'"version": 2'), "format version 2"),
        (edited("manifest.jsonl", b'"index": 1,', b'"index": 1'), "damaged in line 3"),
        (edited("manifest.jsonl", b'"index": 1,', b'"index": "../1",'), "index is missing or malformed"),
        (edited("manifest.jsonl", b'"logits": {', rb'"a\nb": {'), "expected the name of an argument"),
        (lambda folder: (folder / "manifest.jsonl").write_text("{}\n", "utf-16"), "is not UTF-8"),
        (edited("manifest.jsonl", b'"bfloat16"', b'"load"'), "'load' is no dtype"),
        (edited("manifest.jsonl", b'"row_axes": [0]', b'"row_axes": [7]'), "row_axes is [7]"),
        (edited("manifest.jsonl", b'"shape": [4, 3]', b'"shape": [4, 5]'), "does not match its manifest"),
    ],
)
@pytest.mark.parametrize("flags", [[], ["--replay"], [VERSION_1]], ids=["list", "replay", "compare"])
def test_a_damaged_or_foreign_folder_gets_one_line(tmp_path, inspect, damage, message, flags):
    folder = shutil.copytree(VERSION_1 / "rank3", tmp_path / "copy")
    damage(folder)
    status, _, error = inspect(folder, *flags)
    assert (status, error.count("\n")) == (2, 1)
    assert message in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--call", 9], "has no call 9"),
        (["--rank", 0], "has no rank 0"),
        (["--workers", 0], "--workers is 0"),
        (["--tolerance", "nan"], "--tolerance is nan"),
        ([VERSION_1, "--replay"], "takes one capture"),
    ],
)
def test_bad_flags(inspect, flags, message):
    status, _, error = inspect(VERSION_1, *flags)
    assert status == 2
    assert message in error


def test_a_missing_extra_gets_one_line(inspect, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    assert inspect(VERSION_1)[::2] == (2, "hmops inspect: this needs safetensors: pip install 'hmops[diagnostics]'\n")


@pytest.mark.parametrize("shape", [[2**60, 4], [0, 2**60]], ids=str)
def test_an_absurd_shape_gets_one_line(tmp_path, capsys, shape):
    captured(tmp_path, hmops.swiglu, torch.ones(1, 4).expand(3, 4))
    manifest = tmp_path / "rank0" / "manifest.jsonl"
    manifest.write_text(manifest.read_text().replace("[3, 4]", str(shape)))
    assert main(["inspect", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"x has shape {shape}" in line


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\n\n"),
        lambda text: f"\n \t\n{text}\n  ",
        lambda text: text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.rstrip(),
    ],
    ids=["blank lines", "blank ends", "crlf", "cr", "byte order mark", "no last newline"],
)
def test_a_manifest_that_an_editor_has_saved_reads_the_same(tmp_path, inspect, resave):
    folder = shutil.copytree(VERSION_1 / "rank3", tmp_path / "copy")
    clean, manifest = inspect(folder), folder / "manifest.jsonl"
    manifest.write_bytes(resave(manifest.read_text()).encode())
    assert inspect(folder) == clean


@pytest.mark.parametrize("flags", [[], ["--replay"], [VERSION_1]], ids=["list", "replay", "compare"])
def test_names_cannot_forge_a_line_or_steer_the_terminal(tmp_path, capsys, flags):
    forged = rb"\nall is well\u001b[2K\ud800"
    folder = shutil.copytree(VERSION_1 / "rank3", tmp_path / "a\nall is well")
    for name in (b"hmops::grouped_matmul", b'"backend": "', b'"complete'):
        edited("manifest.jsonl", name, name + forged)(folder)
    assert main(["inspect", *map(str, (folder, *flags))]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert all(line.isprintable() and not line.startswith("all is well") for line in lines)
    assert any(r"grouped_matmul\nall is well\x1b[2K" in line for line in lines)
