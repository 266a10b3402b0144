"""What a patched model holds and computes, counted."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from hmops.integrations.transformers import patch
from tests.integrations.test_packing import packing
from tests.integrations.tiny import batch
from tests.integrations.zoo import padded, pair, shallow


class LargestArray(TorchDispatchMode):
    """The most elements of any tensor that an operator returns. What a kernel needs inside is its own tests' matter."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max([self.size, *(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))])
        return result


@pytest.mark.parametrize(
    ("kind", "stage", "layout"),
    [("deepseek_v4", "dense", "padded"), ("deepseek_v4", None, "packed"), ("deepseek_v32", "sparse", "padded")],
)
def test_no_array_grows_faster_than_the_length(kind, stage, layout):
    model = patch(pair(kind, index_n_heads=2)[1], indexer_loss=stage)

    def largest(length):
        inputs = padded(length, [(3, length - 5)])
        if layout == "packed":
            inputs = batch(1, length) | packing("position_ids", [9, length - 9])
        return largest_array(model, inputs)

    assert largest(1024) <= 2 * largest(512) < 512 * 512


def largest_array(model, inputs):
    with LargestArray() as arrays:
        model(**inputs).loss.backward()
    return arrays.size


@pytest.mark.parametrize(
    "change", ["self_attn", "indexer", "kv_b_proj", "wrapper", "dropout", "attention_dropout", "hole"]
)
def test_nothing_brings_back_the_square(change):
    model, inputs = shallow("deepseek_v32")[1], padded(512, [(0, 512)]) | {"use_cache": False}
    layer = model.model.layers[0]
    if change == "wrapper":
        layer.self_attn = checkpoint_wrapper(layer.self_attn)
    elif change == "dropout":
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["kv_b_proj"], lora_dropout=0.05)).train()
    elif change == "attention_dropout":
        layer.self_attn.attention_dropout = 0.1
    elif change == "hole":
        inputs["attention_mask"][0, 9] = 0
    else:
        getattr(layer if change == "self_attn" else layer.self_attn, change).register_forward_hook(lambda *_: None)
    assert largest_array(model, inputs) < 512 * 512


@pytest.mark.parametrize(
    ("kind", "setting"),
    [("deepseek_v4", "sliding_window"), ("deepseek_v4", "index_topk"), ("deepseek_v32", "index_topk")],
)
def test_a_reach_beyond_the_sequence_costs_nothing_more(kind, setting):
    inputs = padded(16, [(0, 16), (2, 9)])
    assert len({largest_array(pair(kind, **{setting: reach})[1], inputs) for reach in (32, 4096)}) == 1


def test_only_the_indexer_makes_a_generated_token_dearer():
    model = shallow("deepseek_v32")[1].eval()

    @torch.no_grad()
    def flops_after(length):
        cache = model(batch(1, length)["input_ids"]).cache
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, 1, dtype=torch.long), cache=cache)
        return counter.get_total_flops()

    assert (
        flops_after(256) - flops_after(32) == (256 - 32) * 2 * model.config.index_n_heads * model.config.index_head_dim
    )
