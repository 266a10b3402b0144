"""torch.nn modules over the ops. Every forward is pure, so they compile whole and work under torch.func."""

from hmops.nn.attention import SparseAttention
from hmops.nn.compressor import Compressor
from hmops.nn.dsa import IndexerOutput, LightningIndexer
from hmops.nn.gate import MegaGate
from hmops.nn.mhc import HyperConnection, HyperHead
from hmops.nn.moe import GroupedExperts
from hmops.nn.span import Span

__all__ = [
    "Compressor",
    "GroupedExperts",
    "HyperConnection",
    "HyperHead",
    "IndexerOutput",
    "LightningIndexer",
    "MegaGate",
    "Span",
    "SparseAttention",
]
