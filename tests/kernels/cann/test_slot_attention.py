"""The sparse attention's forward, at the vendor's width and on slots that the vendor would get wrong."""

import itertools
import sys

import pytest
import torch

import hmops
from hmops.core.dispatch import backends, observers
from hmops.kernels.cann.dsa.key_slots import bank_slots
from hmops.reference.dsa.slots import Slots
from hmops.testing import check_backends
from hmops.testing._catalogue import Draw
from tests.kernels.cann.calls import NAMED
from tests.kernels.cann.doubles import installed
from tests.repeats import repeats

ENDS = {
    "none": (None, None),
    "empty documents and padding": ([0, 5, 5, 11], [0, 5, 5, 11]),
    "more queries than keys": ([7, 9, 14], [3, 3, 10]),
    "keys with no query": ([2, 2, 6], [6, 9, 14]),
}
LAYERS = {
    "mla": {"rope": True},
    "mla with sinks": {"rope": True, "sinks": True},
    "compressed": {"ratio": 2, "window": 3, "sinks": True},
    "more slots than rows": {"ratio": 2, "slots": 40},
    "sliding": {"slots": None, "window": 100, "sinks": True},
}


@pytest.fixture(autouse=True)
def vendor_calls():
    with installed("A2", ops_transformer=False) as calls:
        yield calls


def call_of(dtype, ends, ratio=1, slots=5, rope=False, window=None, sinks=False):
    """Two batch rows of 7 tokens. Their slots have holes, duplicates, and entries that are hidden or do not exist."""
    draw = Draw(dtype, "cpu", 0)
    return {
        "query_nope": draw(2, 7, 2, 512, scale=0.1),
        "compressed_kv": slots and draw(2, 7, 1, 512),
        "query_rope": draw(2, 7, 2, 64, scale=0.1) if rope else None,
        "key_rope": draw(2, 7, 1, 64) if rope else None,
        "topk_indices": slots and torch.tensor([-7, -1, 0, 0, 1, 2, 4, 9, 2**32])[draw.integers(9, 14, 1, slots)],
        "scale": 0.7,
        "actual_seq_qlen": ends[0],
        "actual_seq_kvlen": ends[1],
        "compress_ratio": ratio,
        "window_kv": window and draw(2, 7, 1, 512),
        "sliding_window": window,
        "sinks": torch.tensor([1.5, -torch.inf]) if sinks else None,
    }


def attend(backend, call):
    with hmops.backend(backend):
        return hmops.dsa_sparse_attention(**call)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("layer", "ends"), list(itertools.product(LAYERS, ENDS)))
def test_one_launch_gives_the_output_and_both_statistics(vendor_calls, dtype, layer, ends):
    call = call_of(dtype, ENDS[ends], **LAYERS[layer])
    (output, *statistics), (expected, *expected_statistics) = attend("cann", call), attend("reference", call)
    assert vendor_calls == ["npu_sparse_flash_attention"]
    torch.testing.assert_close(output, expected, rtol=2 * torch.finfo(dtype).eps, atol=torch.finfo(dtype).eps)
    torch.testing.assert_close(statistics, expected_statistics)


@pytest.mark.parametrize("layer", LAYERS)
def test_nan_in_padding_changes_nothing(layer):
    call = call_of(torch.bfloat16, ([7, 11], [3, 7]), **LAYERS[layer])
    expected = attend("cann", call)
    for name, value in call.items():
        if value is not None and name.startswith("query"):
            value[0, :4] = value[1, 4:] = torch.nan
        elif value is not None and name.endswith(("_kv", "key_rope")):
            value[1] = torch.nan
    torch.testing.assert_close(attend("cann", call), expected, rtol=0, atol=0)


def on_values(values, slots, **options):
    """One query of zeros, which sees an entry for each value."""
    keys = torch.tensor(values, dtype=torch.bfloat16).view(1, -1, 1, 1).expand(-1, -1, 1, 512)
    query, ends = keys.new_zeros(1, 1, 1, 512), ([1], [len(values)])
    with hmops.backend("cann"):
        results = hmops.dsa_sparse_attention(query, keys, None, None, torch.tensor([[slots]]), 1.0, *ends, **options)
    return [result.flatten()[0].item() for result in results]


def test_a_duplicate_counts_in_every_slot():
    assert on_values([1, 5], [0, -1, 0, 1], sinks=torch.zeros(1)) == [1.75, 0, 4]


def test_a_query_without_keys():
    assert on_values([1], [-1, 1]) == [0, -torch.inf, 0]
    assert on_values([1], [-1, 1], sinks=torch.tensor([-3.0])) == [0, -3, 1]


def test_a_key_that_the_vendor_would_zero_gives_nan():
    assert on_values([2**30, 2**34], [0, 0]) == [2**30, 0, 2]
    assert torch.tensor(on_values([2**30, 2**34], [0, 1])).isnan().all()


def test_the_double_has_the_traps():
    def vendor(values, slots):
        keys = torch.tensor(values, dtype=torch.bfloat16).view(1, -1, 1, 1).repeat(1, 1, 1, 512)
        query, indices = keys.new_zeros(1, 1, 1, 512), torch.tensor([[[slots]]], dtype=torch.int32)
        ropes = {"query_rope": keys.new_zeros(1, 1, 1, 64), "key_rope": keys.new_zeros(1, len(values), 1, 64)}
        op = sys.modules["torch_npu"].npu_sparse_flash_attention
        output, _, total = op(query, keys, keys, indices, 1.0, **ropes, attention_mode=2, return_softmax_lse=True)
        return output.flatten()[0].item(), total.item()

    assert vendor([1, 5, 9], [0, -1, 1]) == (1, 1)
    assert vendor([1, 5], [0, 0, 1]) == (1, 2)
    assert vendor([1, 5], [-1, -1]) == (0, 2)
    assert vendor([2**34], [0]) == (0, 1)
    with installed("950"):
        assert torch.tensor(vendor([1, 5], [0, -1])).isnan().all()


@pytest.mark.parametrize(("ratio", "window"), [(1, None), (3, None), (2, 4)])
def test_the_slots_are_the_references_whatever_the_lengths_hold(ratio, window):
    """Lengths on a device are not checked: these may fall, be negative, or own more rows than there are."""
    draw, rows = Draw(torch.float32, "cpu", 0), 200
    query, entries = torch.empty(rows, 9, 1, 1), torch.empty(rows, 6, 1, 1)
    tokens = window and torch.empty(rows, 11, 1, 1)
    indices, lengths = draw.integers(8, rows, 9, 1, 5) - 1, (draw.integers(12, rows, 4) - 2, draw.integers(24, rows, 4))
    lengths[1][::9, 2] = 2**50
    (piece,) = Slots(query, entries, indices, *lengths, ratio, tokens, window).chunks(1)
    window_rows = 11 if window else 0
    expected = ((piece.slots - 1) % (6 + window_rows)).where(piece.slots > 0, -1).sort(descending=True).values
    slots = bank_slots(query, 6, window_rows, indices, *lengths, ratio, window)
    assert slots.flatten(0, 2).tolist() == expected.tolist()


@pytest.mark.parametrize("name", ["dsa_sparse_attention-2x512-mla", "dsa_sparse_attention-2x512"])
@pytest.mark.parametrize("other", ["cpu", "triton"])
@repeats("cpu, whose residuals are alike", lambda other, name: other == "triton" and name.endswith("-mla"))
def test_another_backends_backward_follows(name, other, monkeypatch):
    if reason := backends.load(other).unavailable(torch.device("cpu")):
        pytest.skip(f"{other} {reason}")
    monkeypatch.setitem(backends.ORDER, "cpu", ("cann", other))
    with observers.observe((calls := []).append):
        check_backends(NAMED[name].call, NAMED[name].args(torch.float16, tokens=3), backends=["auto"], variants=False)
    assert [call.backend for call in calls[:2]] == ["cann", other]
