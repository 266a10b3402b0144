"""The modules among ranks that differ, and inside other people's wrappers: DDP, FSDP1 and transformers' own."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.tensor import DTensor, distribute_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import hmops
from tests.distributed.ranks import mesh_of
from tests.distributed.test_training import (
    assert_same_gradients,
    checkpointed,
    compiled,
    eager,
    experts_and_inputs,
    gradients,
)
from tests.nn.model import STREAMS, WIDTH, Model


def _ranks_that_disagree(needs, first_share, run):
    """`needs` has, for each rank, the letters of what needs a gradient there: tokens, probs and weights."""
    single, x, indices, probs = experts_and_inputs(6)
    rank = dist.get_rank()
    mine = slice(first_share, None) if rank else slice(first_share)
    sharded = copy.deepcopy(single).shard(mesh_of(2), average_gradients=False).requires_grad_("w" in needs[rank])
    own_x, own_probs = (t[mine].clone().requires_grad_(key in needs[rank]) for key, t in (("t", x), ("p", probs)))
    run(sharded, own_x, indices[mine], own_probs).sin().sum().backward()
    single(x.requires_grad_(), indices, probs.requires_grad_()).sin().sum().backward()
    for own, whole in ((own_x, x), (own_probs, probs)):
        assert_close(own.grad, whole.grad[mine] if own.requires_grad else None)
    if "w" in needs[rank]:
        assert_close(sharded.down_proj.grad.to_local(), single.down_proj.grad.chunk(2)[rank])


def _every_disagreement(run):
    subsets = ["", "t", "p", "w", "tp", "tw", "pw", "tpw"]
    for needs in itertools.product(subsets, repeat=2):
        if any(needs):
            _ranks_that_disagree(needs, 4 if needs[1] else 6, run)


@pytest.mark.parametrize("run", [eager, checkpointed])
def test_ranks_may_disagree_about_gradients(on_two_ranks, run):
    on_two_ranks(_every_disagreement, run)


def test_compiled_ranks_may_disagree(on_two_ranks):
    on_two_ranks(_ranks_that_disagree, ("tpw", "w"), 6, compiled)


def _asking_for_the_parameters_alone(is_a_leaf):
    experts, x, indices, probs = experts_and_inputs(0 if dist.get_rank() else 6)
    scale = torch.ones((), requires_grad=True)
    parameters = [scale, *experts.shard(mesh_of(2)).parameters()]
    y = experts(x.requires_grad_(is_a_leaf) if dist.get_rank() else scale * x, indices, probs)
    d_scale = torch.autograd.grad(y.sum(), parameters, allow_unused=True)[0]
    assert (d_scale is None) == bool(dist.get_rank())


@pytest.mark.parametrize("is_a_leaf", [False, True])
def test_a_backward_that_asks_for_the_parameters_alone(on_two_ranks, is_a_leaf):
    on_two_ranks(_asking_for_the_parameters_alone, is_a_leaf)


def _grad_modes():
    experts, x, indices, probs = experts_and_inputs(4)
    experts.shard(mesh_of(2))
    with torch.no_grad():
        assert not experts(x.requires_grad_(dist.get_rank() == 0), indices, probs).requires_grad
    with torch.set_grad_enabled(dist.get_rank() == 0):
        y = experts(x, indices, probs)
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="another rank ran forward under no_grad"):
            y.sum().backward()


def test_no_grad_on_all_ranks_or_some(on_two_ranks):
    on_two_ranks(_grad_modes)


def _reset_with_one_seed():
    model, grid = Model(device="meta"), mesh_of(2, 2)
    fully_shard(model.layer.block.experts.shard(grid["ep"]), mesh=grid["dp"])
    fully_shard(model, mesh=grid).to_empty(device="cpu")  # replicated along "dp"
    for module in model.modules():
        if type(module).__name__.removeprefix("FSDP") in hmops.nn.__all__:
            module.reset_parameters()
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and not name.endswith("position_bias"):  # which starts as zeros
            dist.all_gather_object(parts := [None] * 4, tuple(parameter.to_local().flatten().tolist()))
            assert len(set(parts)) == (4 if "experts" in name else 2), name
            assert "experts" in name or parts[:2] == parts[2:]
    assert model.layer.block.experts.gate_up_proj.full_tensor().std().item() == pytest.approx(0.3, rel=0.1)


def test_one_seed_gives_different_shards_and_equal_replicas(on_four_ranks):
    on_four_ranks(_reset_with_one_seed)


def _fsdp1(first_use):
    gate, start = hmops.nn.MegaGate(hidden_size=4, num_experts=2, top_k=1), torch.tensor([0.751, 0.75])
    gate.bias.copy_(start)
    precision = MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)
    model = FullyShardedDataParallel(gate, mixed_precision=precision, device_id=torch.device("cpu"))
    if first_use == "save":
        assert_close(model.state_dict()["bias"], start, rtol=0, atol=0)
    elif first_use == "load":
        model.load_state_dict({"weight": torch.ones(2, 4), "bias": (start := start + 1e-4)})
    model(torch.randn(3, 4))[0].sum().backward()
    assert_close(gate.bias, start, rtol=0, atol=0)
    for _ in range(100):
        gate.update_bias(torch.zeros(3, 1, dtype=torch.int64))
    assert_close(model.state_dict()["bias"], start + torch.tensor([-0.1, 0.1]))


@pytest.mark.parametrize("first_use", ["forward", "save", "load"])
def test_fsdp1_leaves_the_bias_float32(on_two_ranks, first_use):
    on_two_ranks(_fsdp1, first_use)


def _ddp():
    ranks = dist.get_world_size()
    single, x, grid = Model(), torch.randn(ranks, 5, STREAMS * WIDTH), mesh_of(ranks // 2, 2)
    model = copy.deepcopy(single)
    experts = model.layer.block.experts.shard(grid["ep"])
    if ranks > 2:
        fully_shard(experts, mesh=grid["dp"])
    sharded = [name for name, parameter in model.named_parameters() if isinstance(parameter, DTensor)]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sharded)
    wrapped = DistributedDataParallel(model)
    for _ in range(2):
        single(x).backward()
        wrapped(x.chunk(ranks)[dist.get_rank()]).backward()
        assert len(gradients(model)) == len(list(model.parameters()))
        assert_same_gradients(model, single)


def test_ddp_as_the_manual_says(on_two_ranks, on_four_ranks):
    on_two_ranks(_ddp)
    on_four_ranks(_ddp)


def _patching_a_distributed_model():
    from hmops.integrations.transformers import patch
    from tests.integrations.tiny import batch, tiny_model

    stock, inputs = tiny_model(), batch()
    expected = stock(**inputs).loss
    assert_close(patch(fully_shard(copy.deepcopy(stock), mesh=mesh_of(2)))(**inputs).loss, expected)
    with pytest.raises(ValueError, match="is a DTensor, expected a plain tensor"):
        patch(distribute_module(copy.deepcopy(stock), mesh_of(2)), strict=True)


def test_patching_a_distributed_model(on_two_ranks):
    on_two_ranks(_patching_a_distributed_model)
