"""A loaded model's packed experts are sharded like any weight, and it trains and saves as in one process."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from transformers.distributed import DistributedConfig

from hmops.integrations.transformers import LoadBalancer, load, patch
from tests.distributed.ranks import mesh_of
from tests.distributed.test_balancer import fsdp1
from tests.integrations.checkpoints import write
from tests.integrations.test_balancer import biases
from tests.integrations.test_load import INPUTS, TOKENS, bits, both_formats, checkpoint, routed, with_lora
from tests.integrations.tiny import gradients
from tests.repeats import repeats


def assert_trains_as(model, twin, shares_batch=False, **tolerances):
    halves = {name: rows if shares_batch else rows.chunk(2)[dist.get_rank()] for name, rows in INPUTS.items()}
    actual, expected = gradients(model, **halves), gradients(twin, **INPUTS)
    actual = {name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in actual.items()}
    dist.all_reduce(actual["loss"].div_(2))
    assert_close(actual, expected, **tolerances)


def assert_holds_half_the_experts(model):
    assert {len(tensor.to_local()) for tensor in routed(model.state_dict()).values()} == {4}


def _fully_shard(form, folder):
    def shard(model, **options):
        for module in (*model.get_decoder().layers, model):
            fully_shard(module, mesh=mesh_of(2), **options)
        return model

    model = shard(with_lora(load(folder)))
    assert_holds_half_the_experts(model)
    assert_trains_as(model, with_lora(checkpoint(form)[2]))

    mixed = MixedPrecisionPolicy(param_dtype=torch.bfloat16)  # which must cast no code and no scale
    packed, twin = (shard(each, mp_policy=mixed)(**INPUTS).logits for each in (load(folder), checkpoint(form)[2]))
    assert (packed - twin).abs().median() < 0.01


@both_formats
@repeats("the other packed format", lambda form: "FP4" in form)
def test_fully_shard(on_two_ranks, form, tmp_path):
    on_two_ranks(_fully_shard, form, write(tmp_path, *checkpoint(form)[:2]))


def _sharded_as_it_loads(form, sizes, folder):
    model = load(folder, distributed_config=DistributedConfig(**sizes))
    assert_holds_half_the_experts(model)
    twin = checkpoint(form)[2]
    for name, parameter in twin.named_parameters():
        parameter.requires_grad_(".experts." not in name)
    assert_trains_as(model, twin, shares_batch="tp_size" in sizes)
    model.save_pretrained(folder / "saved")
    assert bits(load(folder / "saved").state_dict()) == bits(load(folder).state_dict())
    model.save_pretrained(folder / "by rank", distributed_checkpoint=True)
    assert bits(load(folder / "by rank").state_dict()) == bits(load(folder).state_dict())
    again = load(folder / "by rank", distributed_config=DistributedConfig(**sizes))
    assert_trains_as(again, twin, shares_batch="tp_size" in sizes)

    dist.barrier()
    (folder / "by rank" / "shard-00001-model-00001-of-00001.safetensors").unlink(missing_ok=True)
    with pytest.raises(ValueError, match="one is missing"):
        load(folder / "by rank")


def _fsdp1(folder):
    with pytest.raises(ValueError, match=r"uniform dtype.*uint8"):
        fsdp1(with_lora(load(folder)))

    both = load(folder), checkpoint("V3.2 in FP8")[2]
    model, twin = (patch(with_lora(each), indexer_loss="sparse") for each in both)
    model = fsdp1(model, ignored_states=[tensor for tensor in model.parameters() if not tensor.is_floating_point()])
    (loss := model(**INPUTS).loss).backward()
    with model.summon_full_params(model, with_grads=True):
        found = {name: tensor.grad.clone() for name, tensor in model.named_parameters() if tensor.requires_grad}
    assert_close(found | {"loss": loss.detach()}, gradients(twin, **INPUTS))


def test_fsdp1_raises_unless_it_ignores_the_packed_experts(on_two_ranks, tmp_path):
    on_two_ranks(_fsdp1, write(tmp_path, *checkpoint("V3.2 in FP8")[:2]))


@pytest.mark.parametrize(
    ("form", "sizes"),
    [
        ("V3.2 in FP8", {"fsdp_size": 2}),
        ("V3.2 in FP8", {"tp_size": 2, "ep_size": 2}),
        ("V4 in FP4", {"fsdp_size": 2, "ep_size": 2}),
    ],
)
def test_sharded_as_it_loads(on_two_ranks, form, sizes, tmp_path):
    on_two_ranks(_sharded_as_it_loads, form, sizes, write(tmp_path, *checkpoint(form)[:2]))


def _post_training(folder):
    model = load(folder, distributed_config=DistributedConfig(tp_size=2, ep_size=2, tp_plan={}))
    assert_holds_half_the_experts(model)
    both = model, checkpoint("V3.2 in FP8")[2]
    both = [patch(with_lora(each), indexer_loss="sparse", strict=True).train() for each in both]
    balancers = [LoadBalancer(each, 0.05) for each in both]
    assert_trains_as(*both, shares_batch=True)
    assert_close(*(balancer.step() for balancer in balancers))
    assert_close(*map(biases, both))
    assert_close(*(each.eval().generate(input_ids=TOKENS, max_new_tokens=2) for each in both))


def test_lora_the_indexer_loss_the_balancer_and_generation_with_expert_parallelism(on_two_ranks, tmp_path):
    on_two_ranks(_post_training, write(tmp_path, *checkpoint("V3.2 in FP8")[:2]))
