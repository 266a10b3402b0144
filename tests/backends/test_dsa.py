import math

import pytest
import torch

import hmops
from hmops import dsa_dense_indexer_lse as indexer_lse
from tests.backends.harness import assert_values, assert_zero
from tests.backends.records import both_sizes, dsa_loss, dsa_operands

# An empty document, one with more queries than keys, one with fewer, one with no key, one with no query, and padding.
QUERY_ENDS, KEY_ENDS = [0, 4, 6, 7, 7], [0, 2, 6, 6, 8]
BLIND_QUERIES, UNSEEN_KEYS = [0, 1, 6, 7, 8], [6, 7, 8]
QUERY_SIDE = (0, 2, 3, 5)


def poisoned(operands, queries, keys):
    operands = [tensor.clone() for tensor in operands]
    for i, tensor in enumerate(operands):
        tensor[queries if i in QUERY_SIDE else keys] = torch.nan
    return operands


@both_sizes
def test_padding_and_queries_with_no_key(on, dtype, vendor):
    operands = poisoned(dsa_operands(on.draw(dtype), (9,), (9,), vendor), BLIND_QUERIES, UNSEEN_KEYS)
    maximum, exp_sum = on.forward(indexer_lse, *operands[:3], query_lengths=QUERY_ENDS, key_lengths=KEY_ENDS)
    assert_values(maximum[0, BLIND_QUERIES], -math.inf)
    assert_zero(exp_sum[0, BLIND_QUERIES])
    (loss,), (d_query, d_key, d_weights, *teacher) = on.vjp(dsa_loss, *operands, QUERY_ENDS, KEY_ENDS)
    assert loss > 0
    for gradient in (d_query[BLIND_QUERIES], d_weights[BLIND_QUERIES], d_key[UNSEEN_KEYS], *teacher):
        assert_zero(gradient)
    on.check(dsa_loss, *operands, QUERY_ENDS, KEY_ENDS)


@both_sizes
@pytest.mark.parametrize(("query_lengths", "key_lengths"), [([4, 2, 0], [5, 3, 0]), ([3, 4, 1], [1, 4, 0])], ids=str)
def test_padded_bsnd_rows_are_masked(on, vendor, query_lengths, key_lengths):
    padding = [torch.arange(n) >= torch.tensor(valid)[:, None] for n, valid in ((4, query_lengths), (5, key_lengths))]
    operands = poisoned(dsa_operands(on.draw(), (3, 4), (3, 5), vendor), *padding)
    on.check(dsa_loss, *operands, query_lengths, key_lengths, layout="BSND")
    on.check(indexer_lse, *operands[:3], query_lengths=query_lengths, key_lengths=key_lengths, layout="BSND")

    packed = [tensor[~padding[i not in QUERY_SIDE]] for i, tensor in enumerate(operands)]
    ends = [torch.tensor(lengths).cumsum(0) for lengths in (query_lengths, key_lengths)]
    loss = on.forward(dsa_loss, *operands, query_lengths, key_lengths, layout="BSND")
    assert_values(loss, on.forward(dsa_loss, *packed, *ends), 1e-5)


@both_sizes
def test_the_mask_is_aligned_with_the_last_key(on, vendor):
    """With every score zero, exp_sum counts the visible keys."""
    q, k, w, *_ = dsa_operands(on.draw(), (9,), (9,), vendor)
    maximum, exp_sum = on.forward(indexer_lse, q, k, 0 * w, query_lengths=QUERY_ENDS, key_lengths=KEY_ENDS)
    assert_values(exp_sum, [0, 0, 1, 2, 3, 4, 0, 0, 0])
    assert_zero(maximum[0, 2:6])


@both_sizes
def test_a_known_loss_in_which_padding_counts_as_tokens(on, vendor):
    """One query, a uniform teacher over two keys, and scores 0 and 1."""
    q, k, w, *teacher = (torch.zeros_like(tensor) for tensor in dsa_operands(on.draw(), (4,), (2,), vendor))
    q[0, 0, 0], k[1, 0, 0], w[0, 0] = 1, 1, 1
    (loss,), (_, _, d_weights, *_) = on.vjp(dsa_loss, q, k, w, *teacher, [1], [2], loss_coefficient=3.0)
    y = 1 / (1 + math.exp(-1))
    assert_values(loss, 3 / 4 * (math.log(0.5) - math.log(y * (1 - y)) / 2))
    assert_values(d_weights[0, 0], 3 / 4 * (y - 0.5))


@both_sizes
def test_a_teacher_probability_of_zero_adds_nothing(on, vendor):
    q, k, w, query, key, *_ = dsa_operands(on.draw(), (3,), (3,), vendor)
    query, key = torch.ones_like(query), torch.zeros_like(key)
    key[0] = 100
    on.check(dsa_loss, q, k, w, query, key, None, None, [3], [3])


@both_sizes
def test_a_very_sharp_indexer(on, vendor):
    """The value is the exact KL, about 100 / 2, but the vendor's clamps log y at log 1e-8. The gradient is the same."""
    q, k, w, *teacher = (torch.zeros_like(tensor) for tensor in dsa_operands(on.draw(), (1,), (2,), vendor))
    q[0, 0, 0], k[1, 0, 0], w[0, 0] = 1, 1, 100
    (loss,), (_, _, d_weights, *_) = on.vjp(dsa_loss, q, k, w, *teacher, [1], [2])
    gap = -math.log(1e-8) if on.target.backend == "cann" else 100
    assert_values(loss, math.log(0.5) + gap / 2, 1e-5)
    assert_values(d_weights[0, 0], 0.5)


@both_sizes
def test_a_loss_scale_lifts_gradients_before_they_are_rounded(on, vendor):
    if torch.float16 not in on.target.dtypes:
        pytest.skip("the target has no float16")
    operands = dsa_operands(on.draw(torch.float16), (5,), (5,), vendor)
    scale = 2.0**24
    _, expected = on.vjp(dsa_loss, *operands, [5], [5])
    _, scaled = on.vjp(dsa_loss, *operands, [5], [5], loss_coefficient=1 / scale, cotangents=[torch.tensor(scale)])
    torch.testing.assert_close(scaled, expected)
    assert all(gradient.abs().max() > 1e-3 for gradient in scaled[:3])


@both_sizes
def test_backward_recomputes_when_the_forward_kept_nothing(on, vendor):
    """Under vmap requires_grad reads False."""

    def mapped(*operands):
        return torch.vmap(lambda *sample: dsa_loss(*sample, [2, 4], [2, 5]))(*operands)

    on.check(mapped, *dsa_operands(on.draw(), (1, 4), (1, 5), vendor))


@both_sizes
def test_statistics_may_be_given_or_left_out(on, vendor):
    def loss(q, k, w, query, key, statistics, lse):
        lengths = {"query_lengths": [2, 5], "key_lengths": [2, 5]}
        return hmops.dsa_dense_indexer_kl_loss(q, k, w, query, key, *statistics, lse, scale=0.7, **lengths)

    operands = dsa_operands(on.draw(), (5,), (5,), vendor)[:5]
    ends = torch.tensor([2, 5])
    statistics = torch.ops.hmops.dsa_dense_attention_lse(
        *operands[3:], None, None, ends, ends, 0.7, backend="reference"
    )
    lse = on.forward(indexer_lse, *operands[:3], query_lengths=ends, key_lengths=ends)
    on.check(loss, *operands, statistics, lse)
    on.check(loss, *operands, (None, None), None)


@pytest.mark.parametrize("key_heads", [1, 2, 4])
@pytest.mark.parametrize("rope_heads", ["one", "all"])
def test_grouped_heads_and_ropes(on, key_heads, rope_heads):
    draw = on.draw()
    *operands, _, _ = dsa_operands(draw, (5,), (6,), vendor=False, key_heads=key_heads)
    ropes = (draw(5, 1, 3), draw(6, 1, 3)) if rope_heads == "one" else (draw(5, 4, 3), draw(6, key_heads, 3))
    on.check(dsa_loss, *operands, *ropes, [5], [6])


@both_sizes
def test_wide_head_weights(on, dtype, vendor):
    q, k, w, *teacher = dsa_operands(on.draw(dtype), (4,), (4,), vendor)
    on.check(dsa_loss, q, k, on.draw(dtype)(*w.shape, scale=0.5, wide=True), *teacher, [4], [4])


@both_sizes
def test_a_nan_document_touches_no_other(on, vendor):
    clean = dsa_operands(on.draw(), (7,), (7,), vendor)
    _, expected = on.vjp(dsa_loss, *clean, [2, 4, 7], [2, 4, 7])
    _, grads = on.vjp(dsa_loss, *poisoned(clean, [2, 3], [2, 3]), [2, 4, 7], [2, 4, 7])
    for gradient, unchanged in zip(grads[:3], expected, strict=False):
        torch.testing.assert_close(gradient[[0, 1, 4, 5, 6]], unchanged[[0, 1, 4, 5, 6]])


@both_sizes
@pytest.mark.parametrize(("tokens", "ends"), [(0, [0]), (3, [0, 0])], ids=["no_tokens", "all_padding"])
def test_nothing_to_learn_gives_a_loss_of_zero(on, vendor, tokens, ends):
    (loss,), grads = on.vjp(dsa_loss, *dsa_operands(on.draw(), (tokens,), (tokens,), vendor), ends, ends)
    assert loss == 0
    assert not any(gradient.any() for gradient in grads)


@both_sizes
@pytest.mark.parametrize(("ends", "message"), [([3, 2], "falls"), ([2, 5], "at most 4"), ([-1, 4], "falls")])
def test_bad_lengths_are_refused(on, vendor, ends, message):
    operands = dsa_operands(on.draw(), (4,), (4,), vendor)
    with pytest.raises(ValueError, match=message):
        on.forward(indexer_lse, *operands[:3], query_lengths=[2, 4], key_lengths=ends)
