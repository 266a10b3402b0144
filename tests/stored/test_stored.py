"""Each folder here was written by store.py under the commit that names it."""

from pathlib import Path

import pytest
import torch

import hmops
from hmops import diagnostics
from tests.stored.store import Model, SparseModel

HERE = Path(__file__).parent


def for_each(pattern):
    paths = sorted(HERE.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}-{path.name}")


@for_each("model.pt")
def test_a_state_dict_gives_the_same_outputs(path):
    stored, model = torch.load(path), Model()
    model.load_state_dict(stored["state"])
    torch.testing.assert_close(model(stored["x"]), stored["outputs"])


@for_each("model.pt2")
def test_an_exported_program_gives_the_same_outputs(path):
    stored = torch.load(path.with_name("model.pt"))
    torch.testing.assert_close(torch.export.load(path).module()(stored["x"]), stored["outputs"])


@for_each("*capture")
def test_every_call_of_a_capture_replays(path):
    calls = diagnostics.load(path).calls
    assert len(calls) == len(next(path.rglob("*.jsonl")).read_text().splitlines()) - 2
    assert all(diagnostics.replay(call).agrees for call in calls)


@for_each("pickled.pt")
def test_a_pickled_model_gives_the_same_outputs_and_trains(path):
    stored, pickled = torch.load(path.with_name("model.pt")), torch.load(path, weights_only=False)
    model = pickled["model"]
    hidden, loss = model(stored["x"])
    torch.testing.assert_close((hidden, loss), stored["outputs"])
    (hidden.square().sum() + loss).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert repr(model) == repr(Model())
    assert pickled["plan"] == hmops.build_mega_gate_plan("cpu", num_workers=3)


@for_each("sparse.pt")
@pytest.mark.parametrize("form", ["state dict", "pickle", "exported program"])
def test_a_sparse_model_gives_the_same_outputs_and_gradients(path, form):
    stored = torch.load(path)
    if form == "state dict":
        model = SparseModel()
        model.load_state_dict(stored["state"])
    elif form == "pickle":
        model = torch.load(path.with_name("sparse-pickled.pt"), weights_only=False)
    else:
        model = torch.export.load(path.with_name("sparse.pt2")).module()
    outputs = model(*stored["inputs"])
    torch.testing.assert_close(outputs, stored["outputs"])
    sum(output.square().sum() for output in outputs).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(gradients, stored["gradients"], rtol=1e-4, atol=1e-4)


@for_each("patched*.pt")
def test_a_pickled_patched_model_gives_the_same_results(path):
    stored = torch.load(path, weights_only=False)
    model = stored.pop("model")
    assert any(type(module).__module__.startswith("hmops.") for module in model.modules())
    outputs = model(**stored.pop("inputs"))
    torch.testing.assert_close({name: outputs[name] for name in stored}, stored)
    outputs.loss.backward()
