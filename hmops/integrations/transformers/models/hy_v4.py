"""Hy4."""

from hmops.integrations.transformers.parts.decoders import SparseDecoder
from hmops.integrations.transformers.parts.experts import ClampedExperts
from hmops.integrations.transformers.parts.indexers import TrailingIndexer
from hmops.integrations.transformers.parts.latent_attention import LatentAttention
from hmops.integrations.transformers.parts.layers import Layer
from hmops.integrations.transformers.parts.streams import HyperHead, UnmixedHyperConnection

PARTS = {
    "HYV4Model": SparseDecoder,
    "HYV4DecoderLayer": Layer,
    "HYV4Attention": LatentAttention,
    "HYV4Indexer": TrailingIndexer,
    "HYV4HyperConnection": UnmixedHyperConnection,
    "HYV4HyperHead": HyperHead,
    "HYV4Experts": ClampedExperts,
}
