"""Groups of experts, given experts and dropped slots."""

import pytest
import torch

import hmops
from tests.backends.harness import assert_values, assert_zero
from tests.backends.test_gate import both_forms, each_scoring, route

BEST_OF_THREE = {"scoring_func": "sigmoid", "num_groups": 3, "top_k_groups": 1}


def chosen(on, gate, logits, bias, **options):
    return on.forward(gate, torch.as_tensor(logits, dtype=on.dtype), torch.as_tensor(bias), **options)[1].tolist()


@both_forms
def test_a_groups_merit_is_the_sum_of_its_best(on, gate):
    call = on, gate, [[5, -5, 1, 1, 0, 0]], [0.0] * 6
    assert chosen(*call, **BEST_OF_THREE) == [[2, 3]]
    assert chosen(*call, **BEST_OF_THREE, group_top_k=1) == [[0, 1]]


def test_a_closed_group_is_never_chosen(on):
    options = BEST_OF_THREE | {"group_top_k": 1}
    assert chosen(on, route, [[0] * 6], [-4.0, -4, -3, -9, -5, -5], **options) == [[2, 3]]
    assert chosen(on, route, [[0] * 6], [0, 0, 0, 0, 1, -torch.inf], **options) == [[4, 5]]
    assert chosen(on, route, [[0] * 6], [-torch.inf] * 6, **options) == [[0, 1]]


@pytest.mark.parametrize(("groups", "width", "summed"), [(8, 32, 2), (5, 19, 3), (70, 1, 1), (2, 3, 3)])
def test_ties_go_to_the_lower_group_and_expert(on, groups, width, summed):
    logits, bias = torch.zeros(9, groups * width), on.draw().integers(3, groups * width).float()
    options = {"num_groups": groups, "top_k_groups": groups // 2, "group_top_k": summed, "top_k": 3}
    runs = bias.view(groups, width).tolist()
    best = sorted(range(groups), key=lambda run: -sum(sorted(runs[run])[-summed:]))[: groups // 2]
    expected = sorted((e for e in range(len(bias)) if e // width in best), key=lambda e: -bias[e])[:3]
    assert chosen(on, route, logits, bias, scoring_func="sigmoid", **options) == [expected] * 9


def test_a_nan_opens_its_group_and_reaches_the_weights(on):
    logits = torch.tensor([[3, 3, 0, 0, -9, torch.nan], [3, 3, 0, 0, -9, 0]], dtype=on.dtype)
    weights, indices = on.forward(route, logits, torch.zeros(6), **BEST_OF_THREE)
    assert indices.tolist() == [[5, 4], [0, 1]]
    assert weights.isnan().tolist() == [[True, True], [False, False]]


@both_forms
def test_weights_need_not_be_normalised(on, gate):
    options = {"scoring_func": "softmax", "routed_scaling_factor": 2.0, "normalize": False}
    assert_values(on.forward(gate, torch.zeros(1, 8, dtype=on.dtype), torch.zeros(8), **options)[0], 0.25)


@both_forms
@pytest.mark.parametrize("integers", [torch.int32, torch.int64])
def test_given_experts_keep_their_order_whatever_the_bias_and_groups(on, gate, integers):
    logits, given = torch.tensor([[0, 9, 0, 0, 1e4, 0]], dtype=on.dtype), torch.tensor([[0, 4]], dtype=integers)
    weights, indices = on.forward(gate, logits, torch.arange(6.0), expert_indices=given, **BEST_OF_THREE)
    assert (indices.tolist(), indices.dtype) == ([[0, 4]], torch.int64)
    assert_values(weights, [1 / 3, 2 / 3])


@each_scoring
@both_forms
def test_an_expert_given_twice_gets_both_gradients(on, gate, scoring_func):
    options = {"top_k": 3, "expert_indices": torch.tensor([[4, 0, 4], [1, 2, 2]]), "scoring_func": scoring_func}
    on.check(gate, on.draw()(2, 5), torch.zeros(5), **options)


@pytest.mark.parametrize("stray", [-1, 3, 2**32])
def test_a_given_expert_out_of_range_is_refused(on, stray):
    def call(logits, bias):
        return route(logits, bias, expert_indices=torch.tensor([[0, stray]]))

    with pytest.raises(ValueError, match=f"expert_indices holds {stray}, expected 0 to 2"):
        on.forward(call, on.draw()(1, 3), torch.zeros(3))


@pytest.mark.parametrize("integers", [torch.int32, torch.int64])
def test_dropped_slots_sort_last(on, integers):
    def layer(tokens, indices, weight):
        rows, order = hmops.moe_token_permute(tokens, indices)
        return hmops.moe_token_unpermute(hmops.grouped_matmul(rows, weight, None, [1, 1], 0, 1), order), order

    tokens, weight = torch.tensor([[1], [2], [3], [4]], dtype=on.dtype), torch.tensor([[[10]], [[100]]], dtype=on.dtype)
    y, order = on.forward(layer, tokens, torch.tensor([[-1], [1], [-1], [0]], dtype=integers), weight)
    assert (y.flatten().tolist(), order.tolist()) == ([0, 200, 0, 40], [2, 1, 3, 0])


def test_dropped_slots_add_nothing_even_beside_nan(on):
    draw, indices = on.draw(), torch.tensor([[-1, -1], [1, -1], [-1, 0]])
    tokens, probs, weights = draw(3, 4), draw(3, 2, wide=True), (draw(2, 4, 6), draw(2, 3, 4))
    kept = tokens[1:], indices[indices >= 0][:, None], probs[indices >= 0][:, None]
    (expected,), (d_tokens, d_probs, *d_weights) = on.vjp(hmops.moe_experts, *kept, *weights)
    tokens[0], probs[indices < 0] = torch.nan, torch.nan
    (y,), found = on.vjp(hmops.moe_experts, tokens, indices, probs, *weights)
    for unused in (y[0], found[0][0], found[1][indices < 0]):
        assert_zero(unused)
    torch.testing.assert_close(
        [y[1:], found[0][1:], found[1][indices >= 0][:, None], *found[2:]], [expected, d_tokens, d_probs, *d_weights]
    )
