"""Every op on DTensors gives one process's values and gradients, however its operands lie."""

import itertools
import subprocess
import sys
import uuid

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import hmops
from hmops.testing._catalogue import RECORDS
from tests.distributed.ranks import mesh_of
from tests.repeats import repeats

BY_NAME = {record.name: record for record in RECORDS}
R, S0, S1, S2 = Replicate(), Shard(0), Shard(1), Shard(2)

# The operands' placements (None leaves one plain), and the placements that the outputs must have with no communication.
FREE = [
    ("mega_gate", [S0, R, None, None, S0], [S0] * 3),
    ("mega_gate_route", [S0, None], [S0] * 2),
    ("mega_gate-groups", [S0, R, None], [S0] * 3),
    ("mega_gate_route-given-softmax", [S0, R, S0], [S0] * 2),
    ("grouped_matmul", [S0, R, R, None], [S0]),
    ("grouped_matmul", [R, S0, S0, None], [Partial()]),
    ("grouped_matmul", [R, S2, S1, R], [S1]),
    ("grouped_matmul-type2", [S1, S0, None], [Partial()]),
    ("grouped_matmul-type2", [S0, R, None], [S1]),
    ("grouped_matmul-type2", [R, S1, None], [S2]),
    ("grouped_matmul-fp8", [S0, R, R, R, None], [S0]),
    ("grouped_matmul-fp8", [R, S0, S0, S0, None], [Partial()]),
    ("grouped_matmul-fp4-transposed", [R, S0, S0, None], [Partial()]),
    ("mhc_pre", [S0, R, R, R, R], [S0] * 4),
    ("sinkhorn", [S0], [S0]),
    ("mhc_post", [S0] * 4, [S0]),
    ("mhc_head", [S0, R, R, R, R], [S0]),
    ("dsa_dense_indexer_kl_loss-bsnd", [S0] * 7 + [None], [Partial()]),
    ("dsa_sparse_attention", [S2, R, R, S0, R, None], [S2]),
    ("dsa_sparse_attention-mla", [S2, R, S2, R, R, None], [S2]),
    ("moe_token_permute", [S1, R], [S1, R]),
    ("moe_token_unpermute", [S1, R, None], [S1]),
    ("swiglu", [S0], [S0]),
    ("linear_log_probs", [S0, R, S0], [S0]),
]


def spread(tensor, placement, mesh=None):
    if placement is None:
        return tensor
    if placement == Partial():  # in unequal parts, so that neither alone can pass for half of the whole
        noise = torch.randn_like(tensor)
        return DTensor.from_local(tensor - noise if dist.get_rank() else noise, mesh_of(2), [placement])
    placements = placement if isinstance(placement, tuple) else [placement]
    return distribute_tensor(tensor, mesh or mesh_of(2), placements, src_data_rank=None)


def compare(call, args, differentiable, placements, mesh=None, transform=lambda call: call):
    """Returns the distributed outputs."""

    def run(call, operands, whole):
        leaves = [operand.detach().requires_grad_() for operand in operands[:differentiable]]
        outputs = call(*leaves, *operands[differentiable:])
        values = [whole(output) for output in outputs]
        loss = sum(value.sin().sum() for value in values if value.requires_grad)
        return outputs, values, [whole(gradient) for gradient in torch.autograd.grad(loss, leaves)] if leaves else []

    operands = [spread(arg, placement, mesh) for arg, placement in zip(args, placements, strict=True)]
    outputs, *actual = run(transform(call), operands, DTensor.full_tensor)
    _, *expected = run(call, args, lambda tensor: tensor)
    assert_close(actual, expected, rtol=1e-4, atol=1e-5, msg=lambda text: f"{placements}: {text}")
    return outputs


def check_record(name, placements, tokens=7, **options):
    record = BY_NAME[name]
    return compare(record.call, record.args(tokens=tokens), record.differentiable, placements, **options)


def _free(name, placements, expected):
    check_record(name, placements, tokens=8)
    assert [output.placements for output in check_record(name, placements)] == [(p,) for p in expected]
    operands = list(map(spread, BY_NAME[name].args(), placements))
    with torch.inference_mode(), CommDebugMode() as communication:
        BY_NAME[name].call(*operands)
    assert communication.get_total_counts() == 0


def sparse_stage(q, k, w, query, kv, gate, bias, sinks):
    entries = hmops.dsa_compress(kv, gate, bias, None)[0].unsqueeze(2)
    indices = hmops.dsa_indexer(q, k, w, None, None, 2, compress_ratio=2)[0]
    window = {"window_kv": kv.unsqueeze(2), "sliding_window": 3, "sinks": sinks, "compress_ratio": 2}
    output, *statistics = hmops.dsa_sparse_attention(query, entries, None, None, indices, 0.5, None, None, **window)
    teacher = query, entries, indices, *statistics, None, None
    return output, hmops.dsa_kl_loss(q, k, w, *teacher, None, None, 0.5, 1.0, compress_ratio=2)


def _sparse_stage_by_batch_row(batch):
    shapes = (6, 2, 4), (3, 1, 4), (6, 2), (6, 3, 5), (6, 5), (6, 5)
    args = *(torch.randn(batch, *shape) for shape in shapes), torch.randn(2, 5), torch.randn(3)
    placements = [S0] * 6 + [R] * 2
    assert [out.placements for out in compare(sparse_stage, args, 8, placements)] == [(S0,), (Partial(),)]
    operands = list(map(spread, args, placements))
    with torch.no_grad(), CommDebugMode() as communication:
        sparse_stage(*operands)
    assert (communication.get_total_counts() == 0) == (batch % 2 == 0)


@pytest.mark.parametrize("batch", [4, 3])
def test_the_sparse_stage_by_batch_row(on_two_ranks, batch):
    on_two_ranks(_sparse_stage_by_batch_row, batch)


@pytest.mark.parametrize(("name", "placements", "expected"), FREE, ids=[f"{case[0]}-{case[1]}" for case in FREE])
def test_splits_need_no_communication(on_two_ranks, name, placements, expected):
    on_two_ranks(_free, name, placements, expected)


def _double_backward(name, placements):
    record = BY_NAME[name]

    def product(operands, whole):
        leaves = [operand.detach().requires_grad_() for operand in operands[: record.differentiable]]
        outputs = record.call(*leaves, *operands[record.differentiable :])
        loss = sum(whole(output).sin().sum() for output in outputs if output.requires_grad)
        gradients = torch.autograd.grad(loss, leaves, create_graph=True)
        return list(map(whole, torch.autograd.grad(gradients, leaves, [leaf.detach().cos() for leaf in leaves])))

    found = product(list(map(spread, record.args(), placements)), DTensor.full_tensor)
    assert_close(found, product(record.args(), lambda tensor: tensor), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "placements"), {case[0]: case[1] for case in FREE}.items())
def test_double_backward(on_two_ranks, name, placements):
    on_two_ranks(_double_backward, name, placements)


def _any_placement(name):
    args = BY_NAME[name].args()
    for i, arg in enumerate(args):
        for placement in [*map(Shard, range(arg.ndim)), *[Partial()] * arg.is_floating_point()]:
            check_record(name, [placement if j == i else R for j in range(len(args))])
    for axis in (0, -1):
        check_record(name, [Shard(axis % arg.ndim) for arg in args])


@pytest.mark.parametrize("name", BY_NAME)
def test_any_placement_is_right(on_two_ranks, name):
    on_two_ranks(_any_placement, name)


def _gathering_ops_stay_sharded():
    assert check_record("moe_token_permute", [S0, S0])[0].placements == (S0,)
    assert check_record("moe_token_unpermute", [S0, S0, None])[0].placements == (S0,)
    assert check_record("moe_experts", [S0, S0, R, R, S0])[0].placements == (S0,)


def test_ops_that_gather_give_sharded_tokens_back(on_two_ranks):
    on_two_ranks(_gathering_ops_stay_sharded)


def _balance_losses():
    def losses(logits, indices, mask):
        switch = hmops.switch_balance_loss(logits[:, 0], indices[:, 0])
        return switch, hmops.sequence_balance_loss(logits, indices, mask=mask), hmops.router_z_loss(logits, mask=mask)

    for placement in (S0, S1):
        compare(losses, [torch.randn(3, 5, 4), torch.randint(4, (3, 5, 2)), torch.rand(3, 5) < 0.7], 1, [placement] * 3)


def test_the_balance_losses_are_those_of_all_the_tokens(on_two_ranks):
    on_two_ranks(_balance_losses)


def _empty_rank():
    for name, placements, expected in FREE:
        if expected[0] == S0 and name != "grouped_matmul":
            (output, *_) = check_record(name, placements, tokens=1)
            assert len(output.to_local()) == 1 - dist.get_rank()
    one_group = [torch.randn(1, 6), torch.randn(1, 6, 5)]
    for placements in ([S0, R], [R, S0], [S1, S1]):
        compare(lambda x, weight: [hmops.grouped_matmul(x, weight, None, [1])], one_group, 2, placements)


def test_a_rank_with_no_token_or_no_expert(on_two_ranks):
    on_two_ranks(_empty_rank)


def _leading_axes(placement):
    def layer(x, phi, alpha, beta, weight, bias):
        y, h_post, h_res, residual = hmops.mhc_pre(x, phi, alpha, beta, 2)
        _, weights, _ = hmops.mega_gate(y, weight, bias, top_k=2, routed_scaling_factor=1.0)
        return hmops.mhc_post(y, residual, h_post, h_res, 2), weights

    args = [torch.randn(shape) for shape in [(2, 4, 6), (8, 6), 3, 8, (5, 3), 5]]
    streams, weights = compare(layer, args, 5, [placement, R, R, R, R, None])
    assert streams.placements == (placement,)
    assert len(weights.to_local()) == 4


@pytest.mark.parametrize("placement", [S0, S1], ids=["batch", "sequence"])
def test_batch_or_sequence_shards(on_two_ranks, placement):
    on_two_ranks(_leading_axes, placement)


def _compiled(name, placements):
    check_record(name, placements, 8, transform=torch.compile(fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize(("name", "placements"), [FREE[i][:2] for i in (0, 4, 5, 10, 14)], ids=str)
@repeats("the plain weight, which shards alike", lambda name: name.startswith("grouped_matmul-fp"))
def test_compiled(on_two_ranks, name, placements):
    on_two_ranks(_compiled, name, placements)


def _shared_compile_cache(fresh_tag):
    x, weight, _, ends = BY_NAME["grouped_matmul"].args(tokens=8)
    operands = spread(x, S0), spread(weight, R), None, ends
    with torch.compiler.config.patch(cache_key_tag=fresh_tag):
        for rank in range(2):  # in turn, so that the second finds what the first has cached
            if rank == dist.get_rank():
                y = torch.compile(hmops.grouped_matmul, fullgraph=True)(*operands)
            dist.barrier()
    assert_close(y.full_tensor(), hmops.grouped_matmul(x, weight, None, ends))


def test_inductor_gives_no_rank_the_graph_of_another(on_two_ranks):
    on_two_ranks(_shared_compile_cache, uuid.uuid4().hex)


def _second_derivatives():
    def gradient(x):
        return torch.autograd.grad(hmops.swiglu(x).square().sum(), x, create_graph=True)

    compare(gradient, [torch.randn(6, 4)], 1, [S0])


def test_second_derivatives(on_two_ranks):
    on_two_ranks(_second_derivatives)


def _users_op():
    def scaled(x: Tensor, scale: Tensor) -> Tensor:
        return x * scale

    def vjp(d_y, x, scale):
        return d_y * scale, (d_y * x).sum(0)

    op = hmops.define_op("dtensor_test::scaled", scaled, vjp, lambda x: x, rows=("x",))
    (y,) = compare(lambda *args: [op(*args)], [torch.randn(5, 3), torch.randn(3)], 2, [S0, R])
    assert y.placements == (S0,)


def test_a_users_op_gets_its_rules(on_two_ranks):
    on_two_ranks(_users_op)


def _declared_axes():
    from tests.core import toy

    args = torch.randn(5, 2, 4), torch.randn(8, 2, 4), torch.tensor([6])
    for placements, expected in (([S0, R, None], S0), ([S1, S1, None], S1), ([R, S0, None], R), ([S2, S2, R], R)):
        outputs = compare(toy.best_key, args, 2, placements)
        assert [output.placements for output in outputs] == [(expected,)] * 2
        with CommDebugMode() as communication:
            toy.best_key(*map(spread, args, placements))
        assert (communication.get_total_counts() == 0) == (expected != R)

    def leading_sum(x: Tensor, count: Tensor) -> Tensor:
        return (x * (torch.arange(len(x)) < count)).sum()

    op = hmops.define_op(
        "dtensor_test::leading_sum",
        leading_sum,
        lambda d_y, wanted, count: d_y * (torch.arange(wanted.d_x.shape[0]) < count),
        lambda x: x._replace(shape=()),
        differentiable=["x"],
        host_inputs=["count"],
        axes={"x": "t"},
        summed="t",
        on_shard=lambda call, starts, count: call(count=count - starts["t"]),
    )
    (total,) = compare(lambda *args: [op(*args)], [torch.randn(7), torch.tensor([5])], 1, [S0, None])
    assert total.placements == (Partial(),)


def test_a_users_op_is_sharded_along_the_axes_that_it_declares(on_two_ranks):
    on_two_ranks(_declared_axes)


def _main_grad(placement):
    x, weight, bias, ends = BY_NAME["grouped_matmul"].args()
    hmops.grouped_matmul(x, weight.requires_grad_(), bias, ends).sum().backward()
    fused = spread(weight.detach(), R).requires_grad_()
    fused.main_grad = spread(torch.ones_like(weight), placement)
    hmops.grouped_matmul(spread(x, S0), fused, spread(bias, R), ends, gemm_fusion=True).sum().backward()
    assert_close(fused.main_grad.full_tensor(), weight.grad + 1)


@pytest.mark.parametrize("placement", [R, S0, Partial()], ids=str)
def test_main_grad(on_two_ranks, placement):
    on_two_ranks(_main_grad, placement)


def _refusals():
    x, weight, _, ends = BY_NAME["grouped_matmul"].args()
    with pytest.raises(TypeError, match="grouped_matmul: x is a plain tensor, expected a DTensor like weight"):
        hmops.grouped_matmul(x, spread(weight, S0), None, ends)
    with pytest.raises(ValueError, match=r"grouped_matmul: weight is on DeviceMesh.*, expected DeviceMesh.* like x"):
        hmops.grouped_matmul(spread(x, S0), spread(weight, (R, R), mesh_of(1, 2)), None, ends)
    with pytest.raises(ValueError, match="grouped_matmul: group_list covers 9 rows, expected at most 7"):
        hmops.grouped_matmul(spread(x, S0), spread(weight, R), None, [1, 2, 3, 9])
    with pytest.raises(ValueError, match=r"grouped_matmul: weight has shape \[4, 5, 6\], expected \[G, 6, N\]"):
        hmops.grouped_matmul(spread(x, S0), spread(weight.mT, S0), None, ends)


def test_refusals(on_two_ranks):
    on_two_ranks(_refusals)


def _two_mesh_dimensions():
    mesh, (x, weight, _, ends) = mesh_of(2, 2), BY_NAME["grouped_matmul"].args()
    splits = [(S0, R), (R, S0), (R, S2), (S1, S1)]
    for first, second in itertools.product(splits, repeat=2):
        placements = list(zip(first, second, strict=True))
        compare(lambda *operands: [hmops.grouped_matmul(*operands, None, ends)], [x, weight], 2, placements, mesh)
    check_record("mhc_pre", [(S0, S0), *[(R, S0)] * 4], mesh=mesh)
    check_record("moe_experts", [(S0, S1), (S0, R), (R, S0), (R, S0), (S0, R)], mesh=mesh)


def test_two_mesh_dimensions(on_four_ranks):
    on_four_ranks(_two_mesh_dimensions)


@pytest.mark.parametrize(
    "imports",
    [
        "import hmops; assert 'torch.distributed.tensor' not in sys.modules; import torch.distributed.tensor",
        "import torch.distributed.tensor, hmops",
    ],
    ids=["hmops first", "DTensor first"],
)
def test_rules_need_no_import_of_their_own(imports):
    program = f"import sys; {imports}; assert 'hmops.distributed.dispatch' in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
