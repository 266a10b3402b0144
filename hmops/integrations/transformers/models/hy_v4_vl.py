"""The language model of Hy4-VL."""

from hmops.integrations.transformers.parts.decoders import SparseDecoder
from hmops.integrations.transformers.parts.experts import ClampedExperts
from hmops.integrations.transformers.parts.indexers import TrailingIndexer
from hmops.integrations.transformers.parts.latent_attention import LatentAttention
from hmops.integrations.transformers.parts.layers import Layer
from hmops.integrations.transformers.parts.streams import HyperHead, UnmixedHyperConnection

PARTS = {
    "HYV4VLTextModel": SparseDecoder,
    "HYV4VLDecoderLayer": Layer,
    "HYV4VLAttention": LatentAttention,
    "HYV4VLIndexer": TrailingIndexer,
    "HYV4VLHyperConnection": UnmixedHyperConnection,
    "HYV4VLHyperHead": HyperHead,
    "HYV4VLExperts": ClampedExperts,
}
