"""Each folder here was written by store.py under the commit that names it, and is never written again."""

import importlib
from pathlib import Path

import pytest
import torch

import hmops
from hmops import diagnostics
from tests.stored.store import Model

with_pickles = pytest.mark.parametrize("release", [Path(__file__).parent / "2977914"], ids=lambda folder: folder.name)


@pytest.fixture(params=["101c17d", "2977914"])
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


@with_pickles
def test_a_pickled_model_gives_the_same_outputs_and_trains(release):
    stored, pickled = torch.load(release / "model.pt"), torch.load(release / "pickled.pt", weights_only=False)
    model = pickled["model"]
    hidden, loss = model(stored["x"])
    torch.testing.assert_close((hidden, loss), stored["outputs"])
    (hidden.square().sum() + loss).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert repr(model) == repr(Model())
    assert pickled["plan"] == hmops.build_mega_gate_plan("cpu", num_workers=3)


@with_pickles
def test_every_public_class_and_function_unpickles_as_itself(release):
    members = torch.load(release / "pickled.pt", weights_only=False)["public"]
    assert len(members) > 40
    for (module, name), member in members.items():
        assert member is getattr(importlib.import_module(module), name)


@with_pickles
def test_a_pickled_patched_model_gives_the_same_logits(release):
    stored = torch.load(release / "patched.pt", weights_only=False)
    assert type(stored["model"].model.layers[0]).__module__.startswith("hmops.")
    torch.testing.assert_close(stored["model"](**stored["inputs"]).logits, stored["logits"])
