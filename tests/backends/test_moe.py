import pytest
import torch

import hmops
from tests.backends.harness import assert_values, assert_zero


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_the_sort_is_stable(on, index_dtype):
    tokens = torch.tensor([[1], [2], [3]], dtype=on.dtype).repeat(1, 19)
    indices = torch.tensor([[2, 0], [0, 2], [0, 0]], dtype=index_dtype)
    permuted, order = on.forward(hmops.moe_token_permute, tokens, indices)
    assert_values(permuted, [[1], [2], [3], [3], [1], [2]], 0)
    assert order.tolist() == [4, 0, 1, 5, 2, 3]


def test_unpermute_without_probs_undoes_permute(on, dtype):
    tokens, indices = on.draw(dtype)(9, 17), on.draw().integers(300, 9, 3)
    permuted, order = on.forward(hmops.moe_token_permute, tokens, indices)
    assert torch.equal(on.forward(hmops.moe_token_unpermute, permuted, order), tokens.repeat_interleave(3, 0))
    on.check(hmops.moe_token_unpermute, permuted, order)


def test_narrow_probs(on, dtype):
    draw = on.draw(dtype)
    on.check(hmops.moe_token_unpermute, draw(24, 33), draw.permutation(24).long(), draw(3, 8))


@pytest.mark.parametrize("order", [[0, 1, 3], [0, -1, 2], [0, 1, 1]], ids=str)
def test_an_order_that_is_no_permutation_is_refused(on, order):
    with pytest.raises(ValueError, match="expected a permutation"):
        on.forward(lambda rows: hmops.moe_token_unpermute(rows, torch.tensor(order)), on.draw()(3, 4))


@pytest.mark.parametrize("limit", [None, 7.0])
def test_swiglu_far_from_zero(on, dtype, limit):
    gate = torch.tensor([-1e4, -200, -90, -20, 0, 20, 200, 1e4])
    on.check(hmops.swiglu, torch.stack([gate, torch.full((8,), 1.5)], -1).to(dtype), limit=limit)
    on.check(hmops.swiglu, on.draw(dtype)(6, 35, scale=4), 0, limit)


def test_swiglu_passes_a_gradient_at_its_limit_as_clamp_does(on):
    _, (gradient,) = on.vjp(hmops.swiglu, torch.tensor([[2, -2], [3, -3]], dtype=on.dtype), limit=2.0)
    assert gradient[0].all()
    assert_zero(gradient[1])


def test_swiglu_does_not_clamp_nan_away(on):
    x = torch.tensor([[torch.nan, 1], [1, torch.nan]], dtype=on.dtype)
    assert on.forward(hmops.swiglu, x, limit=2.0).isnan().all()


def test_an_expert_with_no_token_has_zero_gradients(on):
    draw = on.draw()
    indices = torch.tensor([[0, 2], [2, 0], [2, 2]])
    operands = draw(3, 4), indices, draw(3, 2, wide=True), draw(4, 4, 6), draw(4, 3, 4)
    _, (_, _, *d_weights) = on.vjp(hmops.moe_experts, *operands)
    for gradient in d_weights:
        assert_zero(gradient[1::2])
        assert gradient[::2].all()


@pytest.mark.parametrize("frozen", [(), (3, 4), (0, 2, 3), (0, 3)], ids=["none", "weights", "all-but-down", "z"])
@pytest.mark.parametrize("limit", [None, 0.5])
def test_an_expert_layer_gives_just_the_gradients_that_are_wanted(on, dtype, limit, frozen):
    """Quarters multiply exactly, so no first product is rounded to the other side of the limit."""
    draw = on.draw(dtype)
    x, gate_up = (draw(*shape).mul(2).round() / 4 for shape in [(5, 4), (3, 4, 38)])
    operands = [x, draw.integers(4, 5, 3) - 1, draw(5, 3, wide=True), gate_up, draw(3, 19, 4)]

    def layer(*args):
        return hmops.moe_experts(*(arg.detach() if i in frozen else arg for i, arg in enumerate(args)), limit=limit)

    on.check(layer, *operands)
