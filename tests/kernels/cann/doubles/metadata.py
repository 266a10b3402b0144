"""cann_ops_transformer's metadata. It shares the work out among the cores, and must be made for the very same call."""

import zlib

import torch

from tests.kernels.cann.doubles.refusals import require

# The vendor's metadata ops read these only where they have no bounds: see GetS1SeqSize in sparse_flash_mla's.
_ONLY_FOR_METADATA = "batch_size", "max_seqlen", "has_", "topk", "cmp_topk"


def metadata_of(sizes, layout):
    shared = {name: value for name, value in layout.items() if not name.startswith(_ONLY_FOR_METADATA)}
    plain = {name: value.tolist() if isinstance(value, torch.Tensor) else value for name, value in shared.items()}
    return torch.tensor([zlib.crc32(repr(sorted((sizes | plain).items())).encode()) >> 1], dtype=torch.int32)


def check_metadata(metadata, sizes, layout):
    require(metadata is not None, "metadata")
    assert torch.equal(metadata, metadata_of(sizes, layout)), "the metadata was made for another call"
