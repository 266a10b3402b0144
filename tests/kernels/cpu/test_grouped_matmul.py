"""The edges of the matrix product's tiles, slices and tasks. tests/backends has the op's contract."""

import itertools

import pytest
import torch

import hmops
from hmops.kernels.cpu.extension import native
from hmops.ops.grouped_matmul.primitives import accumulate_op
from hmops.reference import grouped_matmul as reference
from tests.backends.test_offsets import _buffer
from tests.kernels.cpu.products import each_dtype, isa, laid_out, threads, whole_numbers  # noqa: F401

LAYOUTS = ("rows", "transposed", "scattered")
# Every height of a tile, both sides of a thin task and of a whole one, and a depth of more than one slice for type 2.
SIZES = torch.tensor([1, 2, 0, 3, 4, 5, 6, 7, 12, 13, 24, 25, 0, 192, 193, 523])
ROWS = int(SIZES.sum()) + 9
WIDTHS = [(1, 1), (3, 16), (65, 33), (257, 17), (7, 530), (530, 64), (32, 530), (1030, 3)]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected.to(actual.dtype), rtol=0, atol=0)


@each_dtype
@pytest.mark.parametrize(("inner", "columns"), WIDTHS)
def test_type_0_is_exact(dtype, inner, columns):
    x, weight = whole_numbers(ROWS, inner, dtype=dtype), whole_numbers(len(SIZES), inner, columns, dtype=dtype)
    bias = whole_numbers(len(SIZES), columns) / 4
    x[-9:] = torch.nan
    expected = reference.grouped_matmul(x, weight, bias, SIZES, 1)
    for left, right in itertools.product(LAYOUTS, repeat=2):
        operands = laid_out(x, left), laid_out(weight, right), laid_out(bias, left)
        assert_equal(hmops.grouped_matmul(*operands, SIZES, 0, 1), expected)


@each_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_split_of_rows_into_strips_is_exact(dtype, layout):
    sizes = torch.arange(1, 38)
    x, weight = whole_numbers(int(sizes.sum()), 70, dtype=dtype), whole_numbers(len(sizes), 70, 67, dtype=dtype)
    bias = whole_numbers(len(sizes), 67) / 4
    y = hmops.grouped_matmul(x, laid_out(weight, layout), bias, sizes, 0, 1)
    assert_equal(y, reference.grouped_matmul(x, weight, bias, sizes, 1))


@each_dtype
@pytest.mark.parametrize(("rows", "columns"), WIDTHS)
def test_type_2_is_exact(dtype, rows, columns):
    x, weight = whole_numbers(rows, ROWS, dtype=dtype), whole_numbers(ROWS, columns, dtype=dtype)
    x[:, -9:] = weight[-9:] = torch.nan
    expected = reference.grouped_matmul_outer(x, weight, SIZES, 1)
    start = whole_numbers(*expected.shape) / 4
    for left, right in itertools.product(LAYOUTS, repeat=2):
        operands = laid_out(x, left), laid_out(weight, right)
        assert_equal(hmops.grouped_matmul(*operands, None, SIZES, 2, 1), expected)
        main_grad = laid_out(start, LAYOUTS[(LAYOUTS.index(left) + LAYOUTS.index(right)) % 3])
        accumulate_op(main_grad, *operands, SIZES, 1)
        assert_equal(main_grad, start + expected)
        assert main_grad._base.isnan().sum() == main_grad._base.numel() - main_grad.numel()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sums_round_to_nearest_even_and_keep_nans(dtype):
    high = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    low = torch.tensor([0, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    bias = (low[:, None] | high).view(torch.float32)
    x, weight = torch.zeros(len(low), 1, dtype=dtype), torch.zeros(len(low), 1, len(high), dtype=dtype)
    y = hmops.grouped_matmul(x, weight, bias, [1] * len(low), 0, 1)
    torch.testing.assert_close(y, bias.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("left", "right"), [(-133, 100), (100, -133), (-127, 0), (-66, -66), (-63, -64), (-56, -56)])
@pytest.mark.parametrize("layout", ["rows", "transposed"])
def test_subnormal_operands_and_products_count(left, right, layout):
    x, weight = whole_numbers(41, 67).double() * 2.0**left, whole_numbers(1, 67, 130).double() * 2.0**right
    y = hmops.grouped_matmul(laid_out(x.bfloat16(), layout), laid_out(weight.bfloat16(), layout), None, [41])
    assert y.count_nonzero() > y.numel() / 2
    assert_equal(y, x @ weight[0])


@pytest.mark.parametrize("layout", ["rows", "transposed"])
def test_a_lone_subnormal_counts_wherever_it_lies(layout):
    huge = torch.full((35, 35), 2.0**126, dtype=torch.bfloat16)
    for row, column in itertools.product([0, 1, 16, 33, 34], repeat=2):
        lone = torch.zeros_like(huge)
        lone[row, column] = -(2.0**-127)
        for x, weight in ((lone, huge), (huge, lone)):
            y = hmops.grouped_matmul(laid_out(x, layout), laid_out(weight[None], layout), None, [35])
            assert_equal(y, x.double() @ weight.double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sizes", [[3], [40], SIZES.tolist()], ids=["thin", "one", "many"])
def test_the_bits_do_not_depend_on_the_threads(sizes, dtype):
    x = torch.randn(sum(sizes), 300, dtype=dtype, requires_grad=True)
    weight = torch.randn(len(sizes), 300, 200, dtype=dtype, requires_grad=True)
    d_y = torch.randn(len(x), 200, dtype=dtype)

    def step(count):
        with threads(count):
            y = hmops.grouped_matmul(x, weight, None, sizes, 0, 1)
            return y, *torch.autograd.grad(y, (x, weight), d_y)

    for count in (2, 5):
        torch.testing.assert_close(step(count), step(1), rtol=0, atol=0)


@pytest.mark.parametrize("rows", [5, 30], ids=["thin", "packed"])
@pytest.mark.parametrize("transposed", [False, True])
def test_weights_whose_lines_lie_past_2_to_the_31(rows, transposed):
    x, values = whole_numbers(rows, 48, dtype=torch.bfloat16), whole_numbers(1, 48, 48, dtype=torch.bfloat16)
    far = _buffer(torch.bfloat16, "cpu").as_strided(values.shape, (0, 2**26, 1)).copy_(values)
    far, values = (far.mT, values.mT) if transposed else (far, values)
    assert_equal(hmops.grouped_matmul(x, far, None, [rows]), x.float() @ values[0].float())


@pytest.mark.parametrize("mapped", range(4), ids=["x", "weight", "bias", "group_list"])
def test_samples_in_one_call_equal_a_loop(mapped):
    lists = torch.tensor([[[3, 0, 9], [0, 30, 0], [1, 1, 1]], [[0, 0, 0], [2, 2, 26], [9, 8, 7]]])
    batches = [*(whole_numbers(2, 3, *shape) for shape in [(30, 40), (3, 40, 17), (3, 17)]), lists]

    def both_types(operand):
        x, weight, bias, sizes = (operand if i == mapped else batch[0, 0] for i, batch in enumerate(batches))
        y = hmops.grouped_matmul(x, weight, bias, sizes, 0, 1)
        return torch.cat([y.flatten(), hmops.grouped_matmul(x.mT, y, None, sizes, 2, 1).flatten()])

    looped = torch.stack([both_types(sample) for sample in batches[mapped].flatten(0, 1)])
    assert_equal(torch.vmap(torch.vmap(both_types))(batches[mapped]).flatten(0, 1), looped)


def test_every_samples_list_is_checked():
    x, weight = torch.ones(4, 2), torch.ones(2, 2, 2)
    with pytest.raises(ValueError, match="falls from 3 to 1"):
        torch.vmap(lambda ends: hmops.grouped_matmul(x, weight, None, ends))(torch.tensor([[1, 4], [3, 1]]))


@pytest.mark.parametrize("are_sizes", [False, True])
@pytest.mark.parametrize("values", [[-5, 4, 2], [7, 2**63 - 1, 2**63 - 1], [3, -(2**63), 40]])
def test_a_bad_list_is_clamped_below_the_checks(values, are_sizes):
    groups, x, weight = torch.tensor(values), whole_numbers(10, 4), whole_numbers(3, 4, 5)
    y, outer = torch.full((10, 5), torch.nan), torch.full((3, 4, 4), torch.nan)
    native.grouped_matmul(x, weight, None, groups, are_sizes, y)
    native.grouped_matmul_outer(x.mT, x, groups, are_sizes, outer)
    assert_equal(y, reference.grouped_matmul(x, weight, None, groups, are_sizes))
    assert_equal(outer, reference.grouped_matmul_outer(x.mT, x, groups, are_sizes))


def test_an_expanded_main_grad_is_refused():
    with pytest.raises(ValueError, match="main_grad is an expanded view"):
        accumulate_op(torch.zeros(1, 4, 4).expand(2, 4, 4), torch.ones(4, 6), torch.ones(6, 4), torch.tensor([3, 6]), 0)
