"""Under vmap, all the samples go through one launch."""

import pytest
import torch
from torch.func import grad, vmap

pytest.importorskip("triton")

import hmops
from hmops.testing._catalogue import RECORDS
from tests.backends.records import each_of
from tests.kernels.triton.compilation.check import CHIPS
from tests.kernels.triton.compilation.record import submissions
from tests.kernels.triton.targets import TARGETS
from tests.repeats import is_another_layout, repeats

each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.id)


def mapped_args(record, axes, samples, dtype):
    each = zip(*(record.args(dtype, seed=seed) for seed in range(samples)), strict=True)
    return [values[0] if axis is None else torch.stack(values) for values, axis in zip(each, axes, strict=True)]


def like(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def launches(function, args):
    """Of its forward and backward."""
    return submissions(function, [like(*arg.shape, dtype=arg.dtype) for arg in args], CHIPS["Ascend910B2"])


@each_of(RECORDS)
def test_the_launches_do_not_depend_on_the_samples(record):
    count = len(record.args())
    for mapped in [range(count), *([i] for i in range(count))]:
        axes = tuple(0 if i in mapped else None for i in range(count))
        two, five = (launches(vmap(record.call, axes), mapped_args(record, axes, n, torch.bfloat16)) for n in (2, 5))
        if record.name.startswith("linear_log_probs") and len(two) != len(five):  # its launches go by tiles of logits
            assert 5 * len(two) == 2 * len(five), axes
        else:
            assert 0 < len(two) == len(five), axes


@each_target
@each_of(RECORDS)
@pytest.mark.parametrize("shared", ["none", "first", "others"])
@repeats(
    "the first layout, which launches the same kernels",
    lambda target, record, shared: target.slow and shared != "none" and is_another_layout(record),
)
def test_mapped_calls_agree_with_float64(on, record, shared):
    count, dtype = len(record.args()), torch.bfloat16 if shared == "none" else torch.float32
    axes = {"none": (0,) * count, "first": (None, *[0] * (count - 1)), "others": (0, *[None] * (count - 1))}[shared]
    axes = axes if count > 1 else (1,)
    args = mapped_args(record, axes, 2, dtype) if count > 1 else [mapped_args(record, axes, 2, dtype)[0].movedim(0, 1)]
    on.check(vmap(record.call, axes), *args)


def layer_loss(parameters, x):
    phi, alpha, beta, router, gate_up, down = parameters
    hidden, h_post, h_res, residual = hmops.mhc_pre(x, phi, alpha, beta, 2, sinkhorn_iters=2)
    _, weights, indices = hmops.mega_gate(hidden, router, x.new_zeros(4), top_k=2, routed_scaling_factor=1.5)
    y = hmops.moe_experts(hidden, indices, weights, gate_up, down)
    return hmops.mhc_post(y, residual, h_post, h_res, 2).square().mean()


def layer_args(samples):
    shapes = (8, 12), (3,), (8,), (4, 6), (4, 6, 10), (4, 5, 6)
    return *(0.4 * torch.randn(shape) for shape in shapes), torch.randn(samples, 3, 12)


def per_sample_gradients(*args):
    return vmap(grad(layer_loss), (None, 0))(args[:-1], args[-1])


def test_a_layers_per_sample_gradients_take_as_many_launches_as_its_gradient():
    *parameters, x = layer_args(1)
    with torch.no_grad():  # which torch.func's own gradients ignore
        plain = launches(lambda *args: grad(layer_loss)(args[:-1], args[-1]), [*parameters, x[0]])
        for samples in (2, 5):
            assert len(launches(per_sample_gradients, layer_args(samples))) == len(plain)


@each_target
@pytest.mark.parametrize("samples", [0, 3])
def test_a_layers_per_sample_gradients(on, samples):
    *parameters, x = layer_args(samples)
    found = on.forward(per_sample_gradients, *parameters, x)
    with hmops.backend("reference"):
        looped = [grad(layer_loss)(tuple(parameters), sample) for sample in x]
    assert [gradient.shape[1:] for gradient in found] == [parameter.shape for parameter in parameters]
    torch.testing.assert_close(list(zip(*found, strict=True)), looped)


def test_large_operands_that_the_samples_share_are_not_copied_for_each():
    """Even those that need one copy, since their rows are not contiguous. Each has at most 1 MiB."""

    def calls(x, weight, bias, ends, slots, probs):
        teacher = x.view(64, 1, -1)
        student = probs.view(64, 1, 1), probs.view(64, 1, 1), probs.view(64, 1)
        lengths = {"query_lengths": ends, "key_lengths": ends}
        x, weight = x[:, ::2], weight[:, ::2, ::2]
        return (
            hmops.grouped_matmul(x, weight, None, ends),
            hmops.mega_gate(x, weight[0].mT, bias, top_k=2, routed_scaling_factor=1.0)[1],
            hmops.mhc_head(x, weight[0].mT[:2], bias[:1], bias[:2], 2),
            hmops.moe_token_unpermute(x, slots, probs.view(1, 64)),
            hmops.dsa_dense_indexer_kl_loss(*student, teacher, teacher, None, None, None, scale=1.0, **lengths),
        )

    args = like(64, 2**13), like(2, 2**13, 32), like(9, 16), like(9, 2, dtype=torch.int64)
    args += like(9, 64, dtype=torch.int32), like(9, 64)
    mapped = vmap(calls, (None, None, 0, 0, 0, 0))
    for kernel, _, arguments in submissions(mapped, [arg.detach() for arg in args], CHIPS["Ascend910B2"]):
        for name in {"a", "b", "x", "permuted", "query", "key"} & arguments.keys():
            assert arguments[name].untyped_storage().nbytes() <= 2**20, (kernel.fn.__name__, name)
