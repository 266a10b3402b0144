"""Keeping one rank's compiled code from another."""

import torch
import torch.compiler.config
import torch.distributed as dist


def key_by_rank() -> None:
    """Call while DTensor code is being traced, which is before torch.compile looks in its cache.

    A shard's offset becomes a constant of the graph, but the cache's key is the same on every rank. Ranks that share a
    cache folder would run each other's graphs, and silently take the wrong rows.
    """
    config, tag = torch.compiler.config, f":hmops-rank-{dist.get_rank()}"
    if not config.cache_key_tag.endswith(tag):
        config.cache_key_tag += tag
