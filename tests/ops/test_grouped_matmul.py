import numpy as np
import pytest
import torch
import torch.nn.functional as F

import hmops


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no grouped_mm")
@pytest.mark.parametrize("group_type", [0, 2])
def test_agrees_with_torch_in_values_and_gradients(group_type):
    ends = torch.tensor([8, 8, 24, 40], dtype=torch.int32)
    shapes = [(40, 16), (4, 16, 8)] if group_type == 0 else [(16, 40), (40, 8)]
    x, weight = (torch.randn(shape, requires_grad=True) for shape in shapes)
    ours, theirs = hmops.grouped_matmul(x, weight, None, ends, group_type), F.grouped_mm(x, weight, offs=ends)
    seed = torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, weight), seed) for y in (ours, theirs)))


@pytest.mark.parametrize(
    "ends",
    [[1, 3], (1, 3), range(1, 4, 2), np.array([3, 1], np.int32)[::-1], [np.int64(1), 3], torch.tensor([1, 3]).int()],
)
def test_every_form_of_group_list(ends):
    weight = torch.tensor([2.0, 3.0]).view(2, 1, 1)
    assert hmops.grouped_matmul(torch.ones(4, 1), weight, None, ends).flatten().tolist() == [2, 3, 3, 0]


@pytest.mark.parametrize("form", [list, np.array])
def test_host_lists_compile_and_settle_on_one_graph(form):
    function = torch.compile(hmops.grouped_matmul, backend="aot_eager", fullgraph=True)
    x, weight = torch.randn(20, 3), torch.randn(2, 3, 4)
    for step, ends in enumerate(([2, 9], [5, 12], [7, 20], [3, 4])):
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            torch.testing.assert_close(
                function(x, weight, None, form(ends)), hmops.grouped_matmul(x, weight, None, ends)
            )
    torch.compiler.reset()


def test_a_transposed_weights_gradient_needs_no_copy():
    weight = torch.randn(2, 5, 3, requires_grad=True)
    (gradient,) = torch.autograd.grad(hmops.grouped_matmul(torch.ones(4, 3), weight.mT, None, [1, 4]).sum(), weight)
    assert gradient.is_contiguous()
    assert gradient[:, 0, 0].tolist() == [1, 3]
