"""Fused ops of DeepSeek-style training that work under torch.compile, vmap and every other transform."""

from hmops import diagnostics, nn, primitives
from hmops import distributed as _distributed  # noqa: F401 (arms the DTensor rules)
from hmops._version import __version__ as __version__
from hmops.core.custom_vjp import custom_vjp
from hmops.core.define import define_op
from hmops.core.dispatch.backends import BackendError, backend
from hmops.core.dispatch.explain import explain
from hmops.core.op import Op
from hmops.kernels.interface import Spec
from hmops.ops.dsa import (
    dsa_compress,
    dsa_dense_indexer_kl_loss,
    dsa_dense_indexer_lse,
    dsa_indexer,
    dsa_kl_loss,
    dsa_sparse_attention,
)
from hmops.ops.gate import mega_gate, mega_gate_route
from hmops.ops.gate.losses import router_z_loss, sequence_balance_loss, switch_balance_loss
from hmops.ops.gate_plan import MegaGatePlan, build_mega_gate_plan
from hmops.ops.grouped_matmul import PackedWeight, grouped_matmul
from hmops.ops.log_probs import linear_log_probs
from hmops.ops.mhc import mhc_head, mhc_post, mhc_pre, sinkhorn
from hmops.ops.moe import moe_token_permute, moe_token_unpermute, swiglu
from hmops.ops.moe.experts import moe_experts

__all__ = [
    "BackendError",
    "MegaGatePlan",
    "Op",
    "PackedWeight",
    "Spec",
    "backend",
    "build_mega_gate_plan",
    "custom_vjp",
    "define_op",
    "diagnostics",
    "dsa_compress",
    "dsa_dense_indexer_kl_loss",
    "dsa_dense_indexer_lse",
    "dsa_indexer",
    "dsa_kl_loss",
    "dsa_sparse_attention",
    "explain",
    "grouped_matmul",
    "linear_log_probs",
    "mega_gate",
    "mega_gate_route",
    "mhc_head",
    "mhc_post",
    "mhc_pre",
    "moe_experts",
    "moe_token_permute",
    "moe_token_unpermute",
    "nn",
    "primitives",
    "router_z_loss",
    "sequence_balance_loss",
    "sinkhorn",
    "swiglu",
    "switch_balance_loss",
]
