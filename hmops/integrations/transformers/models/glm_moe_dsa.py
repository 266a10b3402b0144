"""GLM-5."""

from hmops.integrations.transformers.parts.decoders import SparseDecoder
from hmops.integrations.transformers.parts.indexers import InterleavedIndexer
from hmops.integrations.transformers.parts.latent_attention import LatentAttention
from hmops.integrations.transformers.parts.layers import Layer

PARTS = {
    "GlmMoeDsaModel": SparseDecoder,
    "GlmMoeDsaDecoderLayer": Layer,
    "GlmMoeDsaAttention": LatentAttention,
    "GlmMoeDsaIndexer": InterleavedIndexer,
}
