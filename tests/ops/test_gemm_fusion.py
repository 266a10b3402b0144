"""When gemm_fusion adds into main_grad, and when it refuses. tests/backends checks the sum itself on each backend."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import hmops
from hmops.core.dispatch.observers import observe

ENDS = torch.tensor([2, 6])


@pytest.fixture
def parameter():
    parameter = torch.nn.Parameter(torch.randn(2, 3, 4))
    parameter.main_grad = torch.zeros(2, 3, 4)
    yield parameter
    torch.compiler.reset()


def fused(x, weight, owner=None):
    return hmops.grouped_matmul(x, weight, None, ENDS, gemm_fusion=True, original_weight=owner)


def maybe_compiled(function, compiled):
    return torch.compile(function, backend="aot_eager") if compiled else function


@pytest.mark.parametrize("compiled", [False, True])
def test_a_transposed_copy_is_refused(parameter, compiled):
    layer = maybe_compiled(lambda x: fused(x, parameter.mT.contiguous(), parameter), compiled)
    with pytest.raises(ValueError, match="weight's layout in original_weight is unknown"):
        layer(torch.ones(6, 4)).sum().backward()
    assert not parameter.main_grad.any()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("form", ["transposed", "detached"])
def test_views_of_the_parameter_are_served(parameter, form, compiled):
    def layer(x):
        return fused(x, parameter.mT if form == "transposed" else parameter.detach(), parameter)

    x = torch.randn(6, 4 if form == "transposed" else 3, requires_grad=True)
    (torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer)(x).sum().backward()
    sums = torch.stack([x[:2].sum(0), x[2:].sum(0)])
    torch.testing.assert_close(parameter.main_grad, sums.unsqueeze(1 if form == "transposed" else 2).expand(2, 3, 4))


def test_asking_for_dx_and_then_for_dw_adds_once(parameter):
    x = torch.ones(6, 3, requires_grad=True)
    loss = fused(x, parameter).sum()
    torch.autograd.grad(loss, x, retain_graph=True)
    assert not parameter.main_grad.any()
    torch.autograd.grad(loss, parameter)
    assert parameter.main_grad[:, 0, 0].tolist() == [2, 4]


def tangent(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x))).tangent


def exported(layer, x):
    class Module(torch.nn.Module):
        def forward(self, x):
            return layer(x)

    return torch.export.export(Module(), (x,)).module()(x)


@pytest.mark.parametrize("transform", [tangent, exported, lambda layer, x: torch.func.jvp(layer, (x,), (x,))[1]])
def test_transforms_refuse_the_side_effect_and_serve_the_plain_op(parameter, transform):
    x = torch.randn(6, 3)
    with pytest.raises(RuntimeError, match="a side effect"):
        transform(lambda x: fused(x, parameter), x)
    parameter.main_grad = None
    torch.testing.assert_close(transform(lambda x: fused(x, parameter), x), fused(x, parameter))


def sums(parameter):
    return parameter.main_grad[:, 0, 0].tolist()


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_overwrite_main_grad(parameter, backend, compiler):
    def layer(ends):
        return hmops.grouped_matmul(torch.ones(6, 3), parameter, None, ends, gemm_fusion=True)

    layer = torch.compile(layer, backend=compiler, fullgraph=True) if compiler else layer
    parameter.main_grad.fill_(torch.nan)
    parameter.overwrite_main_grad = True
    with hmops.backend(backend):
        first, second = layer(ENDS), layer(torch.tensor([0, 5]))
        assert parameter.main_grad.isnan().all()
        first.sum().backward()
        assert sums(parameter) == [2, 4]
        second.sum().backward()
        assert sums(parameter) == [0, 5]
        parameter.overwrite_main_grad = False
        layer(ENDS).sum().backward()
    assert sums(parameter) == [2, 9]


def test_overwriting_keeps_both_gradients_of_a_weight_used_twice(parameter):
    parameter.main_grad.fill_(100)
    parameter.overwrite_main_grad = True
    (fused(torch.ones(6, 3), parameter) + fused(torch.ones(6, 3), parameter)).sum().backward()
    assert sums(parameter) == [4, 8]


@pytest.mark.parametrize("compiled", [False, True])
def test_megatrons_fsdp_is_asked_for_its_buffer_in_backward(parameter, compiled):
    stale, buckets = parameter.main_grad, []

    def get_main_grad():
        buckets.append(torch.full((2, 3, 4), torch.nan))
        return buckets[-1]

    parameter.get_main_grad, parameter.__fsdp_param__, parameter.overwrite_main_grad = get_main_grad, True, True
    loss = maybe_compiled(lambda x: fused(x.abs(), parameter).sum(), compiled)(torch.ones(6, 3))
    assert not buckets
    parameter.grad_added_to_main_grad = False  # as it does when it gathers the weight again
    loss.backward()
    assert parameter.main_grad is buckets[0]
    assert sums(parameter) == [2, 4]
    assert parameter.grad_added_to_main_grad
    assert not stale.any()
    assert not parameter.grad.any()  # which is what zero_out_wgrad asks for


@pytest.mark.parametrize("graphs", ["one", "two", "one beside eager code"])
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_compiled_weight_that_is_used_twice_is_overwritten_once(graphs, compiler):
    weight = torch.ones(2, 4, 3, requires_grad=True)
    weight.main_grad, weight.overwrite_main_grad = torch.full((2, 4, 3), 100.0), True

    def use(x):
        return hmops.grouped_matmul(x, weight, None, [2, 5], gemm_fusion=True)

    once, twice = (torch.compile(f, backend=compiler, fullgraph=True) for f in (use, lambda x: use(x) + use(x)))
    x = torch.ones(5, 4)
    for first, second in ((once, use), (use, once)):
        y = twice(x) if graphs == "one" else once(x) + once(x) if graphs == "two" else first(x) + second(x)
        y.sum().backward()
        assert weight.main_grad[:, 0, 0].tolist() == [4, 6]


@pytest.mark.parametrize("compiled", [False, True])
def test_reentrant_checkpoints_overwrite_once(parameter, compiled):
    parameter.overwrite_main_grad = True
    use, x = maybe_compiled(lambda x: fused(x, parameter), compiled), torch.ones(6, 3, requires_grad=True)
    for _ in range(2):
        sum((checkpoint(use, x, use_reentrant=True) for _ in range(2)), use(x)).sum().backward()
        assert sums(parameter) == [6, 12]


def nested(use, depth):
    return use if depth == 0 else lambda x: checkpoint(nested(use, depth - 1), x, use_reentrant=True)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("depths", [(2, 2), (0, 3, 1), (3, 0, 2)])
def test_nested_reentrant_checkpoints_overwrite_once(parameter, depths, compiled):
    parameter.overwrite_main_grad = True
    use, x = maybe_compiled(lambda x: fused(x, parameter), compiled), torch.ones(6, 3, requires_grad=True)
    for _ in range(2):
        sum(nested(use, depth)(x) for depth in depths).sum().backward()
        assert sums(parameter) == [2 * len(depths), 4 * len(depths)]


def test_a_backward_that_raised_does_not_stop_the_next_ones_from_overwriting(parameter):
    parameter.overwrite_main_grad = True
    use, x = nested(lambda x: fused(x, parameter), 1), torch.ones(6, 3, requires_grad=True)
    hook = x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        use(2 * x).sum().backward()
    hook.remove()
    for _ in range(2):
        use(x).sum().backward()
        assert sums(parameter) == [2, 4]


def test_asking_for_the_weight_alone_computes_no_dx(parameter):
    y = fused(torch.ones(6, 3, requires_grad=True), parameter)
    with observe((calls := []).append):
        torch.autograd.grad(y.sum(), parameter)
    assert [call.primitive.name for call in calls] == ["grouped_matmul_accumulate_"]
