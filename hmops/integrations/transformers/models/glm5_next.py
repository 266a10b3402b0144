"""GLM-5-Next. Its head is a plain mean of the streams."""

from hmops.integrations.transformers.parts.decoders import SparseDecoder
from hmops.integrations.transformers.parts.experts import ClampedExperts
from hmops.integrations.transformers.parts.indexers import PooledIndexer
from hmops.integrations.transformers.parts.latent_attention import LatentAttention
from hmops.integrations.transformers.parts.layers import HybridStreamLayer
from hmops.integrations.transformers.parts.linear_attention import LinearAttention
from hmops.integrations.transformers.parts.streams import HyperConnection

PARTS = {
    "Glm5NextTextModel": SparseDecoder,
    "Glm5NextTextDecoderLayer": HybridStreamLayer,
    "Glm5NextTextAttention": LatentAttention,
    "Glm5NextTextIndexer": PooledIndexer,
    "Glm5NextTextLinearAttention": LinearAttention,
    "Glm5NextTextHyperConnection": HyperConnection,
    "Glm5NextTextExperts": ClampedExperts,
}
