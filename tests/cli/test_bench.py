import json

import pytest
import torch

import hmops
from hmops.bench.measure import MIB, peak_growth, saved_bytes
from hmops.cli import main
from hmops.ops.dsa.workloads import long_dsa, long_sparse
from hmops.ops.gate.workloads import route
from hmops.ops.mhc.workloads import mhc


def test_table_json_and_chart(tmp_path, capsys):
    names = ["small.route", "vmap.dsa", "saved.sinkhorn", "jvp.route", "hvp.route"]
    files = ["--json", str(tmp_path / "out.json"), "--chart", str(tmp_path / "out.svg")]
    assert main(["bench", *names, "--rounds", "1", *files]) == 0
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [f"{row['suite']}.{row['case']}" for row in results] == names
    assert results[2]["details"]["hmops MiB"] == 1
    assert "[3/5] saved.sinkhorn" in capsys.readouterr().err
    assert "vmap.dsa" in (tmp_path / "out.svg").read_text()


def test_a_wrong_result_fails_the_run(monkeypatch, capsys):
    monkeypatch.setattr(hmops, "sinkhorn", lambda logits: logits.softmax(-1))
    assert main(["bench", "small.sinkhorn", "--rounds", "1"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments",
    [["fast"], ["speed.fast"], ["--device", "abacus"], ["--rounds", "0"], ["--json", "no/such/folder.json"]],
)
def test_bad_options_get_one_line(arguments, capsys):
    assert main(["bench", *arguments]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_route_saves_only_the_selected_slots():
    case = route(tokens=100, experts=384, top_k=6)
    assert 100 * 6 * (4 + 8) <= saved_bytes(case.ours, case.inputs) <= 100 * 6 * (4 + 8) + 16


def test_mhc_saves_nothing_stream_sized_but_its_inputs():
    case = mhc(tokens=64, width=2048)
    block_output = case.inputs[0].nbytes // 4
    assert saved_bytes(case.ours, case.inputs) < sum(t.nbytes for t in case.inputs) + 1.1 * block_output


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_indexer_loss_holds_no_square_array(backend):
    tokens = 6144
    assert peak_growth(long_dsa, tokens, torch.device("cpu"), backend) < 128 * MIB < 4 * tokens**2


@pytest.mark.parametrize(("backend", "tokens", "most"), [("cpu", 32768, 384), ("reference", 4096, 192)])
def test_the_sparse_stage_holds_no_gathered_keys(backend, tokens, most):
    gathered = 4 * tokens * (256 + 128) * 32
    assert peak_growth(long_sparse, tokens, torch.device("cpu"), backend) < most * MIB <= gathered
