"""A tensor whose storage was resized to nothing is refused before any kernel can read it."""

import pytest
import torch
from torch import Tensor

import hmops

at_any_offset = pytest.mark.parametrize("offset", [0, 5])


def view_into_bucket(offset, *shape):
    return torch.ones(100)[offset:][: torch.Size(shape).numel()].view(shape)


def free(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@at_any_offset
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_an_operand(offset, backend):
    weight = view_into_bucket(offset, 2, 4, 3)
    with hmops.backend(backend):
        hmops.grouped_matmul(torch.ones(5, 4), weight, None, [2, 5])  # the check must outlive the cached plan
        with pytest.raises(ValueError, match="grouped_matmul: the storage of weight has been freed"):
            hmops.grouped_matmul(torch.ones(5, 4), free(weight), None, [2, 5])


@at_any_offset
def test_a_tensor_saved_for_backward(offset):
    x = view_into_bucket(offset, 2, 8).requires_grad_()
    loss = hmops.swiglu(x).sum()
    free(x)
    with pytest.raises(ValueError, match="storage of x has been freed"):
        loss.backward()


@at_any_offset
@pytest.mark.parametrize("overwrite", [False, True])
def test_main_grad(offset, overwrite):
    weight = torch.ones(2, 4, 3, requires_grad=True)
    weight.main_grad, weight.overwrite_main_grad = free(view_into_bucket(offset, 2, 4, 3)), overwrite
    loss = hmops.grouped_matmul(torch.ones(5, 4), weight, None, [2, 5], gemm_fusion=True).sum()
    with pytest.raises(ValueError, match="storage of main_grad has been freed"):
        loss.backward()


def test_a_users_op_and_an_empty_view():
    def double(x: Tensor) -> Tensor:
        return 2 * x

    op = hmops.define_op("freed_storage::double", double, None, lambda x: x)
    with pytest.raises(ValueError, match="storage of x has been freed"):
        op(free(view_into_bucket(5, 3)))
    assert op(free(view_into_bucket(5, 0))).shape == (0,)


@at_any_offset
def test_the_indices_of_a_bias_update(offset):
    indices = free(torch.zeros(100, dtype=torch.int64)[offset:][:4].view(4, 1))
    with pytest.raises((ValueError, RuntimeError), match="storage"):  # torch's own check may come first
        hmops.nn.MegaGate(hidden_size=2, num_experts=3, top_k=1).update_bias(indices)
