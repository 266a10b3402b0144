"""version1/ was written by hmops 0.1.0. Never regenerate it: it stands for the captures that users have kept."""

import json

import torch

import hmops
from hmops import diagnostics
from tests.diagnostics.helpers import VERSION_1, captured


def test_a_version_1_capture_opens():
    capture = diagnostics.load(VERSION_1)
    matmul, forward, backward = capture.calls
    assert capture.endings == {3: "complete"}
    assert (matmul.op, matmul.step, matmul.batch_dims) == ("hmops::grouped_matmul", 0, 1)
    assert matmul.inputs["x"].padding == ((2, 3), (5, 6))
    inputs, outputs = matmul.tensors()
    assert torch.equal(inputs["weight"], torch.ones(2, 1, 2, 1, dtype=torch.bfloat16))
    assert outputs["y"].flatten().tolist() == [1, 5, 0, 13, 17, 0]
    assert (forward.step, backward.direction, backward.inputs["logits"].stored) == (1, "backward", False)


def test_a_version_1_capture_is_traced_and_replayed():
    finding = diagnostics.first_nonfinite(VERSION_1)
    assert (finding.call.op, finding.stage) == ("hmops::mega_gate_route", "Softplus")
    assert (finding.rows.indices, finding.workers) == ((2,), (1,))
    assert [diagnostics.replay(call).agrees for call in diagnostics.load(VERSION_1 / "rank3").calls] == [True] * 3


def test_what_is_written_today_has_every_key_of_version_1(tmp_path):
    captured(tmp_path, hmops.grouped_matmul, torch.ones(1, 1), torch.ones(1, 1, 1), None, [1])
    old, new = (
        [json.loads(line) for line in next(folder.glob("*/manifest.jsonl")).read_text().splitlines()]
        for folder in (VERSION_1, tmp_path)
    )
    assert new[0]["version"] == 1
    for before, now in (old[0], new[0]), (old[1], new[1]), (old[1]["inputs"]["x"], new[1]["inputs"]["x"]):
        assert {key: type(value) for key, value in before.items()}.items() <= {
            k: type(v) for k, v in now.items()
        }.items()
    assert new[-1] == old[-1]
