"""The "hmops" experts implementation in other models, and in every layout that the interface allows."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.moe import use_experts_implementation

from hmops.integrations.transformers import patch, unpatch
from tests.integrations.test_patch import hmops_calls
from tests.integrations.tiny import VOCABULARY, batch, gradients, tiny_model

SIZES = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_experts_per_tok": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": VOCABULARY}


def other_model(kind, **sizes):
    config = AutoConfig.for_model(kind, **SIZES, **sizes, initializer_range=0.2)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.2)
    return model


@pytest.mark.parametrize(
    ("build", "fuses_swiglu"),
    [
        (lambda: other_model("mixtral", num_local_experts=4), True),
        (lambda: other_model("gpt_oss", num_local_experts=4), False),  # transposed, biased, interleaved, its own gate
        (tiny_model, True),
    ],
    ids=["mixtral", "gpt_oss", "deepseek_v4"],
)
def test_models(build, fuses_swiglu):
    model, inputs = build(), batch()
    expected = gradients(model, **inputs)
    assert "grouped_matmul" in hmops_calls(lambda: patch(model)(**inputs))
    assert_close(gradients(model, **inputs), expected, rtol=1e-4, atol=2e-6)
    unpatch(model).set_experts_implementation("hmops")
    assert_close(gradients(model, **inputs), expected, rtol=1e-4, atol=2e-6)
    calls = hmops_calls(lambda: model(**inputs))
    assert "grouped_matmul" in calls
    assert ("swiglu" in calls) == fuses_swiglu


def test_from_pretrained(tmp_path):
    other_model("mixtral", num_local_experts=4).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="hmops")
    assert "grouped_matmul" in hmops_calls(lambda: model(**batch()))


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=4)), ids=str)
def test_layouts_with_slots_of_other_ranks(flags):
    layout = dict(zip(("has_gate", "has_bias", "is_transposed", "has_post_expert_norm"), flags, strict=True))

    @use_experts_implementation(**layout)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn, self.shift = 3, nn.SiLU(), nn.Parameter(torch.randn(3, 8))
            first = ("gate_up_proj", 8, 8) if layout["has_gate"] else ("up_proj", 4, 8)
            for name, rows, columns in (first, ("down_proj", 8, 4)):
                shape = (columns, rows) if layout["is_transposed"] else (rows, columns)
                setattr(self, name, nn.Parameter(torch.randn(3, *shape) / 3))
                setattr(self, f"{name}_bias", nn.Parameter(torch.randn(3, rows)))

        def _apply_post_expert_norm(self, rows, expert_ids):
            return rows.tanh() + self.shift[expert_ids]

    experts = Experts(SimpleNamespace())
    experts._is_expert_parallel = True
    indices = torch.randint(4, (9, 2))
    x, weights = torch.randn(9, 8, requires_grad=True), torch.rand(9, 2).masked_fill(indices == 3, 0).requires_grad_()

    def run(implementation):
        experts.config._experts_implementation = implementation
        y = experts(x, indices, weights)
        return y, torch.autograd.grad(y.sin().sum(), [x, weights, *experts.parameters()], materialize_grads=True)

    assert_close(run("hmops"), run("batched_mm"))
