"""Keeping torch.compile's disk cache from handing back a graph that no longer holds.

Its key is made of the traced code, which names an op but knows nothing of its rules. The key is changed
while code is being traced, which is before torch.compile looks in its cache.
"""

import functools
import hashlib
import re
import uuid
from pathlib import Path

import torch
import torch.compiler.config
import torch.distributed as dist

from hmops.core.torch_glue.torch_internals import disable_autograd_cache, is_being_compiled

_parts: set[str] = set()
_THIS_PROCESS = uuid.uuid4().hex


def key_by_op(qualname: str, outputs: object, is_built_in: bool) -> None:
    """A user's rule may call anything, so nothing short of tracing it again shows whether it has changed.

    The cache of generated code stays on, since its key is the graph that the rules have made.
    """
    if not is_being_compiled():
        return
    if is_built_in:
        _add_to_key(_library_digest())
    else:
        _add_to_key(f"{qualname} {outputs}" if disable_autograd_cache() else _THIS_PROCESS)


def key_by_presence(qualname: str) -> None:
    """From now on graphs call this primitive, where they had its rule built in. The next traced op applies it."""
    _parts.add(qualname)


def key_by_rank() -> None:
    """A shard's offset becomes a constant of the graph, so ranks that share a cache would take the wrong rows."""
    _add_to_key(f"rank {dist.get_rank()}")


def _add_to_key(part: str) -> None:
    _parts.add(part)
    digest = hashlib.sha256("\n".join(sorted(_parts)).encode()).hexdigest()[:16]
    config = torch.compiler.config
    config.cache_key_tag = re.sub(r":hmops-[0-9a-f]{16}", "", config.cache_key_tag) + f":hmops-{digest}"


@functools.cache
def _library_digest() -> str:
    package = Path(__file__).parents[2]
    sources = sorted(path for folder in ("core", "ops", "reference") for path in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
