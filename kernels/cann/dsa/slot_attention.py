"""The sparse attention's forward on any slots, and with any window. The vendor has no backward that could follow.

The vendor's causal mode knows neither compressed entries nor a window, and reads no more slots than a query sees
tokens. So it is given no mask and no documents, only each query's rows of a bank.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.kernels.cann.dsa.key_slots import MOST_EXACT, bank_slots
from hmops.kernels.cann.dsa.latent_attention import ABSORBED, ATTENTION, ROPE_WIDTH, head_limits
from hmops.kernels.cann.dsa.softmax import join_sinks, with_nan_for_huge
from hmops.kernels.cann.kernel import A2_AND_A3, VendorKernel
from hmops.kernels.cann.limits import at_most
from hmops.kernels.cann.operands import dense
from hmops.kernels.interface import Spec

_MOST_WINDOW = 2048  # each of its tokens takes a slot
_NO_MASK = 0


def _rows(keys: Tensor | Spec | None) -> int:
    return 0 if keys is None else keys.shape[1]


def _bank(slots: int, *parts: Tensor | None) -> Tensor:
    """The vendor reads no more slots than there are rows, which would lose duplicates."""
    keys = [part for part in parts if part is not None]
    spare = keys[0].new_zeros(len(keys[0]), max(0, slots - sum(map(_rows, keys))), *keys[0].shape[2:])
    return dense(torch.cat([*keys, spare], 1))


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
    bank = with_nan_for_huge(_bank(count, compressed_kv, window_kv), count)
    if query_rope is None:
        ropes = [operand.new_zeros(*operand.shape[:-1], ROPE_WIDTH) for operand in (query_nope, bank)]
    else:
        ropes = [dense(query_rope), _bank(count, key_rope)]
    output, maximum, total = ATTENTION(
        dense(query_nope),
        bank,
        bank,
        slots,
        scale,
        query_rope=ropes[0],
        key_rope=ropes[1],
        sparse_mode=_NO_MASK,
        attention_mode=ABSORBED,
        return_softmax_lse=True,
    )
    keyless = slots[..., 0] < 0  # the vendor takes a softmax over their masked logits
    maximum, total = maximum[:, 0].masked_fill(keyless, -torch.inf), total[:, 0].masked_fill(keyless, 0)
    if sinks is not None:
        output, maximum, total = join_sinks(output, maximum, total, sinks)
    output.masked_fill_(keyless.unsqueeze(-1), 0)
    return output if query_rope is None else F.pad(output, (0, ROPE_WIDTH)), maximum, total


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
        ATTENTION.missing()
        or head_limits(query_nope, query_rope)
        or (None if compressed_kv is None or topk_indices is not None else "needs topk_indices for compressed_kv")
        or at_most("a window", min(sliding_window or 0, _rows(window_kv)), _MOST_WINDOW)
        or at_most("tokens", tokens, MOST_EXACT)
    )


# The 950's kernel does not mask an empty slot.
FORWARD = VendorKernel(_attention, _declines, chips=A2_AND_A3, name=f"{ATTENTION.name} with no mask")
