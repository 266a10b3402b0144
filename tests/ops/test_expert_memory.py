"""An expert layer saves its input and its first product, and little else."""

import pytest
import torch
from torch.testing import assert_close

import hmops
from hmops.core.dispatch.observers import observe

TOKENS, WIDTH, INNER, TOP_K, EXPERTS = 32, 64, 32, 3, 4
LEAST = WIDTH + 2 * TOP_K * INNER


def saved_for_a_token(layer, x, probs, weights):
    """In elements of x. The weights are there anyway."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        layer(x, torch.randint(EXPERTS, probs.shape), probs)
    for weight in weights:
        storages.pop(weight.untyped_storage().data_ptr(), None)
    return sum(storages.values()) / x.element_size() / len(x)


def inputs(dtype=torch.float32):
    return torch.randn(TOKENS, WIDTH).to(dtype).requires_grad_(), torch.rand(TOKENS, TOP_K, requires_grad=True)


def module(**options):
    return hmops.nn.GroupedExperts(hidden_size=WIDTH, intermediate_size=INNER, num_experts=EXPERTS, **options)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_module(backend, dtype):
    layer = module(limit=7.0, dtype=dtype)
    with hmops.backend(backend):
        assert LEAST <= saved_for_a_token(layer, *inputs(dtype), layer.parameters()) <= 1.15 * LEAST


def test_compiled():
    """With Inductor's partitioner, which merges equal calls of the two passes."""
    layer, (x, probs) = module(), inputs()
    compiled = torch.compile(lambda *args: layer(*args), backend="aot_eager_decomp_partition", fullgraph=True)
    assert saved_for_a_token(compiled, x, probs, layer.parameters()) <= 1.15 * LEAST
    indices, leaves = torch.randint(EXPERTS, probs.shape), (x, probs, *layer.parameters())
    assert_close(*(torch.autograd.grad(run(x, indices, probs).sin().sum(), leaves) for run in (compiled, layer)))


def test_packed_weights_need_no_input_either():
    codes = [torch.ones(EXPERTS, *shape, dtype=torch.uint8) for shape in [(2 * INNER, WIDTH // 2), (WIDTH, INNER // 2)]]
    scales = [torch.ones(*each.shape[:2], each.shape[2] // 16) for each in codes]
    weights = [hmops.PackedWeight(*parts, (1, 32)) for parts in zip(codes, scales, strict=True)]
    saved = saved_for_a_token(lambda *args: hmops.moe_experts(*args, *weights), *inputs(), codes + scales)
    assert saved <= 1.15 * (LEAST - WIDTH)


@pytest.mark.parametrize("kind", ["deepseek_v4", "deepseek_v3", "hy_v4"])
def test_a_patched_models(kind):
    from tests.integrations.zoo import pair

    layer = pair(kind)[1].get_decoder().layers[-1].mlp.experts
    _, width, inner = layer.down_proj.shape
    x, probs = torch.randn(TOKENS, width, requires_grad=True), torch.rand(TOKENS, 2, requires_grad=True)
    assert saved_for_a_token(layer, x, probs, layer.parameters()) <= 1.15 * (width + 2 * 2 * inner)


def test_asking_for_dx_computes_no_weights_gradient():
    layer, (x, probs) = module(), inputs()
    loss = layer(x, torch.randint(EXPERTS, probs.shape), probs).sum()
    with observe((calls := []).append):
        torch.autograd.grad(loss, x)
    assert [call.primitive.name for call in calls if "matmul" in call.primitive.name] == ["grouped_matmul"] * 2
