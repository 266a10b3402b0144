"""When gemm_fusion adds into main_grad, and when it refuses. tests/backends checks the sum itself on each backend."""

import pytest
import torch
from torch.autograd import forward_ad

import hmops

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
