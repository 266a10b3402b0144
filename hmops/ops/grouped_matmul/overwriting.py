"""`overwrite_main_grad`: a buffer is cleared once in each backward, so that a weight used twice keeps both gradients.

A reentrant checkpoint repeats its forward inside the user's backward, and then runs a backward of its own, to any
depth. Only the outermost counts. Torch does not tell which that is, so each forward notes the backward around it.

A compiled graph cannot hold a parameter's identity, and in backward it may work on a copy of the buffer. So it knows a
buffer by the address that it had in forward. All this is state on the host, which no device graph could replay.
"""

from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hmops.core.checks import is_dtensor
from hmops.core.dispatch.storage import check_storage
from hmops.core.torch_glue.torch_internals import after_this_backward, current_backward
from hmops.kernels.graph_capture import GraphCaptureError, is_capturing

_NO_BACKWARD = -1
_OUTSIDE_GRAPHS = (torch.Tag.cudagraph_unsafe,)

# The backward that last cleared it, for each parameter in eager code, and by its address for each buffer.
_by_parameter = WeakIdKeyDictionary()
_by_buffer: dict[int, tuple[int, bool]] = {}  # and whether a graph did


class _RunningBackward:
    """Only the engine holds it, so it also goes if the backward raises."""

    def __init__(self, key: int) -> None:
        self.id = current_backward()
        after_this_backward(lambda: self._end(key))

    def _end(self, key: int) -> None:
        _outermost.pop(key, None)


_outermost: WeakValueDictionary[int, _RunningBackward] = WeakValueDictionary()


def note_forward(key: int) -> None:
    """`key` is the parameter's id in eager code, and the buffer's address in compiled code."""
    if current_backward() != _NO_BACKWARD and key not in _outermost:
        _outermost[key] = _RunningBackward(key)


def _users_backward(key: int) -> int:
    outermost = _outermost.get(key)
    return current_backward() if outermost is None else outermost.id


def clear_once(main_grad: Tensor, owner: Tensor) -> None:
    """The buffer's address alone would not do here: a framework may lend one buffer to each parameter in turn."""
    refuse_capture(main_grad, "overwrite_main_grad")
    backward, address = _users_backward(id(owner)), main_grad.data_ptr()
    if _by_parameter.get(owner) != backward and _by_buffer.get(address) != (backward, True):
        _clear(main_grad)
        _by_parameter[owner], _by_buffer[address] = backward, (backward, False)


@torch.library.custom_op("hmops_private::address_of", mutates_args=(), tags=_OUTSIDE_GRAPHS)
def address_of(main_grad: Tensor, group_list: Tensor) -> tuple[Tensor, Tensor]:
    """The list passes through, or the compiler would put this off to backward."""
    refuse_capture(main_grad, "overwrite_main_grad")
    note_forward(main_grad.data_ptr())
    return torch.tensor([main_grad.data_ptr()], device="cpu"), group_list.clone()


@torch.library.custom_op("hmops_private::clear_once_", mutates_args=["main_grad"], tags=_OUTSIDE_GRAPHS)
def clear_once_in_a_graph(main_grad: Tensor, address: Tensor) -> None:
    refuse_capture(main_grad, "overwrite_main_grad")
    buffer = int(address)
    backward = _users_backward(buffer)
    if _by_buffer.get(buffer, (None,))[0] != backward:
        _clear(main_grad)
        _by_buffer[buffer] = backward, True


def refuse_capture(tensor: Tensor, attribute: str) -> None:
    if is_capturing(tensor.device):
        raise GraphCaptureError(
            f"grouped_matmul cannot be captured in a graph: the weight's {attribute} is acted on by the host in each "
            "backward, which a replay would skip. Leave this call out of the capture, or pass gemm_fusion=False."
        )


def _clear(main_grad: Tensor) -> None:
    if not is_dtensor(main_grad):
        check_storage("grouped_matmul", ["main_grad"], [main_grad], [0])  # zero_ would crash
    main_grad.zero_()


address_of.register_fake(lambda _, ends: (torch.empty(1, dtype=torch.int64, device="cpu"), torch.empty_like(ends)))
