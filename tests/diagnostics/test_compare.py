import torch

import hmops
from hmops import diagnostics
from hmops.ops.moe.primitives import swiglu_op
from tests.diagnostics.helpers import captured, route, spoiled


def layer(x):
    route(hmops.swiglu(hmops.grouped_matmul(x, torch.eye(8, dtype=x.dtype)[None], None, [5])))


def test_the_first_kernel_that_disagrees_is_named(tmp_path):
    x = torch.randn(6, 8)
    good = captured(tmp_path / "a", layer, x)
    with spoiled(swiglu_op, lambda y: y[2].add_(1)):
        bad = captured(tmp_path / "b", layer, x)
    comparison = diagnostics.compare(good, bad)
    matmul, swiglu, gate = comparison.pairs
    assert matmul.agrees
    assert comparison.first_difference is swiglu
    assert (swiglu.inputs, swiglu.outputs[0].rows.indices) == ((), (2,))
    assert gate.inputs[0].rows.indices == (2,)
    assert "Its inputs agree, so the two kernels disagree." in str(comparison)


def test_padding_and_rounding_do_not_count(tmp_path):
    x = torch.randn(6, 8)
    narrow = x.bfloat16().index_fill(0, torch.tensor(5), torch.nan)
    a, b = (captured(tmp_path / name, layer, arg, ops="grouped_matmul") for name, arg in (("a", x), ("b", narrow)))
    assert diagnostics.compare(a, b).agrees
    assert not diagnostics.compare(a, b, tolerance=0).agrees


def test_other_shapes_options_and_calls_are_reported(tmp_path):
    a = captured(tmp_path / "a", layer, torch.ones(6, 8))
    b = captured(tmp_path / "b", route, torch.ones(7, 4), None, 3)
    comparison = diagnostics.compare(a, b)
    assert [str(found) for found in comparison.pairs[0].inputs] == ["top_k: A 2, B 3", "logits: A [6, 4], B [7, 4]"]
    assert (comparison.only_in_a, comparison.only_in_b) == (a.calls[:2], ())
