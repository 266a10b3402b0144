"""DeepSeek sparse attention (DSA): compressing keys, choosing among them, attending to them, and the indexer's losses.

Each op's file holds its public function and then its primitive. A primitive's rows are batch rows, each with documents
of its own. In its table of stages, a * follows a port that has no row for each query. reference/dsa has the formulas,
and explains the family's words.
"""

from hmops.ops.dsa.attention import dsa_sparse_attention
from hmops.ops.dsa.compress import dsa_compress
from hmops.ops.dsa.dense_loss import dsa_dense_indexer_kl_loss, dsa_dense_indexer_lse
from hmops.ops.dsa.indexer import dsa_indexer
from hmops.ops.dsa.sparse_loss import dsa_kl_loss

__all__ = [
    "dsa_compress",
    "dsa_dense_indexer_kl_loss",
    "dsa_dense_indexer_lse",
    "dsa_indexer",
    "dsa_kl_loss",
    "dsa_sparse_attention",
]
