import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

import hmops
from hmops.testing import Call, strategies
from hmops.testing._deviation import same_bits
from hmops.testing._flat import FlatCall, map_tensors
from tests.testing.profiles import each_op, profile

SEARCH = settings(max_examples=500, derandomize=True, database=None, phases=[Phase.generate])


def description(call):
    return map_tensors(lambda t: (t.shape, t.numel() and t.stride(), t.requires_grad), (call.args, call.keywords))


@each_op
def test_a_call_prints_as_code_that_rebuilds_it(op):
    @profile(15, 0)
    @given(getattr(strategies, op)(max_size=4, extreme=True))
    def run(call):
        rebuilt = eval(repr(call), {"torch": torch, "hmops": hmops, "Call": Call})
        assert rebuilt.func is call.func is getattr(hmops if op in hmops.__all__ else hmops.primitives, op)
        assert description(rebuilt) == description(call)
        assert all(map(same_bits, FlatCall(rebuilt, (), None).tensors, FlatCall(call, (), None).tensors))

    run()


@each_op
def test_the_simplest_call_is_tiny(op):
    call = find(getattr(strategies, op)(), lambda call: True, settings=SEARCH)
    assert max(tensor.numel() for tensor in FlatCall(call, (), None).tensors) <= 3
    assert len(repr(call)) < 800


@pytest.mark.parametrize(
    "condition",
    [
        lambda t: t.numel() == 0,
        lambda t: t.shape[1] == 65,
        lambda t: t.shape[0] > 1 and t.stride(0) == 0,
        lambda t: min(t.shape) > 1 and t.stride(0) == 1,
        lambda t: min(t.shape) > 1 and t.stride(1) == 2 and t.storage_offset() == 1,
        lambda t: (t.abs() > 1e6).any(),
        lambda t: t.any() and (t.abs() < 1e-6).all(),
    ],
    ids=["empty", "past_a_tile", "expanded", "transposed", "sliced", "huge", "tiny"],
)
def test_tensors_reach(condition):
    tensors = strategies.tensors((strategies.sizes(), strategies.sizes()), scale=strategies.magnitudes())
    assert condition(find(tensors, condition, settings=SEARCH))


@pytest.mark.parametrize(
    "condition",
    [lambda s: s[1] == 0 and min(s[::2]) > 0, lambda s: max(s) > 90, lambda s: 0 < sum(s) < 100, lambda s: min(s) > 30],
    ids=["empty", "skewed", "uncovered", "even"],
)
def test_group_lists_reach(condition):
    assert condition(find(strategies.group_lists(100, 3, 1), condition, settings=SEARCH))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("layout", ["TND", "BSND"])
def test_the_indexer_reaches_every_dtype_and_layout(dtype, layout):
    def condition(call):
        return (call.args[0].dtype, call.keywords["layout"]) == (dtype, layout) and "key_lengths" in call.keywords

    assert condition(find(strategies.dsa_dense_indexer_lse(max_size=4), condition, settings=SEARCH))


@profile(50, 0)
@given(st.data(), strategies.sizes(), strategies.sizes())
def test_document_lengths_are_valid(data, queries, keys):
    for ends, tokens in zip(data.draw(strategies.document_lengths(queries, keys)), (queries, keys), strict=True):
        assert [0, *ends, tokens] == sorted([0, *ends, tokens])
    rows = data.draw(strategies.document_lengths(queries, keys, "BSND", 2))
    for lengths, tokens in zip(rows, (queries, keys), strict=True):
        assert len(lengths) == 2
        assert 0 <= min(lengths) <= max(lengths) <= tokens


@profile(50, 0)
@given(strategies.dsa_dense_indexer_lse())
def test_no_indexer_score_lies_at_the_kink(call):
    q, k = (tensor.double().flatten(0, -2) for tensor in call.args[:2])
    assert q.shape[1] == 0 or ((q @ k.T).abs() > 1e-3).all()


@profile(50, 0)
@given(strategies.mega_gate_route(extreme=True))
def test_a_nudge_does_not_change_the_choice_of_experts(call):
    logits, bias = call.args
    nudged = logits.double() * (1 + 1e-5 * torch.randn(logits.shape)) + 1e-4 * torch.randn(logits.shape)
    assert torch.equal(call.func(nudged, bias, **call.keywords)[1], call()[1])


@pytest.mark.parametrize("options", [{"dtypes": ()}, {"dtypes": [torch.int32]}, {"max_size": 0}], ids=str)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match="sinkhorn"):
        strategies.sinkhorn(**options)
