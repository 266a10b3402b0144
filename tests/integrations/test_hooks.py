"""A hook on any module of a patched model sees and does what it does on the stock one."""

import copy
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from hmops.integrations.transformers import patch
from tests.integrations.test_patch import assert_same_step, hmops_calls
from tests.integrations.tiny import batch, tiny_model

FUSED_AWAY = "input_norm", "score_fn", "act_fn"
pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook is firing")


@pytest.fixture
def models():
    stock = tiny_model(num_hidden_layers=2, layer_types=["sliding_attention"] * 2, mlp_layer_types=["hash_moe", "moe"])
    return stock, patch(copy.deepcopy(stock))


def watched(model, children):
    for name, module in model.named_modules():
        if ("layers." in name or "hc_head" in name) and name.endswith(FUSED_AWAY) == children:
            yield name, module


def scaled(values):
    return tree_map_only(torch.Tensor, lambda t: 1.1 * t if t.is_floating_point() else t, values)


def by_expert(router, args, outputs):
    """transformers leaves a top-k router's slots in any order."""
    logits, weights, indices = outputs
    indices, order = indices.sort()
    return logits, weights.gather(-1, order), indices


@pytest.mark.parametrize("children", [False, True])
@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_hooks_see_and_replace_the_same_values(models, kind, children):
    inputs, seen = batch() | {"use_cache": False}, [defaultdict(list), defaultdict(list)]
    options = {"with_kwargs": True} if kind.startswith("forward") else {}

    def hook(log):
        def record_and_scale(module, *values):
            log.append(tree_map_only(torch.Tensor, torch.detach, values))
            for keywords in (value for value in log[-1] if isinstance(value, dict)):
                for name in ("attention_mask", "hmops_context"):  # a patched layer gets the second for the first
                    keywords.pop(name, None)
            if kind == "forward_pre":
                return scaled(values[0]), values[1]
            return scaled(values[-1] if kind == "forward" else values[0])

        return record_and_scale

    for model, logs in zip(models, seen, strict=True):
        model.model.layers[1].mlp.gate.register_forward_hook(by_expert)
        for name, module in watched(model, children):
            if name.rpartition(".")[2] in (*FUSED_AWAY, "attn_hc", "ffn_hc", "hc_head", "gate", "experts", "mlp", "1"):
                getattr(module, f"register_{kind}_hook")(hook(logs[name]), **options)
    assert_same_step(*reversed(models), **inputs)
    assert all(seen[0].values())
    assert_close(*(as_comparable(dict(logs)) for logs in reversed(seen)), rtol=1e-4, atol=2e-5)


def as_comparable(logs):
    return tree_map_only((str, bool), hash, logs)


def test_hooks_on_all_modules_see_three_outputs(models, monkeypatch):
    # Removing such a hook leaves its entry here, and torch.compile would then warn in every later test.
    monkeypatch.setattr(nn.modules.module, "_global_forward_hooks_with_kwargs", {})
    counts = []

    def count(module, args, kwargs, outputs):
        if type(module).__name__ == "DeepseekV4HyperConnection":
            counts.append((len(args), len(kwargs), len(outputs)))

    with nn.modules.module.register_module_forward_hook(count, with_kwargs=True):
        assert hmops_calls(lambda: models[1](**batch()))["mhc_pre"] == 4
    assert counts == [(1, 0, 3)] * 4


def test_a_hook_may_give_one_value_for_every_token(models):
    for model in models:
        layer = model.model.layers[0]
        layer.attn_hc.register_forward_hook(lambda _, __, outputs: (torch.ones(4), torch.eye(4), outputs[2]))
        layer.mlp.register_forward_hook(lambda _, __, output: output.mean((0, 1)))
    assert_same_step(*reversed(models), **batch())


def test_attention_gets_every_keyword_of_a_layer_called_by_hand(models):
    seen = []
    for model in models:
        layer = model.model.layers[1]
        layer.self_attn.forward = lambda hidden_states, **kwargs: (hidden_states, seen.append(kwargs))
        layer(torch.randn(1, 3, 4, 32))
    assert seen[1] == seen[0] != {}
