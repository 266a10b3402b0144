"""Each folder here was written by store.py under the commit that names it, and is never written again."""

from pathlib import Path

import pytest
import torch

from hmops import diagnostics
from tests.stored.store import Model


@pytest.fixture(params=["101c17d"])
def release(request):
    return Path(__file__).parent / request.param


def test_a_state_dict_gives_the_same_outputs(release):
    stored, model = torch.load(release / "model.pt"), Model()
    model.load_state_dict(stored["state"])
    torch.testing.assert_close(model(stored["x"]), stored["outputs"])


def test_an_exported_program_gives_the_same_outputs(release):
    stored = torch.load(release / "model.pt")
    torch.testing.assert_close(torch.export.load(release / "model.pt2").module()(stored["x"]), stored["outputs"])


def test_every_call_of_a_capture_replays(release):
    calls = diagnostics.load(release / "capture").calls
    assert len(calls) == len(next((release / "capture").rglob("*.jsonl")).read_text().splitlines()) - 2
    assert all(diagnostics.replay(call).agrees for call in calls)
