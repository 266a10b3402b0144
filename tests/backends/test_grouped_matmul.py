import numpy as np
import pytest
import torch

import hmops
from hmops import grouped_matmul
from hmops.testing._catalogue import RECORDS
from tests.backends.harness import assert_values
from tests.repeats import repeats

both_list_types = pytest.mark.parametrize(
    "groups",
    [{"group_list": [3, 3, 8]}, {"group_list": [3, 0, 5], "group_list_type": 1}],
    ids=["ends", "sizes"],
)


@both_list_types
def test_rows_past_the_last_group_and_an_empty_group_are_zero(on, dtype, groups):
    x, weight, d_y = (torch.ones(shape, dtype=dtype) for shape in ((10, 16), (3, 16, 4), (10, 4)))
    x[8:], d_y[8:], weight[1] = torch.nan, torch.nan, torch.nan
    (y,), (d_x, d_weight, d_bias) = on.vjp(grouped_matmul, x, weight, torch.zeros(3, 4), cotangents=[d_y], **groups)
    assert_values(y, [[16]] * 8 + [[0]] * 2, 0)
    assert_values(d_x, [[4]] * 8 + [[0]] * 2, 0)
    assert_values(d_weight, [[[3]], [[0]], [[5]]], 0)
    assert_values(d_bias, [[3], [0], [5]], 0)


@both_list_types
def test_type_2_ignores_what_lies_past_the_last_group(on, dtype, groups):
    x, weight, d_y = (torch.ones(shape, dtype=dtype) for shape in ((6, 10), (10, 4), (3, 6, 4)))
    x[:, 8:], weight[8:], d_y[1] = torch.nan, torch.nan, torch.nan
    (y,), (d_x, d_weight) = on.vjp(grouped_matmul, x, weight, group_type=2, cotangents=[d_y], **groups)
    assert_values(y, [[[3]], [[0]], [[5]]], 0)
    assert_values(d_x, [4] * 8 + [0] * 2, 0)
    assert_values(d_weight, [[6]] * 8 + [[0]] * 2, 0)


def test_the_bias_does_not_reach_uncovered_rows(on):
    x, weight = torch.zeros(4, 3, dtype=on.dtype), torch.zeros(2, 3, 5, dtype=on.dtype)
    bias = torch.tensor([[1.0], [2.0]], dtype=on.dtype).repeat(1, 5)
    assert_values(on.forward(grouped_matmul, x, weight, bias, [1, 3]), [[1], [2], [2], [0]], 0)


@pytest.mark.parametrize("sizes", [[0, 0, 0], [70, 0, 0], [0, 0, 70], [1, 65, 1], [0, 1] * 20], ids=str)
def test_skewed_groups_with_a_transposed_weight(on, sizes):
    draw = on.draw()
    on.check(grouped_matmul, draw(70, 19), draw(len(sizes), 17, 19).mT, draw(len(sizes), 17), sizes, 0, 1)


def test_a_long_sum_is_rounded_once(on, dtype):
    draw = on.draw(dtype)
    on.check(grouped_matmul, draw(3, 1100), draw(2, 1100, 5), draw(2, 5, wide=True), [1, 3])
    on.check(grouped_matmul, draw(3, 1100), draw(1100, 5), None, [1, 1100], 2)


@pytest.mark.parametrize("form", [tuple, np.array, lambda ends: torch.tensor(ends, dtype=torch.int32)])
def test_every_form_of_group_list_on_the_host(on, form):
    draw = on.draw()
    on.check(lambda x, weight: grouped_matmul(x, weight, None, form([2, 2, 5])), draw(6, 4), draw(3, 4, 5))


@pytest.mark.parametrize(
    ("group_list", "group_list_type", "message"),
    [([3, 2], 0, "falls"), ([-1, 2], 1, "below 0"), ([2, 5], 0, "at most 4"), ([2**62, 2**62], 1, "at most 4")],
)
def test_bad_group_lists_are_refused(on, group_list, group_list_type, message):
    with pytest.raises(ValueError, match=message):
        on.forward(grouped_matmul, on.draw()(4, 3), on.draw()(2, 3, 5), None, group_list, 0, group_list_type)


@pytest.mark.parametrize(("rows", "inner", "columns"), [(0, 3, 4), (5, 0, 4), (5, 3, 0)])
def test_empty_operands(on, rows, inner, columns):
    draw = on.draw()
    on.check(grouped_matmul, draw(rows, inner), draw(2, inner, columns), draw(2, columns), [rows // 2, rows])


def test_second_derivatives(on):
    def gradient_of_x(x, weight, d_y):
        return torch.autograd.grad(grouped_matmul(x, weight, None, [2, 2, 5]), x, d_y, create_graph=True)

    draw = on.draw()
    on.check(gradient_of_x, draw(6, 4), draw(3, 4, 5), draw(6, 5))


@pytest.mark.parametrize("name", ["grouped_matmul", "mega_gate_route", "sinkhorn"])
@repeats("its run on the reference", lambda target: target.backend == "cpu")
def test_a_jvp_survives_compilation(on, name):
    """Other libraries' custom rules gave a zero tangent here, with no error."""
    record = next(record for record in RECORDS if record.name == name)
    x, *others = on.place(record.args(on.dtype))
    tangent = torch.randn_like(x)

    def pushforward(x, tangent, *others):
        return torch.func.jvp(lambda x: record.call(x, *others)[0], (x,), (tangent,))[1]

    with hmops.backend("reference"):
        expected = pushforward(*(t.cpu().double() if t.is_floating_point() else t.cpu() for t in (x, tangent, *others)))
    on.forward(record.call, x, *others)
    torch.compiler.reset()
    with on.forced():
        compiled = torch.compile(pushforward, backend="aot_eager", fullgraph=True)(x, tangent, *others)
    assert_values(compiled.cpu(), expected, 1e-5)
    assert expected.abs().max() > 0.1
