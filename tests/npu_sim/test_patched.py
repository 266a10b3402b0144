"""Patched transformers models on the simulated NPU, under its audit, against the same models on the CPU."""

import copy

import pytest
import torch
from torch.testing import assert_close

from hmops.core.dispatch import observers
from hmops.integrations.transformers import patch
from tests.integrations.test_generation import in_steps
from tests.integrations.test_packing import packing, with_padding_between
from tests.integrations.tiny import batch, gradients
from tests.integrations.zoo import padded, pair, shallow
from tests.npu_sim import audit
from tests.npu_sim.stack import simulated
from tests.repeats import repeats


def on_npu(inputs):
    return {name: value.to("npu") if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}


def moved(model):
    with audit.recorded():
        return copy.deepcopy(model).to("npu")


def packed_and_padded(marks):
    inputs, _ = with_padding_between(marks)
    return inputs | {"labels": inputs["input_ids"], "num_items_in_batch": torch.tensor(22)}


def assert_same_on_npu(model, inputs, change=lambda model: model):
    twin, given = moved(model), on_npu(inputs)
    with simulated("A2"):
        found = gradients(change(twin), **given)
    assert_close(
        [value.cpu() for value in found.values()], list(gradients(model, **inputs).values()), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize(
    ("kind", "marks"),
    [("deepseek_v4", "position_ids"), ("deepseek_v32", "cu_seq_lens_q"), ("glm5_next", "position_ids")],
)
@repeats("its step on the CPU", lambda kind: kind == "glm5_next")
def test_a_training_step(kind, marks):
    assert_same_on_npu(patch(shallow(kind)[1], indexer_loss="sparse"), packed_and_padded(marks))


@pytest.mark.parametrize("kind", ["deepseek_v4", "hy_v4"])
@repeats("the training step of one kind of layer")
def test_every_kind_of_layer_in_the_warm_up(kind):
    assert_same_on_npu(patch(pair(kind)[1], indexer_loss="dense"), padded(12, [(2, 12), (0, 7)]))


def test_a_dense_model():
    assert_same_on_npu(shallow("deepseek_v3")[1], packed_and_padded("position_ids"))


@pytest.mark.parametrize(("kind", "marks"), [("deepseek_v4", "cu_seq_lens_q"), ("deepseek_v32", "position_ids")])
@repeats("its eager step", lambda kind: kind == "deepseek_v4")
def test_a_compiled_step(kind, marks):
    def compiled(model):
        torch.compiler.reset()
        return torch.compile(model, fullgraph=True, backend="aot_eager")

    assert_same_on_npu(patch(shallow(kind)[1], indexer_loss="sparse"), packed_and_padded(marks), compiled)


@pytest.mark.parametrize("kind", ["deepseek_v4", "deepseek_v32"])
def test_a_continued_cache(kind):
    model, inputs = shallow(kind)[1], padded(8, [(0, 8), (2, 8)])
    twin, given = moved(model), on_npu(inputs)
    with simulated("A2"):
        found = in_steps([twin], given["input_ids"], [6, 2], given["attention_mask"])
    assert_close(
        found.cpu(), in_steps([model], inputs["input_ids"], [6, 2], inputs["attention_mask"]), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize(
    ("marks", "device", "documents"),
    [("cu_seq_lens_q", "npu", 3), ("position_ids", "cpu", 3), ("position_ids", "npu", 8)],
)
def test_the_ops_get_the_shortest_list_of_ends_that_is_known(marks, device, documents):
    model, inputs = moved(shallow("deepseek_v32")[1]), on_npu(batch(1, 8))
    inputs[marks] = packing(marks, [3, 1, 4])[marks].to(device)
    with simulated("A2"), observers.observe((calls := []).append), torch.no_grad():
        model(**inputs)
    (call,) = (call for call in calls if call.primitive.name == "dsa_sparse_attention")
    query_ends = call.args[7]
    assert query_ends.tolist() == [[3, 4] + [8] * (documents - 2)]


def test_offsets_that_do_not_fit_give_nan():
    model, inputs = moved(shallow("deepseek_v32")[1]), on_npu(batch(1, 8) | {"cu_seq_lens_q": torch.tensor([0, 3, 11])})
    with simulated("A2"), torch.no_grad():
        logits = model(**inputs).logits
    assert logits.cpu().isnan().all()


def test_a_fused_loss():
    assert_same_on_npu(patch(shallow("deepseek_v3")[1], fused_loss=True), packed_and_padded("position_ids"))
