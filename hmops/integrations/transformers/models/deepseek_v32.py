"""DeepSeek-V3.2."""

from hmops.integrations.transformers.parts.decoders import SparseDecoder
from hmops.integrations.transformers.parts.indexers import Indexer
from hmops.integrations.transformers.parts.latent_attention import LatentAttention
from hmops.integrations.transformers.parts.layers import Layer

PARTS = {
    "DeepseekV32Model": SparseDecoder,
    "DeepseekV32DecoderLayer": Layer,
    "DeepseekV32Attention": LatentAttention,
    "DeepseekV32Indexer": Indexer,
}
