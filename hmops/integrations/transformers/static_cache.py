"""Reading a `StaticCache` as a dynamic one that is always full, whose unused room is padding on the left.

Shapes then stay the same from token to token, and nothing has to ask how many tokens the cache holds.
"""

from typing import Any

from torch import Tensor
from transformers import StaticCache
from transformers.masking_utils import create_compression_mask

from hmops.ops.token_rows import count_up_to, rows_at

_COUNTS = "compression", "indexed_attention"  # the masks that are running counts of the real tokens


def mask_over_capacity(config: Any, tokens: Tensor, mask: Any, cache: StaticCache) -> Tensor | None:
    """[B, capacity], in which this call's tokens are the last columns. None if `mask` does not tell the padding."""
    if isinstance(mask, dict):  # as `generate` prepares it
        counts = next((mask[name] for name in _COUNTS if name in mask), None)
    elif (mask is None or mask.ndim == 2) and set(config.layer_types) != {"sliding_attention"}:
        counts = create_compression_mask(config, tokens, mask, cache)
    else:
        counts = None
    return None if counts is None else (counts[:, 1:] > counts[:, :-1]) & (counts[:, 1:] > 0)


def newest_last(cached: Tensor, cache: Any, layer_idx: int) -> Tensor:
    """[B, tokens, 1, D] from what `cache.update` returned, with any unused room before the tokens."""
    cached = cached.transpose(1, 2)
    if not isinstance(cache, StaticCache):
        return cached
    places = count_up_to(cached.shape[1], cached.device)
    unused = (cached.shape[1] - cache.get_seq_length(layer_idx) + places[:1]).clamp(min=0)
    return rows_at(cached, (places - unused).expand(cached.shape[:2]))
