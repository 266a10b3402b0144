import math

import pytest
import torch

import hmops
from tests.backends.harness import assert_values, assert_zero
from tests.repeats import repeats

# An empty document, one with more queries than keys, one with fewer, one with no key, one with no query, and padding.
ENDS = [0, 5, 7, 8, 8], [0, 3, 9, 9, 11]
BLIND_QUERIES, UNSEEN_ENTRIES, UNSEEN_TOKENS = [0, 1, 7, 8, 9], [4, 5], [3, 4, 5, 9, 10, 11]


def select(q, k, w, ends, count, ratio=1):
    return hmops.dsa_indexer(q, k, w, *ends, count, compress_ratio=ratio)[0][:, 0]


def attend(query, entries, window, sinks, indices, ends=ENDS, size=2):
    options = {"compress_ratio": 2, "window_kv": window, "sliding_window": size, "sinks": sinks}
    return hmops.dsa_sparse_attention(query, entries, None, None, indices, 0.5, *ends, **options)


def loss(q, k, w, query, key, indices, maximum, total, ends=ENDS, ratio=2, coefficient=1.0):
    teacher = query, key, indices, maximum, total, None, None
    return hmops.dsa_kl_loss(q, k, w, *teacher, *ends, 1.0, coefficient, compress_ratio=ratio)


def with_nan(tensor, rows):
    return tensor.index_fill(1, torch.tensor(rows), torch.nan)


def column(on, *values):
    return torch.tensor(values, dtype=on.dtype).view(1, -1, 1, 1)


def test_ties_go_to_the_lower_entry(on):
    zeros = torch.zeros(1, 9, 2, 4, dtype=on.dtype)
    indices = on.forward(select, zeros, zeros[:, :2, :1], zeros[..., 0], ([9], [9]), 3, 4)
    assert indices.tolist() == [[-1, -1, -1]] * 3 + [[0, -1, -1]] * 4 + [[0, 1, -1]] * 2
    assert indices.dtype == torch.int32


@pytest.mark.parametrize(
    ("weight", "order"), [(1.0, [2, 5, 4, 1, 0, 3, -1]), (-1.0, [2, 5, 0, 3, 1, 4, -1])], ids=["rising", "falling"]
)
def test_nan_ranks_first_and_an_infinite_score_is_still_listed(on, weight, order):
    keys = column(on, 0, 1, math.nan, -1, math.inf, -math.nan)
    indices = on.forward(select, column(on, 1), keys, column(on, weight)[..., 0], ([1], [6]), 7)
    assert indices.tolist() == [order]


@repeats("a count of 50, for a long sort is slow to interpret", lambda target, count: target.slow and count > 50)
@pytest.mark.parametrize("count", [1, 50, 200])
def test_many_entries_with_many_ties(on, count):
    generator = torch.Generator().manual_seed(count)
    q, k, w = (torch.randint(-3, 4, shape, generator=generator) for shape in ((1, 5, 3, 4), (1, 333, 1, 4), (1, 5, 3)))
    on.check(select, q.to(on.dtype), k.to(on.dtype), w.float(), ([2, 5], [70, 333]), count)


def test_a_duplicate_counts_twice_and_the_sink_once(on):
    slots = torch.tensor([[[0, -1, 0, 1, 2, 2**40, -(2**32)]]])
    call = column(on, 0), column(on, 1, 5, math.nan), None, None, slots, 1.0, [1], [2]
    output, maximum, total = on.forward(hmops.dsa_sparse_attention, *call, sinks=torch.zeros(1))
    assert (output.item(), maximum.item(), total.item()) == (1.75, 0, 4)


@pytest.mark.parametrize("listed", [True, False])
def test_attention_ignores_padding_and_queries_with_no_key(on, dtype, listed):
    draw = on.draw(dtype)
    query, entries = with_nan(draw(1, 10, 3, 5), BLIND_QUERIES), with_nan(draw(1, 6, 1, 5), UNSEEN_ENTRIES)
    window, sinks = with_nan(draw(1, 12, 1, 5), UNSEEN_TOKENS), torch.tensor([0.5, -math.inf, -3])
    operands = query, entries, window, sinks, draw.integers(6, 10, 1, 4) - 1 if listed else None
    seeds = [with_nan(draw(1, 10, 3, 5), BLIND_QUERIES), None, None]
    (output, maximum, total), gradients = on.vjp(attend, *operands, cotangents=seeds)
    assert_values(maximum[0, BLIND_QUERIES], sinks)
    assert_values(total[0, BLIND_QUERIES], [1, 0, 1])
    for tensor, rows in zip(
        (output, *gradients), (BLIND_QUERIES, BLIND_QUERIES, UNSEEN_ENTRIES, UNSEEN_TOKENS), strict=False
    ):
        assert_zero(tensor[0, rows])
    assert all(tensor.isfinite().all() for tensor in (output, *gradients))
    on.check(attend, *operands, cotangents=lambda _: on.place(seeds))


def test_a_nan_key_reaches_only_its_readers(on):
    query, entries = on.draw()(1, 4, 2, 3), with_nan(on.draw()(1, 4, 1, 3), [0])
    call = query, entries, None, None, torch.tensor([[[0, 1]], [[1, -1]], [[-1, -1]], [[9, 2]]]), 1.0, None, None
    results, (d_query, d_entries) = on.vjp(hmops.dsa_sparse_attention, *call)
    for tensor in (*results, d_query, d_entries):
        assert tensor[0].flatten(1).isnan().any(1).tolist() == [True, False, False, False]


@pytest.mark.parametrize("heads", [5, 32, 33])
@repeats("the count that leaves part of a tile empty", lambda heads: heads > 5)
def test_neighbours_see_only_their_own_keys(on, heads):
    """Few heads share tiles of keys on CUDA. Here a tile's queries are of one document, of two, and of padding."""
    draw, ends = on.draw(), ([14, 29], [140, 160])
    on.check(attend, draw(1, 39, heads, 4), draw(1, 80, 1, 4), draw(1, 160, 1, 4), draw(heads), None, ends, 63)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_neighbours_key_that_is_not_finite_spoils_no_result_or_gradient_of_a_query(on, value):
    draw, ends = on.draw(), (None, None)
    query, entries, window = draw(1, 8, 8, 3), draw(1, 4, 1, 3), draw(1, 8, 1, 3)
    (expected, *_), (d_expected, *_) = on.vjp(attend, query, entries, window, None, None, ends)
    window[0, 2, 0, 1] = entries[0, 3, 0, 0] = value
    (output, *_), (d_query, *_) = on.vjp(attend, query, entries, window, None, None, ends)
    spared = [0, 1, 4, 5, 6]
    torch.testing.assert_close((output[:, spared], d_query[:, spared]), (expected[:, spared], d_expected[:, spared]))
    assert not output[0, [2, 3, 7]].isfinite().flatten(1).all(1).any()


def test_the_ropes_channels_are_zero_and_their_cotangent_is_unread(on):
    draw = on.draw()
    call = draw(1, 3, 2, 5), draw(1, 3, 1, 5), draw(1, 3, 2, 3), draw(1, 3, 1, 3), None, 0.5, None, None
    seed = torch.cat([draw(1, 3, 2, 5), torch.nan * draw(1, 3, 2, 3)], -1)
    (output, *_), gradients = on.vjp(hmops.dsa_sparse_attention, *call, cotangents=[seed, None, None])
    assert_zero(output[..., 5:])
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


@pytest.mark.parametrize("listed", [True, False])
def test_more_slots_heads_and_channels_than_a_tile(on, listed):
    draw, ends = on.draw(), ([2], [270])
    query, entries = draw(1, 2, 67, 130, scale=0.1), draw(1, 135, 1, 130)
    indices = draw.integers(140, 2, 1, 70) - 1 if listed else None
    on.check(attend, query, entries, draw(1, 270, 1, 130), draw(67, wide=True), indices, ends, 70)
    indexer = [tensor.requires_grad_() for tensor in (draw(1, 2, 35, 9), draw(1, 135, 1, 9), draw(1, 2, 35, scale=0.1))]
    on.check(loss, *indexer, query, entries, indices, draw(1, 2, 67, wide=True), torch.ones(1, 2, 67), ends)


def test_huge_logits_keep_finite_gradients(on):
    """A backward that met the forward's maximum with logits rounded another way would overflow."""
    draw = on.draw()
    call = draw(1, 5, 2, 33, scale=100), draw(1, 5, 1, 33, scale=100), None, None, None, 1e6, None, None
    _, gradients = on.vjp(hmops.dsa_sparse_attention, *call, cotangents=[draw(1).expand(1, 5, 2, 33), None, None])
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("maximum", [0.0, 200.0], ids=["plain", "a_mass_that_underflows"])
def test_a_known_loss_in_which_padding_counts_as_tokens(on, maximum):
    """One query, a uniform teacher over two entries, and scores 0 and 1."""
    q, k, zeros = column(on, 1, 1, 1, 1), column(on, 0, 1), column(on, 0, 0, 0, 0)
    statistics = torch.full((1, 4, 1), maximum), torch.full((1, 4, 1), 7.0)
    call = q, k, q[..., 0], zeros, zeros[:, :2], torch.tensor([1, -1, 0]).expand(4, 1, 3), *statistics
    (value,), (_, _, d_weights, *teacher) = on.vjp(loss, *call, ([1], [2]), 1, 3.0)
    y = 1 / (1 + math.exp(-1))
    assert_values(value, 3 / 4 * (math.log(0.5) - math.log(y * (1 - y)) / 2))
    assert_values(d_weights.flatten(), [3 / 4 * (y - 0.5), 0, 0, 0])
    assert not any(gradient.any() for gradient in teacher)


@pytest.mark.parametrize("listed", [True, False])
def test_the_loss_ignores_padding_and_queries_with_no_entry(on, dtype, listed):
    draw, blind = on.draw(dtype), [*BLIND_QUERIES, 2]
    q, w, query, maximum, total = (with_nan(draw(1, 10, *axes), blind) for axes in ((2, 4), (2,), (3, 5), (3,), (3,)))
    k, key = (with_nan(draw(1, 6, 1, width), UNSEEN_ENTRIES) for width in (4, 5))
    call = q, k, w, query, key, draw.integers(5, 10, 1, 6) - 1 if listed else None, maximum.float(), total.float().exp()
    (value,), (d_query, d_key, d_weights, *_) = on.vjp(loss, *call)
    assert value > 0
    for gradient in (d_query[0, blind], d_weights[0, blind], d_key[0, UNSEEN_ENTRIES]):
        assert_zero(gradient)
    on.check(loss, *call)


def test_a_scaled_cotangent_does_not_overflow_the_attention(on):
    """Its product with a key is past float16's range, though no gradient is."""
    query, cotangent = (torch.full((1, 1, 1, 1), value, dtype=torch.float16) for value in (0, 2**15))
    entries = torch.tensor([4, -4] + [0] * 30, dtype=torch.float16).view(1, -1, 1, 1)
    call = query, entries, None, None, None, ([1], [64]), None
    _, (d_query, *_) = on.vjp(attend, *call, cotangents=[cotangent, None, None])
    assert d_query.item() == 2**14


def test_a_loss_scale_lifts_gradients_before_they_are_rounded(on):
    draw = on.draw(torch.float16)
    call = draw(1, 5, 2, 4), draw(1, 5, 1, 4), draw(1, 5, 2), draw(1, 5, 1, 3), draw(1, 5, 1, 3), None
    call += torch.zeros(1, 5, 1), torch.ones(1, 5, 1), (None, None), 1
    _, expected = on.vjp(loss, *call)
    _, scaled = on.vjp(loss, *call, 2.0**-24, cotangents=[torch.tensor(2.0**24)])
    torch.testing.assert_close(scaled, expected)
    assert all(gradient.abs().max() > 1e-3 for gradient in scaled[:3])


@pytest.mark.parametrize(("overlap", "entries"), [(False, [0.5, 2.5, 5.5, 0]), (True, [10.5, 6.5, 15.5, 0])])
def test_groups_start_afresh_in_each_document(on, overlap, entries):
    """With even gates an entry is its members' mean. The second halves are 10 more than the first."""
    kv = with_nan(torch.arange(9.0).view(1, 9, 1), [4, 7, 8]).to(on.dtype)
    kv = torch.cat([kv, kv + 10], -1) if overlap else kv
    call = kv, 0 * kv, torch.zeros(2, kv.shape[2]), [0, 5, 8]
    (pooled, positions), (d_kv, d_gate, d_bias) = on.vjp(hmops.dsa_compress, *call, overlap=overlap)
    assert (pooled.flatten().tolist(), positions.tolist()) == (entries, [[0, 2, 0, 0]])
    assert_zero(torch.cat([d_kv, d_gate], -1)[0, [4, 7, 8]])
    assert_values(d_kv.sum(), 3)
    assert d_bias.isfinite().all()


@pytest.mark.parametrize(("ratio", "tokens"), [(1, 3), (37, 80), (4, 3)])
def test_groups_of_one_of_more_than_a_tile_and_of_more_than_a_row(on, ratio, tokens):
    draw = on.draw()
    on.check(hmops.dsa_compress, draw(2, tokens, 6), draw(2, tokens, 6), draw(ratio, 6), None, overlap=True)
