"""gemm_fusion must add each gradient into main_grad exactly once."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hmops
from tests.backends.harness import assert_values, assert_zero
from tests.backends.test_grouped_matmul import both_list_types

SIZES = {"group_list": [3, 0, 5], "group_list_type": 1}


class Layer:
    """Small integers, whose products and sums are exact in every dtype."""

    def __init__(self, on, dtype=None, stored=(3, 6, 4)):
        draw, dtype = on.draw(), dtype or on.dtype
        x, d_y, parameter = ((draw.integers(7, *shape) - 3).to(dtype) for shape in ((10, 6), (10, 4), stored))
        self.gradient = torch.stack(
            [x[rows].float().T @ d_y[rows].float() for rows in map(slice, (0, 3, 3), (3, 3, 8))]
        )
        x[8:], d_y[8:] = torch.nan, torch.nan
        self.x, self.d_y, self.parameter = on.place((x.requires_grad_(), d_y, parameter.requires_grad_()))
        self.bucket = on.place(torch.full((3 + 72 + 2,), 0.5))

    def bind(self):
        self.parameter.main_grad = self.bucket[3:-2].view_as(self.parameter)
        return self

    def __call__(self, x, weight=None, groups=SIZES):
        weight = self.parameter if weight is None else weight
        return hmops.grouped_matmul(x, weight, gemm_fusion=True, original_weight=self.parameter, **groups)

    def assert_added(self, gradient):
        assert_values(self.bucket.cpu(), torch.nn.functional.pad(gradient.flatten(), (3, 2)) + 0.5, 0)
        assert self.parameter.grad_added_to_main_grad
        assert_zero(self.parameter.grad)


@both_list_types
def test_each_backward_adds_once(on, dtype, groups):
    layer = Layer(on, dtype).bind()
    with on.forced():
        for _ in range(2):
            layer(layer.x, groups=groups).backward(layer.d_y)
    layer.assert_added(2 * layer.gradient)
    d_x, _ = on.vjp(hmops.grouped_matmul, layer.x.detach(), layer.parameter.detach(), cotangents=[layer.d_y], **groups)[
        1
    ]
    assert_values(layer.x.grad.cpu(), 2 * d_x, 0)


def test_the_sum_is_not_rounded_to_the_operands_dtype(on, dtype):
    x, weight = on.place((torch.ones(2, 1, dtype=dtype), torch.ones(1, 1, 1, dtype=dtype, requires_grad=True)))
    weight.main_grad = on.place(torch.full((1, 1, 1), 4096.0))
    with on.forced():
        y = hmops.grouped_matmul(x, weight, None, [2], gemm_fusion=True)
        y.backward(y.new_tensor([[1.0], [2.0**-11]]))
    assert weight.main_grad.item() == 4097 + 2.0**-11


@pytest.mark.parametrize("layout", ["dense", "transposed", "strided"])
def test_a_bfloat16_buffer_is_rounded_once(on, dtype, layout):
    """256 + 1 + 2⁻⁸ is nearer to 258. Rounded first, the gradient would be 1, and the tie would go to 256."""
    x, weight = on.place((torch.ones(2, 40, dtype=dtype), torch.ones(2, 40, 70, dtype=dtype, requires_grad=True)))
    bucket = on.place(torch.full((2, 70, 80) if layout == "transposed" else (2, 40, 140), 256.0, dtype=torch.bfloat16))
    views = {"dense": lambda: bucket[..., :70], "transposed": lambda: bucket[..., :40].mT}
    weight.main_grad = views.get(layout, lambda: bucket[..., ::2])()
    with on.forced():
        y = hmops.grouped_matmul(x, weight, None, [0, 2], gemm_fusion=True)
        y.backward(y.new_tensor([[1.0], [2.0**-8]]).expand_as(y))
    assert weight.main_grad.cpu().flatten(1).unique(dim=1).tolist() == [[256], [258]]
    assert (bucket.cpu() != 256).sum() == 40 * 70


def test_a_weight_used_twice_adds_both(on):
    layer = Layer(on).bind()
    with on.forced():
        (layer(layer.x) + layer(2 * layer.x)).backward(layer.d_y)
    layer.assert_added(3 * layer.gradient)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_forward_does_not_add_twice(on, reentrant):
    layer = Layer(on).bind()
    with on.forced():
        checkpoint(layer, layer.x, use_reentrant=reentrant).backward(layer.d_y)
    layer.assert_added(layer.gradient)


def test_a_buffer_bound_just_before_backward_is_used(on):
    layer = Layer(on)
    with on.forced():
        y = layer(layer.x)
    layer.bind()
    with on.forced():
        y.backward(layer.d_y)
    layer.assert_added(layer.gradient)


def test_a_transposed_view_of_the_parameter(on):
    layer = Layer(on, stored=(3, 4, 6)).bind()
    with on.forced():
        layer(layer.x, layer.parameter.mT).backward(layer.d_y)
    layer.assert_added(layer.gradient.mT)


def test_a_reshaped_view_of_the_parameter(on):
    layer = Layer(on, stored=(18, 4)).bind()
    with on.forced():
        layer(layer.x, layer.parameter.view(3, 6, 4)).backward(layer.d_y)
    layer.assert_added(layer.gradient)


def test_without_a_buffer_it_is_the_plain_op(on):
    layer = Layer(on)
    with on.forced():
        layer(layer.x).backward(layer.d_y)
    assert_values(layer.parameter.grad.cpu(), layer.gradient, 0)
    assert not hasattr(layer.parameter, "grad_added_to_main_grad")


def test_compiled_code_does_not_lose_the_sum(on):
    eager, layer = Layer(on).bind(), Layer(on).bind()
    torch.compiler.reset()
    with on.forced():
        eager(eager.x).backward(eager.d_y)  # a backend that declines does so here, outside the compiler
        compiled = torch.compile(lambda x: layer(x), backend="aot_eager", fullgraph=True)
        for _ in range(2):
            compiled(layer.x).backward(layer.d_y)
    layer.assert_added(2 * layer.gradient)
