"""DeepSeek-V4."""

from hmops.integrations.transformers.parts.compressed_attention import (
    CompressedAttention,
    CompressedDecoder,
    CompressedIndexer,
    Compressor,
)
from hmops.integrations.transformers.parts.layers import StreamLayer
from hmops.integrations.transformers.parts.streams import HyperConnection, HyperHead

PARTS = {
    "DeepseekV4Model": CompressedDecoder,
    "DeepseekV4DecoderLayer": StreamLayer,
    "DeepseekV4Attention": CompressedAttention,
    "DeepseekV4Compressor": Compressor,
    "DeepseekV4Indexer": CompressedIndexer,
    "DeepseekV4HyperConnection": HyperConnection,
    "DeepseekV4HyperHead": HyperHead,
}
