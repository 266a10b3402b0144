"""LoadBalancer on sharded models learns what it learns in one process, and their checkpoints hold it."""

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.testing import assert_close

from hmops.integrations.transformers import LoadBalancer
from tests.distributed.ranks import mesh_of
from tests.integrations.test_balancer import stock_model
from tests.integrations.test_balancer_saving import RATE, TOKENS, adapted, base, logits

BIAS = "e_score_correction_bias"


def fsdp1(model, **options):
    layers = ModuleWrapPolicy([type(model.get_decoder().layers[0])])
    cpu = torch.device("cpu")
    return FullyShardedDataParallel(model, auto_wrap_policy=layers, use_orig_params=True, device_id=cpu, **options)


def fsdp2(model):
    for module in (*model.get_decoder().layers, model):
        fully_shard(module, mesh=mesh_of(2))
    return model


def train(model, balancer, tokens):
    for _ in range(3):
        model(tokens, labels=tokens).loss.backward()
        balancer.step()
    return model


def in_one_process(model):
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    return train(model, LoadBalancer(model, RATE, alone), TOKENS)


def on_ranks(model, shard, balancer_first):
    balancer = LoadBalancer(model, RATE) if balancer_first else None
    model = shard(model)
    return train(model, balancer or LoadBalancer(model, RATE), TOKENS.chunk(2)[dist.get_rank()])


def saved_biases(state_dict):
    return {key: value for key, value in state_dict.items() if key.endswith(BIAS)}


def _flattened(kind, balancer_first):
    expected = saved_biases(in_one_process(stock_model(kind)).state_dict())
    assert_close(saved_biases(on_ranks(stock_model(kind), fsdp1, balancer_first).state_dict()), expected)


@pytest.mark.parametrize(("kind", "balancer_first"), [("deepseek_v3", False), ("ernie4_5_moe", True)])
def test_flattened_parameters(on_two_ranks, kind, balancer_first):
    on_two_ranks(_flattened, kind, balancer_first)


def _sharded_bias():
    for shard in (fsdp1, fsdp2):
        with pytest.raises(ValueError, match="make the balancer before sharding"):
            LoadBalancer(shard(stock_model("ernie4_5_moe")))


def test_a_bias_that_is_a_sharded_parameter_is_refused(on_two_ranks):
    on_two_ranks(_sharded_bias)


def _buffers_in_bfloat16():
    def shard(model):
        return fsdp1(model, mixed_precision=MixedPrecision(buffer_dtype=torch.bfloat16))

    learned = on_ranks(stock_model("deepseek_v3"), shard, True).state_dict()
    assert all((bias != bias.bfloat16()).any() for bias in saved_biases(learned).values())
    resumed = stock_model("deepseek_v3")
    LoadBalancer(resumed)
    (resumed := shard(resumed)).load_state_dict(learned)
    resumed(TOKENS)
    assert_close(saved_biases(resumed.state_dict()), saved_biases(learned), rtol=0, atol=0)


def test_mixed_precision_rounds_no_bias(on_two_ranks):
    on_two_ranks(_buffers_in_bfloat16)


def _adapter(setup, shard, balancer_first, folder):
    expected = logits(in_one_process(adapted(setup)))
    model = on_ranks(adapted(setup), shard, balancer_first)
    with model.disable_adapter():
        assert_close(logits(model), logits(base(setup)))
    full = StateDictOptions(full_state_dict=True)
    state_dict = get_model_state_dict(model, options=full)
    folder = folder / str(dist.get_rank())
    getattr(model, "module", model).save_pretrained(folder, state_dict=state_dict)
    assert_close(logits(PeftModel.from_pretrained(base(setup), folder)), expected)

    resumed = adapted(setup)
    if balancer_first:
        LoadBalancer(resumed)
    LoadBalancer(resumed := shard(resumed))
    if shard is fsdp2:  # as accelerate saves an adapter
        full = StateDictOptions(full_state_dict=True, ignore_frozen_params=True, strict=False)
    set_model_state_dict(resumed, get_model_state_dict(model, options=full), options=full)
    assert_close(logits(resumed), expected)


@pytest.mark.parametrize("shard", [fsdp1, fsdp2])
@pytest.mark.parametrize("balancer_first", [True, False])
def test_an_adapter(on_two_ranks, shard, balancer_first, tmp_path):
    on_two_ranks(_adapter, "bias in the gate", shard, balancer_first, tmp_path)
