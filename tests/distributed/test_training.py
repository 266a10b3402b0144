"""The modules under FSDP2, expert parallelism and DTensor give one process's loss and gradients."""

import copy
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hmops
from tests.distributed.ranks import LOOPBACK, mesh_of
from tests.nn.model import STREAMS, WIDTH, Model
from tests.ops import test_expert_memory as expert_memory

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_expert_parallel.py"


def gradients(model):
    grads = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    return {name: grad.full_tensor() if isinstance(grad, DTensor) else grad for name, grad in grads.items()}


def assert_same_gradients(actual, expected):
    assert_close(gradients(actual), gradients(expected), rtol=1e-4, atol=1e-5)


def mean_over_ranks(loss):
    dist.all_reduce(total := loss.detach().clone())
    return total / dist.get_world_size()


def experts_and_inputs(tokens, highest=4):
    experts = hmops.nn.GroupedExperts(hidden_size=6, intermediate_size=5, num_experts=4, limit=1, initializer_range=0.5)
    return experts, torch.randn(tokens, 6), torch.randint(highest, (tokens, 2)), torch.rand(tokens, 2)


def _fsdp(expert_ranks, starved=False, wrap=lambda model: model):
    ranks = dist.get_world_size()
    single, x = Model(), torch.randn(2 * ranks, 5, STREAMS * WIDTH)
    single.layer.block.gate.bias[:2] = 100 * starved  # then every token goes to the first rank's experts
    model = copy.deepcopy(single)
    if expert_ranks:
        grid = mesh_of(ranks // expert_ranks, expert_ranks)
        fully_shard(model.layer.block.experts.shard(grid["ep"]), mesh=grid["dp"])
    fully_shard(model.layer, mesh=mesh_of(ranks))
    fully_shard(model, mesh=mesh_of(ranks))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (single, model)]
    for _ in range(2):
        expected, loss = single(x), wrap(model)(x.chunk(ranks)[dist.get_rank()])
        expected.backward()
        loss.backward()
        assert_close(mean_over_ranks(loss), expected)
        assert_same_gradients(model, single)
        assert bool(single.layer.block.experts.down_proj.grad[2:].any()) != starved
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize(("expert_ranks", "starved"), [(None, False), (1, False), (2, False), (2, True)])
def test_fsdp(on_two_ranks, expert_ranks, starved):
    on_two_ranks(_fsdp, expert_ranks, starved)


def test_fsdp_shards_the_experts_again(on_four_ranks):
    on_four_ranks(_fsdp, 2)


def _expert_parallel(first_share, highest, average, run, dropped=()):
    single, x, indices, probs = experts_and_inputs(9, highest)
    for slot in dropped:
        indices.view(-1)[slot], probs.view(-1)[slot] = -1, torch.nan
    sharded = copy.deepcopy(single).shard(mesh_of(2), average_gradients=average)
    assert sharded.down_proj.to_local().shape == (2, 6, 5)
    mine = slice(first_share, None) if dist.get_rank() else slice(first_share)
    inputs = [x.requires_grad_(), probs.requires_grad_()]
    expected = single(x, indices, probs)
    expected_inputs = torch.autograd.grad(expected[mine].sin().sum(), inputs, retain_graph=True)
    (expected.sin().sum() / (2 if average else 1)).backward(inputs=list(single.parameters()))

    actual = run(sharded, x[mine], indices[mine], probs[mine])
    actual.sin().sum().backward()
    assert_close(actual, expected[mine])
    assert_close([x.grad, probs.grad], list(expected_inputs))
    assert_same_gradients(sharded, single)


def eager(module, *inputs):
    return module(*inputs)


def checkpointed(module, *inputs):
    return checkpoint(module, *inputs, use_reentrant=False)


def compiled(module, *inputs):
    return torch.compile(module, backend="aot_eager")(*inputs)


@pytest.mark.parametrize(
    ("first_share", "highest", "average", "run"),
    [
        pytest.param(3, 4, True, eager, id="uneven"),
        pytest.param(3, 4, False, eager, id="summed"),
        pytest.param(3, 2, True, eager, id="a rank receives nothing"),
        pytest.param(0, 4, True, eager, id="a rank sends nothing"),
        pytest.param(9, 1, True, eager, id="a rank does neither"),
        pytest.param(3, 4, True, checkpointed, id="checkpointed"),
        pytest.param(3, 4, True, compiled, id="compiled"),
    ],
)
def test_expert_parallelism(on_two_ranks, first_share, highest, average, run):
    on_two_ranks(_expert_parallel, first_share, highest, average, run)


def _expert_parallelism_saves_no_result():
    layer = expert_memory.module().shard(mesh_of(2))
    weights = [weight.to_local() for weight in layer.parameters()]
    saved = torch.tensor(expert_memory.saved_for_a_token(layer, *expert_memory.inputs(), weights))
    assert mean_over_ranks(saved) <= 1.15 * expert_memory.TOP_K * (expert_memory.WIDTH + 2 * expert_memory.INNER)


def test_expert_parallelism_saves_no_result(on_two_ranks):
    on_two_ranks(_expert_parallelism_saves_no_result)


def _experts_on_dtensors(by_expert, placement, tokens):
    single, *inputs = experts_and_inputs(tokens)
    model = (
        copy.deepcopy(single).shard(mesh_of(2)) if by_expert else distribute_module(copy.deepcopy(single), mesh_of(2))
    )
    x, indices, probs = (distribute_tensor(value, mesh_of(2), [placement]) for value in inputs)
    with CommDebugMode() as communication:
        actual = model(x.requires_grad_(), indices, probs)
    if placement == Shard(0):
        assert communication.get_total_counts() == (4 if by_expert else 0)  # counts, rows, weights, results
    assert actual.placements == (placement,)
    expected = single(inputs[0].requires_grad_(), *inputs[1:])
    actual.full_tensor().sin().sum().backward()
    expected.sin().sum().backward()
    assert_close([actual.full_tensor(), x.grad.full_tensor()], [expected, inputs[0].grad])
    assert_same_gradients(model, single)


@pytest.mark.parametrize("by_expert", [False, True])
@pytest.mark.parametrize(("placement", "tokens"), [(Shard(0), 7), (Shard(0), 1), (Replicate(), 7)], ids=str)
def test_experts_on_dtensors(on_two_ranks, by_expert, placement, tokens):
    on_two_ranks(_experts_on_dtensors, by_expert, placement, tokens)


def _compiled_experts_on_dtensors():
    single, *inputs = experts_and_inputs(8)
    model = torch.compile(distribute_module(copy.deepcopy(single), mesh_of(2)), fullgraph=True, backend="aot_eager")
    with torch.compiler.config.patch(cache_key_tag=""):
        actual = model(*(distribute_tensor(value, mesh_of(2), [Replicate()]) for value in inputs))
        dist.all_gather_object(tags := [None, None], torch.compiler.config.cache_key_tag)
    assert tags[0] != tags[1]
    assert_close(actual.full_tensor(), single(*inputs))


def test_compiled_experts_on_dtensors(on_two_ranks):
    on_two_ranks(_compiled_experts_on_dtensors)


def _whole_model_on_dtensors():
    single, x = Model(), torch.randn(4, 5, STREAMS * WIDTH)
    model = distribute_module(copy.deepcopy(single), mesh_of(2))
    expected, loss = single(x), model(distribute_tensor(x, mesh_of(2), [Shard(0)])).full_tensor()
    expected.backward()
    loss.backward()
    assert_close(loss, expected)
    assert_same_gradients(model, single)


def test_whole_model_on_dtensors(on_two_ranks):
    on_two_ranks(_whole_model_on_dtensors)


def _meta_init_and_mixed_precision():
    model, grid = Model(device="meta"), mesh_of(1, 2)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    fully_shard(model.layer.block.experts.shard(grid["ep"]), mesh=grid["dp"], mp_policy=policy)
    fully_shard(model, mesh=mesh_of(2), mp_policy=policy).to_empty(device="cpu")
    torch.manual_seed(dist.get_rank())
    for module in model.modules():
        if type(module).__name__.removeprefix("FSDP") in hmops.nn.__all__:
            module.reset_parameters()
    assert_close(model.layer.branch_beta.full_tensor(), Model().layer.branch_beta.detach())
    model(torch.randn(2, 5, STREAMS * WIDTH)).backward()
    assert all(grad.dtype == torch.float32 and 0 < grad.norm() < 100 for grad in gradients(model).values())
    assert model.layer.block.gate.bias.dtype == torch.float32


def test_meta_init_and_mixed_precision(on_two_ranks):
    on_two_ranks(_meta_init_and_mixed_precision)


def _bias_update():
    single, indices = hmops.nn.MegaGate(hidden_size=4, num_experts=8, top_k=2), torch.randint(8, (11, 2))
    by_group, by_dtensor = copy.deepcopy(single), distribute_module(copy.deepcopy(single), mesh_of(2))
    single.update_bias(indices)
    by_group.update_bias(indices.chunk(2)[dist.get_rank()], group=dist.group.WORLD)
    by_dtensor.update_bias(distribute_tensor(indices, mesh_of(2), [Shard(0)]))
    assert_close([by_group.bias, by_dtensor.bias.full_tensor()], [single.bias] * 2)


def test_bias_update_counts_every_rank(on_two_ranks):
    on_two_ranks(_bias_update)


def _refusals():
    experts, x, indices, probs = experts_and_inputs(4)
    with pytest.raises(ValueError, match="mesh has 2 dimensions, expected one"):
        experts.shard(mesh_of(1, 2))
    with pytest.raises(ValueError, match="mesh has 2 ranks, expected a divisor of 3 experts"):
        hmops.nn.GroupedExperts(hidden_size=2, intermediate_size=2, num_experts=3).shard(mesh_of(2))
    experts.shard(mesh_of(2))
    with pytest.raises(ValueError, match="DTensors already"):
        experts.shard(mesh_of(2))
    with pytest.raises(TypeError, match="expected all three inputs to be"):
        experts(distribute_tensor(x, mesh_of(2), [Shard(0)]), indices, probs)
    with pytest.raises(ValueError, match=r"routing_weights has shape \[4, 1\], expected \[4, 2\]"):
        experts(x, indices, probs[:, :1])


def test_refusals(on_two_ranks):
    on_two_ranks(_refusals)


def _patched_deepseek():
    from hmops.integrations.transformers import patch
    from tests.integrations.tiny import batch, tiny_model

    stock, inputs = tiny_model(), batch(rows=4)
    model = patch(copy.deepcopy(stock))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh_of(2))
    expected = stock(**inputs).loss
    loss = model(**{name: value.chunk(2)[dist.get_rank()] for name, value in inputs.items()}).loss
    expected.backward()
    loss.backward()
    assert_close(mean_over_ranks(loss), expected)
    assert_same_gradients(model, stock)


def test_patched_deepseek_under_fsdp(on_two_ranks):
    on_two_ranks(_patched_deepseek)


def example_losses(ranks, example=EXAMPLE, steps=10):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [*launcher, f"--nproc-per-node={ranks}", example, f"--steps={steps}"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]


def test_example_learns_alike_on_one_rank_and_two():
    first, last = example_losses(2)
    assert last < first - 1
    assert [first, last] == pytest.approx(example_losses(1), abs=2e-3)


@pytest.mark.parametrize("dropped", [(0, 7, 8, 17), tuple(range(8))], ids=["some", "a rank's all"])
def test_dropped_slots_do_not_travel(on_two_ranks, dropped):
    on_two_ranks(_expert_parallel, 4, 4, False, eager, dropped)
