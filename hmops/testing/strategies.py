"""Hypothesis strategies: building blocks, and for each op one of its own name that draws a whole valid `Call`.

An op's strategy takes these keywords:
    dtypes: those that the activations may have.
    max_size: the longest axis. Only one or two axes of a call get that long, so that examples stay cheap.
    extreme: adds what finite differences cannot follow: extreme magnitudes, NaN in padding, and rounded statistics.

The inputs that get gradients require grad. Every call keeps clear of top-k ties and of kinks.
"""

from hmops.ops.dsa.strategies import (
    dsa_compress,
    dsa_dense_indexer_kl_loss,
    dsa_dense_indexer_lse,
    dsa_indexer,
    dsa_kl_loss,
    dsa_sparse_attention,
)
from hmops.ops.gate.strategies import mega_gate, mega_gate_route
from hmops.ops.grouped_matmul.strategies import grouped_matmul, grouped_matmul_packed
from hmops.ops.log_probs.strategies import linear_log_probs
from hmops.ops.mhc.strategies import mhc_head, mhc_post, mhc_pre, sinkhorn
from hmops.ops.moe.strategies import moe_experts, moe_token_permute, moe_token_unpermute, swiglu
from hmops.testing._blocks import document_lengths, group_lists, layouts, magnitudes, sizes, tensors

__all__ = [
    "document_lengths",
    "dsa_compress",
    "dsa_dense_indexer_kl_loss",
    "dsa_dense_indexer_lse",
    "dsa_indexer",
    "dsa_kl_loss",
    "dsa_sparse_attention",
    "group_lists",
    "grouped_matmul",
    "grouped_matmul_packed",
    "layouts",
    "linear_log_probs",
    "magnitudes",
    "mega_gate",
    "mega_gate_route",
    "mhc_head",
    "mhc_post",
    "mhc_pre",
    "moe_experts",
    "moe_token_permute",
    "moe_token_unpermute",
    "sinkhorn",
    "sizes",
    "swiglu",
    "tensors",
]
