"""Every built-in op as an `Op`, under its name in `torch.ops.hmops`. docs/reference/primitives.md describes them."""

from hmops.ops.dsa.attention import attention_op as dsa_sparse_attention
from hmops.ops.dsa.compress import compress_op as dsa_compress
from hmops.ops.dsa.dense_primitives import attention_lse_op as dsa_dense_attention_lse
from hmops.ops.dsa.dense_primitives import indexer_lse_op as dsa_dense_indexer_lse
from hmops.ops.dsa.dense_primitives import kl_op as dsa_dense_indexer_kl_loss
from hmops.ops.dsa.indexer import indexer_op as dsa_indexer
from hmops.ops.dsa.sparse_loss import kl_op as dsa_kl_loss
from hmops.ops.gate.primitives import gate_op as mega_gate
from hmops.ops.gate.primitives import route_op as mega_gate_route
from hmops.ops.grouped_matmul.packed_primitives import packed_op as grouped_matmul_packed
from hmops.ops.grouped_matmul.packed_primitives import transposed_op as grouped_matmul_packed_transposed
from hmops.ops.grouped_matmul.primitives import accumulate_op as grouped_matmul_accumulate_
from hmops.ops.grouped_matmul.primitives import matmul_op as grouped_matmul
from hmops.ops.grouped_matmul.primitives import outer_op as grouped_matmul_outer
from hmops.ops.log_probs.primitives import log_probs_op as linear_log_probs
from hmops.ops.mhc.primitives import head_op as mhc_head
from hmops.ops.mhc.primitives import post_op as mhc_post
from hmops.ops.mhc.primitives import pre_op as mhc_pre
from hmops.ops.mhc.primitives import sinkhorn_op as sinkhorn
from hmops.ops.moe.primitives import permute_op as moe_token_permute
from hmops.ops.moe.primitives import swiglu_op as swiglu
from hmops.ops.moe.primitives import unpermute_op as moe_token_unpermute

__all__ = [
    "dsa_compress",
    "dsa_dense_attention_lse",
    "dsa_dense_indexer_kl_loss",
    "dsa_dense_indexer_lse",
    "dsa_indexer",
    "dsa_kl_loss",
    "dsa_sparse_attention",
    "grouped_matmul",
    "grouped_matmul_accumulate_",
    "grouped_matmul_outer",
    "grouped_matmul_packed",
    "grouped_matmul_packed_transposed",
    "linear_log_probs",
    "mega_gate",
    "mega_gate_route",
    "mhc_head",
    "mhc_post",
    "mhc_pre",
    "moe_token_permute",
    "moe_token_unpermute",
    "sinkhorn",
    "swiglu",
]

# Their former names, from when groups and given experts had ops of their own.
mega_gate_restricted, mega_gate_route_restricted = mega_gate, mega_gate_route
