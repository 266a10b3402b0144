"""After CANN's GroupedMatmul and GroupedMatmulAdd, for one tensor in each list."""

import torch

from tests.kernels.cann.doubles.refusals import FLOATS, HALVES, Family, expect, require, unwritten

BIAS_DTYPES = {torch.float16: torch.float16, torch.bfloat16: torch.float32, torch.float32: torch.float32}


def looks_transposed(tensor):
    """CANN's own test. It reads the strides of axes of size 1 too."""
    rows, columns = tensor.shape[-2:]
    return tensor.stride() == (rows * columns, 1, rows)[-tensor.ndim :]


def expect_plain(name, matrix, dtypes):
    expect(name, matrix, matrix.shape, *dtypes)
    require(matrix.numel() == 1 or not looks_transposed(matrix), f"{name} not transposed")
    require(matrix.ndim == 2 and matrix.shape[1] < 65536, f"{name}'s inner axis below 65536")


def spans(group_list, group_list_type, total):
    require(isinstance(group_list, torch.Tensor), "a tensor: a list selects another overload")
    expect("group_list", group_list, [len(group_list)], torch.int64)
    require(len(group_list) <= 1024, "at most 1024 groups")
    require(group_list_type == 0 or len(group_list) > 1, "more than one size")
    start = 0
    for value in group_list.tolist():
        stop = start + value if group_list_type == 1 else value
        require(start <= stop <= total, "groups inside the buffer, which its kernel does not check")
        yield slice(start, stop)
        start = stop


class GroupedMatmul(Family):
    def npu_grouped_matmul(
        self, x, weight, *, bias=None, group_list=None, split_item=0, group_type=None, group_list_type=0
    ):
        require(split_item in (2, 3) and group_type in (0, 2), "one output, and a grouped axis")
        (x,), (weight,), (bias,) = x, weight, bias or [None]
        if group_type == 2:
            require(bias is None and looks_transposed(x), "a transposed x and no bias for group_type 2")
            expect_plain("x's storage", x.T, FLOATS)
            expect_plain("weight", weight, [x.dtype])
            parts = spans(group_list, group_list_type, len(weight))
            return [torch.stack([x[:, part].float() @ weight[part].float() for part in parts]).to(x.dtype)]

        expect_plain("x", x, FLOATS)
        stored = weight.mT if looks_transposed(weight) else weight
        expect("weight's storage", stored, (len(group_list), *stored.shape[1:]), x.dtype)
        require(stored.shape[2] < 65536, "weight's inner axis below 65536")
        expect("bias", bias, (len(weight), weight.shape[2]), BIAS_DTYPES[x.dtype])
        y = unwritten((len(x), weight.shape[2]), x.dtype)
        for group, rows in enumerate(spans(group_list, group_list_type, len(x))):
            product = x[rows].float() @ weight[group].float()
            y[rows] = product if bias is None else product + bias[group]
        return [y]

    def npu_grouped_matmul_add_(
        self, y, x, weight, group_list, /, *, transpose_x=True, transpose_weight=False, group_type=2, group_list_type=0
    ):
        require(transpose_x and not transpose_weight and group_type == 2, "the default flags")
        expect("x", x, (len(weight), x.shape[1]), *HALVES)
        expect("weight", weight, (len(x), weight.shape[1]), x.dtype)
        expect("y", y, (len(group_list) * x.shape[1], weight.shape[1]), torch.float32)
        passed_on = group_list_type if self.chip == "950" else 0  # the older entry point has no such argument
        for block, part in zip(y.split(x.shape[1]), spans(group_list, passed_on, len(x)), strict=True):
            block += x[part].float().T @ weight[part].float()
        return y
