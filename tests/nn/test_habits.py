"""What users expect of any torch.nn module."""

import copy
import pickle

import pytest
import torch
from torch.func import functional_call, grad, stack_module_state, vmap
from torch.testing import assert_close

import hmops.nn
from tests.nn.model import STREAMS, WIDTH, Model


def gradients(loss, model):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


@pytest.mark.parametrize("tokens", [(3, 5), (7,)])
def test_compiles_as_one_graph(tokens):
    model, x = Model(), torch.randn(*tokens, STREAMS * WIDTH)
    expected, actual = model(x), torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    assert_close(actual, expected)
    assert_close(gradients(actual, model), gradients(expected, model))


@pytest.mark.parametrize("compiled", [False, True])
def test_per_sample_gradients(compiled):
    model, x = Model(), torch.randn(3, 5, STREAMS * WIDTH)
    parameters = {name: value.detach() for name, value in model.named_parameters()}
    per_sample = vmap(grad(lambda values, sample: functional_call(model, values, (sample,))), (None, 0))
    if compiled:
        per_sample = torch.compile(per_sample, fullgraph=True, backend="aot_eager")
    actual = per_sample(parameters, x)
    for i, sample in enumerate(x):
        assert_close({name: value[i] for name, value in actual.items()}, gradients(model(sample), model))


def test_ensemble():
    models, x = [Model() for _ in range(3)], torch.randn(2, 5, STREAMS * WIDTH)
    losses = vmap(lambda state: functional_call(models[0], state, (x,)))(stack_module_state(models))
    assert_close(losses, torch.stack([model(x) for model in models]))


def test_a_training_step_changes_no_state():
    model = Model()
    before = copy.deepcopy(model.state_dict())
    model(torch.randn(2, 5, STREAMS * WIDTH)).backward()
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_meta_init_then_reset_sets_everything():
    model = Model(device="meta")
    assert all(value.is_meta for value in model.state_dict().values())
    assert model(torch.empty(2, 5, STREAMS * WIDTH, device="meta")).shape == ()
    for value in model.to_empty(device="cpu").state_dict().values():
        value.fill_(torch.nan)
    for module in model.modules():
        if type(module).__name__ in hmops.nn.__all__:
            module.reset_parameters()
    assert all(value.isfinite().all() for value in model.state_dict().values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_dtype_argument(dtype):
    model = Model(dtype=dtype)
    model(torch.randn(2, 5, STREAMS * WIDTH, dtype=dtype)).backward()
    assert {parameter.grad.dtype for parameter in model.parameters()} == {dtype}


def test_autocast():
    model, x = Model(), torch.randn(2, 5, STREAMS * WIDTH)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(x)
    assert_close(loss, model(x), rtol=0.02, atol=0)
    assert all(value.dtype == torch.float32 and value.any() for value in gradients(loss, model).values())


def test_pickle():
    model, x = Model(), torch.randn(2, 5, STREAMS * WIDTH)
    assert_close(pickle.loads(pickle.dumps(model))(x), model(x), rtol=0, atol=0)
