import math
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hmops
from tests.backends.harness import assert_values, assert_zero

route = partial(hmops.mega_gate_route, top_k=2, routed_scaling_factor=1.0)
each_scoring = pytest.mark.parametrize("scoring_func", ["sqrtsoftplus", "sigmoid", "softmax"])


def identity_gate(logits, bias, **options):
    """The fused gate with a projection that changes nothing, so that it must route as `route` does."""
    weight = torch.eye(logits.shape[-1], device=logits.device)
    return hmops.mega_gate(logits, weight, bias, **{"top_k": 2, "routed_scaling_factor": 1.0} | options)[1:]


both_forms = pytest.mark.parametrize("gate", [route, identity_gate], ids=["route", "fused"])


@both_forms
def test_ties_go_to_the_lower_expert(on, dtype, gate):
    weights, indices = on.forward(gate, torch.zeros(1, 8, dtype=dtype), torch.zeros(8))
    assert indices.tolist() == [[0, 1]]
    assert_values(weights, 0.5)


@each_scoring
def test_ties_hold_across_vector_lanes_and_tails(on, scoring_func):
    logits = on.draw()(5, 1).repeat(1, 75)
    logits[:, [74, 33, 9, 64]] += 1
    _, indices = on.forward(route, logits, torch.zeros(75), top_k=6, scoring_func=scoring_func)
    assert indices.tolist() == [[9, 33, 64, 74, 0, 1]] * 5


def test_ties_do_not_flip_on_recompute(on):
    logits, bias = on.draw().integers(2, 9, 20).to(on.dtype), torch.zeros(20)
    cotangents = [torch.randn(9, 2), None]
    (_, indices), (gradient, _) = on.vjp(route, logits, bias, cotangents=cotangents)
    recomputed = partial(checkpoint, route, use_reentrant=False)
    assert torch.equal(on.vjp(recomputed, logits, bias, cotangents=cotangents)[1][0], gradient)
    assert torch.equal(indices, logits.argsort(dim=-1, descending=True, stable=True)[:, :2])
    assert torch.equal(gradient.nonzero()[:, 1].view(9, 2), indices.sort().values)
    assert torch.equal(on.forward(route, logits[4:5], bias)[1], indices[4:5])


def test_slots_fall_by_biased_score_and_the_bias_only_selects(on):
    logits, bias = torch.tensor([[3.0, 2.0, 1.0, 0.0]], dtype=on.dtype), torch.tensor([0.0, -5.0, 0.0, 5.0])
    (weights, indices), (_, d_bias) = on.vjp(route, logits, bias, cotangents=[torch.tensor([[1.0, 2.0]]), None])
    scores = torch.tensor([math.log(2), math.log1p(math.exp(3))]).sqrt()
    assert indices.tolist() == [[3, 0]]
    assert_values(weights, scores / scores.sum())
    assert_zero(d_bias)


@both_forms
def test_the_negative_tail_is_accurate(on, dtype, gate):
    weights, indices = on.forward(gate, torch.tensor([[-20, -21, -30, -30]], dtype=dtype), torch.zeros(4))
    assert indices.tolist() == [[0, 1]]
    assert_values(weights, [0.622459, 0.377541])


@both_forms
@pytest.mark.parametrize(
    "row", [[-110, 0, 1, 2], [-80, -81, -83, -86], [-110, -111, -120, -130], [-1e4, -2e3, 30, 1e4]], ids=str
)
def test_underflow_leaves_weights_and_gradients_right(on, gate, row):
    logits = torch.tensor([row], dtype=on.dtype)
    (weights, _), (gradient, _) = on.vjp(gate, logits, torch.zeros(4), top_k=4, cotangents=[torch.randn(1, 4), None])
    assert gradient.isfinite().all()
    assert weights[0, 0] > 0
    on.check(route, logits, torch.arange(4.0) * 200, top_k=4)


@each_scoring
def test_a_row_with_no_score_has_finite_gradients(on, scoring_func):
    logits = torch.full((2, 5), -1e4, dtype=on.dtype)
    on.check(route, logits, torch.arange(5.0), scoring_func=scoring_func)


@each_scoring
@pytest.mark.parametrize("columns", [[0], [36], [3, 17], list(range(37))], ids=["first", "last", "two", "all"])
def test_a_nan_row_stays_in_range_and_touches_no_other(on, scoring_func, columns):
    clean, bias = on.draw()(5, 37), torch.zeros(37)
    dirty = clean.clone()
    dirty[2, columns] = torch.nan
    options = {"top_k": 4, "scoring_func": scoring_func, "cotangents": [torch.randn(5, 4), None]}
    (weights, indices), (gradient, _) = on.vjp(route, dirty, bias, **options)
    assert len(set(indices[2].tolist()) & set(range(37))) == 4
    assert weights[2].isnan().all()
    outputs, grads = on.vjp(route, clean, bias, **options)
    for result, expected in zip((weights, indices, gradient), (*outputs, grads[0]), strict=True):
        assert torch.equal(result[[0, 1, 3, 4]], expected[[0, 1, 3, 4]])


def test_a_nan_token_stays_in_range_in_the_fused_gate(on):
    hidden, weight = on.draw()(3, 8), on.draw()(9, 8)
    hidden[1, 5] = torch.nan
    _, weights, indices = on.forward(hmops.mega_gate, hidden, weight, torch.zeros(9), top_k=3, routed_scaling_factor=1)
    assert len(set(indices[1].tolist()) & set(range(9))) == 3
    assert weights.isnan().tolist() == [[False] * 3, [True] * 3, [False] * 3]


def test_experts_masked_by_minus_infinity_are_still_distinct(on):
    bias = torch.full((19,), -torch.inf).index_fill(0, torch.tensor([7]), 0)
    _, indices = on.forward(route, on.draw()(2, 19), bias, top_k=4)
    assert indices.tolist() == [[7, 0, 1, 2]] * 2


@both_forms
def test_the_bias_is_added_wide(on, dtype, gate):
    """In bfloat16 or float16 all of these biased scores would tie, and experts 0 and 1 would win."""
    fine = torch.arange(8) * 2.0**-9
    assert on.forward(gate, torch.zeros(1, 8, dtype=dtype), 64 + fine)[1].tolist() == [[7, 6]]
    assert on.forward(gate, fine[None].to(dtype), torch.full((8,), 64, dtype=dtype))[1].tolist() == [[7, 6]]


@both_forms
def test_one_expert_is_not_normalised_unless_asked(on, gate):
    logits, bias = torch.tensor([[0.0, 3.0]], dtype=on.dtype), torch.zeros(2)
    options = {"top_k": 1, "routed_scaling_factor": 2.5}
    assert_values(on.forward(gate, logits, bias, **options)[0], 2.5 * math.log1p(math.exp(3)) ** 0.5)
    assert_values(on.forward(gate, logits, bias, normalize_top1=True, **options)[0], 2.5)
    on.check(gate, logits, bias, **options)
    on.check(gate, logits, bias, normalize_top1=True, **options)


@both_forms
@pytest.mark.filterwarnings("ignore:.*ignores image_mask")
def test_image_tokens_take_the_vision_bias(on, gate):
    logits, mask = torch.zeros(2, 1, 4, dtype=on.dtype), torch.tensor([[False], [True]])
    text, vision = torch.tensor([1.0, 2.0, 0.0, 0.0]), torch.tensor([0.0, 0.0, 2.0, 1.0])
    assert on.forward(gate, logits, text, vision_bias=vision, image_mask=mask)[1].tolist() == [[1, 0], [2, 3]]
    assert on.forward(gate, logits, text, vision_bias=vision)[1].tolist() == [[1, 0], [1, 0]]
    assert on.forward(gate, logits, text, image_mask=mask)[1].tolist() == [[1, 0], [1, 0]]


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (5, 5), (17, 17), (256, 6), (384, 8)])
def test_expert_counts(on, experts, top_k):
    draw = on.draw()
    options = {"top_k": top_k, "routed_scaling_factor": 1.5}
    on.check(hmops.mega_gate, draw(3, 33), draw(experts, 33, scale=0.2), draw(experts, wide=True), **options)


def test_parameters_in_other_dtypes(on, dtype):
    for other in set(on.target.dtypes) - {dtype}:
        hidden, draw = on.draw(dtype)(5, 9), on.draw(other, seed=1)
        on.check(hmops.mega_gate, hidden, draw(6, 9), draw(6), top_k=2, routed_scaling_factor=1.0)


def test_results_do_not_depend_on_the_plan(on):
    draw = on.draw()
    gate = partial(hmops.mega_gate, top_k=2, routed_scaling_factor=1.0)
    operands = draw(11, 8), draw(6, 8), draw(6)
    expected = on.forward(gate, *operands)
    for workers in (1, 4, 48):
        plan = hmops.build_mega_gate_plan(on.target.device, num_workers=workers)
        assert all(map(torch.equal, on.forward(gate, *operands, plan), expected))


def test_no_tokens(on):
    operands = on.draw()(0, 8), on.draw()(6, 8), torch.zeros(6)
    outputs, grads = on.vjp(hmops.mega_gate, *operands, top_k=2, routed_scaling_factor=1.0)
    assert [output.shape for output in outputs] == [(0, 6), (0, 2), (0, 2)]
    assert_zero(grads[1])
