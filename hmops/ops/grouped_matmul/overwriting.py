"""`overwrite_main_grad`: a buffer is cleared once in each backward, so that a weight used twice keeps both gradients.

A compiled graph cannot hold a parameter's identity, and in backward it may work on a copy of the buffer. So it knows a
buffer by the address that it had in forward.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hmops.core.checks import is_dtensor
from hmops.core.dispatch.storage import check_storage
from hmops.core.torch_glue.torch_internals import current_backward

# The backward that last cleared it, for each parameter in eager code, and by its address for each buffer.
_by_parameter = WeakIdKeyDictionary()
_by_buffer: dict[int, tuple[int, bool]] = {}  # and whether a graph did


def clear_once(main_grad: Tensor, owner: Tensor, around_forward: int) -> None:
    """The buffer's address alone would not do here: a framework may lend one buffer to each parameter in turn."""
    backward, address = _users_backward(around_forward), main_grad.data_ptr()
    if _by_parameter.get(owner) != backward and _by_buffer.get(address) != (backward, True):
        _clear(main_grad)
        _by_parameter[owner], _by_buffer[address] = backward, (backward, False)


@torch.library.custom_op("hmops_private::address_of", mutates_args=())
def address_of(main_grad: Tensor, group_list: Tensor) -> tuple[Tensor, Tensor]:
    """And the backward around this forward. The list passes through, or the compiler would put this off to backward."""
    return torch.tensor([main_grad.data_ptr(), current_backward()], device="cpu"), group_list.clone()


@torch.library.custom_op("hmops_private::clear_once_", mutates_args=["main_grad"])
def clear_once_in_a_graph(main_grad: Tensor, address: Tensor) -> None:
    buffer, around_forward = address.tolist()
    backward = _users_backward(around_forward)
    if _by_buffer.get(buffer, (None,))[0] != backward:
        _clear(main_grad)
        _by_buffer[buffer] = backward, True


def _users_backward(around_forward: int) -> int:
    """A reentrant checkpoint runs a backward of its own, on a forward that it has repeated inside the user's."""
    return current_backward() if around_forward == -1 else around_forward


def _clear(main_grad: Tensor) -> None:
    if not is_dtensor(main_grad):
        check_storage("grouped_matmul", ["main_grad"], [main_grad], [0])  # zero_ would crash
    main_grad.zero_()


address_of.register_fake(lambda _, ends: (torch.empty(2, dtype=torch.int64, device="cpu"), torch.empty_like(ends)))
