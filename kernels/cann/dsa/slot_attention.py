"""The sparse attention's forward. docs/reference/backends.md says why the rest of the sparse stage is not bound.

The vendor's causal mode knows neither compressed entries nor a window, and reads no more slots than a query sees
tokens. So it is given no mask and no documents, only each query's rows of a bank.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.kernels.cann.dsa.key_slots import MOST_EXACT, bank_slots
from hmops.kernels.cann.kernel import VendorKernel
from hmops.kernels.cann.limits import HALVES, at_most, one_of
from hmops.kernels.cann.operands import dense
from hmops.kernels.cann.vendor import VendorOp, chip
from hmops.kernels.interface import Spec

_ATTENTION = VendorOp("npu_sparse_flash_attention", listed=True)
_ROPE_WIDTH = 64
_MOST_WINDOW = 2048  # each of its tokens takes a slot
_LARGEST_SUM = 1e10
_NO_MASK = 0
_ABSORBED = 2


def _rows(keys: Tensor | Spec | None) -> int:
    return 0 if keys is None else keys.shape[1]


def _bank(slots: int, *parts: Tensor | None) -> Tensor:
    """The vendor reads no more slots than there are rows, which would lose duplicates."""
    keys = [part for part in parts if part is not None]
    spare = keys[0].new_zeros(len(keys[0]), max(0, slots - sum(map(_rows, keys))), *keys[0].shape[2:])
    return dense(torch.cat([*keys, spare], 1))


def _with_nan_for_huge(bank: Tensor, slots: int) -> Tensor:
    """The vendor turns a weighted sum past _LARGEST_SUM into zero, silently. Its weights are below 2."""
    return bank.where(bank.abs() <= min(_LARGEST_SUM / (2 * slots), torch.finfo(bank.dtype).max), torch.nan)


def _join_sinks(output: Tensor, maximum: Tensor, total: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A sink is one more logit, whose value is zero."""
    sinks = sinks.float().unsqueeze(1)
    top = maximum.maximum(sinks)
    shift = top.where(top != -torch.inf, 0)
    of_keys = total * (maximum - shift).exp()
    total = of_keys + (sinks - shift).exp()
    return output.mul_((of_keys / total).unsqueeze(-1)), top, total


def _attention(
    query_nope: Tensor,
    compressed_kv: Tensor | None,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    window_kv: Tensor | None,
    sinks: Tensor | None,
    topk_indices: Tensor | None,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    scale: float,
    compress_ratio: int,
    sliding_window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    walk = topk_indices, actual_seq_qlen, actual_seq_kvlen, compress_ratio, sliding_window
    slots = dense(bank_slots(query_nope, _rows(compressed_kv), _rows(window_kv), *walk))
    count = slots.shape[-1]
    bank = _with_nan_for_huge(_bank(count, compressed_kv, window_kv), count)
    if query_rope is None:
        ropes = [operand.new_zeros(*operand.shape[:-1], _ROPE_WIDTH) for operand in (query_nope, bank)]
    else:
        ropes = [dense(query_rope), _bank(count, key_rope)]
    output, maximum, total = _ATTENTION(
        dense(query_nope),
        bank,
        bank,
        slots,
        scale,
        query_rope=ropes[0],
        key_rope=ropes[1],
        sparse_mode=_NO_MASK,
        attention_mode=_ABSORBED,
        return_softmax_lse=True,
    )
    keyless = slots[..., 0] < 0  # the vendor takes a softmax over their masked logits
    maximum, total = maximum[:, 0].masked_fill(keyless, -torch.inf), total[:, 0].masked_fill(keyless, 0)
    if sinks is not None:
        output, maximum, total = _join_sinks(output, maximum, total, sinks)
    output.masked_fill_(keyless.unsqueeze(-1), 0)
    return output if query_rope is None else F.pad(output, (0, _ROPE_WIDTH)), maximum, total


def _declines(
    query_nope: Spec,
    compressed_kv: Spec | None,
    query_rope: Spec | None,
    window_kv: Spec | None,
    topk_indices: Spec | None,
    compress_ratio: int,
    sliding_window: int | None,
) -> str | None:
    tokens = max(query_nope.shape[1], _rows(compressed_kv) * compress_ratio + _rows(window_kv))
    return (
        _ATTENTION.missing()
        or one_of("the chip", chip(), "A2", "A3")  # the 950's kernel does not mask an empty slot
        or one_of("query_nope", query_nope.dtype, *HALVES)
        or one_of("N", query_nope.shape[2], 1, 2, 4, 8, 16, 32, 64, 128)
        or one_of("D", query_nope.shape[3], 512)
        or (None if query_rope is None else one_of("Dr", query_rope.shape[3], _ROPE_WIDTH))
        or (None if compressed_kv is None or topk_indices is not None else "needs topk_indices for compressed_kv")
        or at_most("a window", min(sliding_window or 0, _rows(window_kv)), _MOST_WINDOW)
        or at_most("tokens", tokens, MOST_EXACT)
    )


KERNELS = {"dsa_sparse_attention": VendorKernel(_attention, _declines)}
