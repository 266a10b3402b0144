"""`make step-npu-sim`: a patched DeepSeek-V4 and V3.2 train, compiled, on a simulated A2 and then on the CPU.

The models are narrow, but their heads, K, window and ratios are the released ones, so that Huawei's kernels take them.
"""

import argparse
import copy
import itertools
import re
from typing import NamedTuple

import torch

from tests.npu_sim.stack import simulated  # turns Triton's interpreter on, before transformers imports triton

# isort: split
from transformers import AutoConfig, AutoModelForCausalLM

from hmops.core.dispatch import observers
from hmops.integrations.transformers import patch
from tests.npu_sim import audit

LEARNING_RATE, VOCABULARY = 0.05, 64
DOCUMENTS = 2304, 5, 251  # in the first, both indexers see more entries than they may keep
_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "num_attention_heads": 2,
    "q_lora_rank": 32,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "initializer_range": 0.05,
    "bos_token_id": None,
    "eos_token_id": None,
}
MODELS = {
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["moe"] * 3,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128},
        "head_dim": 512,
        "sliding_window": 128,
        "index_topk": 512,
        "o_groups": 2,
        "o_lora_rank": 32,
    },
    "deepseek_v32": {
        "num_hidden_layers": 2,
        "num_key_value_heads": 2,
        "first_k_dense_replace": 1,
        "intermediate_size": 64,
        "n_group": 2,
        "topk_group": 1,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "index_topk": 2048,
    },
}
SPARSE_STAGE = "dsa_indexer", "dsa_sparse_attention", "dsa_sparse_attention_backward", "dsa_kl_loss"
ON_CANN_ALONE = {"deepseek_v4": (*SPARSE_STAGE, "mhc_pre", "mhc_pre_backward"), "deepseek_v32": SPARSE_STAGE}
# As shares of the CPU's value. Rounding flips some choices of experts and entries, which moves the gradients most.
TOLERANCES = {"loss": 0.002, "indexer loss": 0.02, "gradient": 0.1}


class Step(NamedTuple):
    weights: dict
    loss: torch.Tensor
    indexer_loss: torch.Tensor
    gradients: dict


def build(kind):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_SHARED | MODELS[kind]))
    return patch(model.bfloat16(), indexer_loss="sparse")


def packed_batch():
    """As DataCollatorWithFlattening gives it. The tokens count upwards, so there is something to learn."""
    positions = torch.cat([torch.arange(length) for length in DOCUMENTS])[None]
    tokens = (positions + torch.randint(3, positions.shape)) % VOCABULARY
    return {"input_ids": tokens, "position_ids": positions, "labels": tokens.masked_fill(positions == 0, -100)}


def train(model, batch, device, count, following=None):
    """`following` has another run's steps, whose weights are taken before each, so that errors do not add up."""
    model = copy.deepcopy(model).to(device).train()
    batch = {name: tensor.to(device) for name, tensor in batch.items()}
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    optimizer, steps = torch.optim.SGD(model.parameters(), LEARNING_RATE, foreach=False), []
    for number in range(count):
        if following:
            model.load_state_dict(following[number].weights)
        weights = {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}
        with audit.of_compiled_code():
            outputs = compiled(**batch, use_cache=False)
            outputs.loss.backward()
        gradients = {name: p.grad.cpu().float() for name, p in model.named_parameters() if p.grad is not None}
        steps.append(Step(weights, outputs.loss.detach().cpu(), outputs.indexer_loss.detach().cpu(), gradients))
        optimizer.step()
        optimizer.zero_grad()
    return steps


def assert_follows(on_npu, on_cpu):
    for number, (found, expected) in enumerate(zip(on_npu, on_cpu, strict=True), 1):
        assert found.gradients.keys() == expected.gradients.keys()
        assert any("indexer" in name for name in found.gradients)
        on_each = _with_small_ones_joined(found.gradients), _with_small_ones_joined(expected.gradients)
        by_parameter = {name: _gap(on_each[0][name], gradient) for name, gradient in on_each[1].items()}
        worst = max(by_parameter, key=by_parameter.get)
        gaps = _gap(found.loss, expected.loss), _gap(found.indexer_loss, expected.indexer_loss), by_parameter[worst]
        print(
            f"  step {number}: loss {found.loss:.4f} ({gaps[0]:.2%} from the CPU's),"
            f" indexer loss {found.indexer_loss:.4f} ({gaps[1]:.2%}),"
            f" {len(found.gradients)} gradients (at most {gaps[2]:.1%}, for {worst})"
        )
        for (name, tolerance), gap in zip(TOLERANCES.items(), gaps, strict=True):
            assert gap <= tolerance, f"the {name} is {gap:.2%} from the CPU's"


def _with_small_ones_joined(gradients):
    """A few numbers may each be a sum that nearly cancels, so a small parameter is measured over all the layers."""
    joined = {}
    for name, gradient in gradients.items():
        kind = name if gradient.numel() > 512 else re.sub(r"\.\d+\.", ".*.", name)
        joined.setdefault(kind, []).append(gradient.flatten())
    return {kind: torch.cat(parts) for kind, parts in joined.items()}


def _gap(found, expected):
    gap = (found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30)
    return float(gap.nan_to_num(torch.inf))


def main(kinds, count):
    for kind in kinds:
        print(f"Training a patched {kind} on documents of {DOCUMENTS} tokens, on a simulated A2 ...", flush=True)
        model, batch, served = build(kind), packed_batch(), {}

        def note(call, served=served):
            served.setdefault(call.primitive.name, set()).add(call.backend)

        with simulated("A2", omni=False) as vendor_calls, observers.observe(note):
            on_npu = train(model, batch, "npu", count)
        on_cpu = train(model, batch, "cpu", count, following=on_npu)
        print(f"\n{kind}: the audit found nothing. The backend that each op ran on:")
        for name, backends in sorted(served.items()):
            print(f"  {name:36}{', '.join(sorted(backends))}")
        print(f"Huawei's ops: {', '.join(sorted(set(vendor_calls)))}.", flush=True)
        for name in ON_CANN_ALONE[kind]:
            assert served.get(name) == {"cann"}, name
        assert set().union(*served.values()) <= {"cann", "triton"}
        assert_follows(on_npu, on_cpu)
        assert all(after.loss < before.loss for before, after in itertools.pairwise(on_npu))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("kinds", nargs="+", choices=MODELS)
    parser.add_argument("--steps", type=int, required=True)
    options = parser.parse_args()
    main(options.kinds, options.steps)
