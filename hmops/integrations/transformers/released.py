"""The modules that released pickles name. Each is entered in `sys.modules`, and finds a name in its present home."""

import importlib
import sys
from types import ModuleType
from typing import Any

from torch import nn

from hmops.integrations.transformers.models import part_for_class
from hmops.integrations.transformers.parts.base import Part, new_module, patched_class
from hmops.integrations.transformers.parts.decoders import SparseDecoder
from hmops.integrations.transformers.parts.experts import Experts
from hmops.integrations.transformers.parts.heads import Head
from hmops.integrations.transformers.parts.routers import HashRouter, TopKRouter

_HOMES = {
    "_compressed_attention": "parts.compressed_attention",
    "_decoder": "parts.decoders",
    "_experts": "parts.experts",
    "_indexer_loss": "indexer_loss",
    "_indexers": "parts.indexers",
    "_latent_attention": "parts.latent_attention",
    "_layers": "parts.layers",
    "_part": "parts.base",
    "_routers": "parts.routers",
    "_streams": "parts.streams",
}
_UNLISTED_IN_V4 = {"DeepseekV4TopKRouter": TopKRouter, "DeepseekV4HashRouter": HashRouter, "DeepseekV4Experts": Experts}


def _new_module(part: type[Part], stock: type[nn.Module]) -> nn.Module:
    """One part served all decoders."""
    listed = part_for_class(stock)
    return new_module(listed if part is SparseDecoder and isinstance(listed, type) else part, stock)


_RENAMED = {"_blank": _new_module, "Decoder": SparseDecoder, "Model": Head}


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in _RENAMED:
            return _RENAMED[name]
        if home := _HOMES.get(self.__name__.rpartition(".")[2]):
            return getattr(importlib.import_module(f"{__package__}.{home}"), name)
        # The earliest pickles name DeepSeek-V4's patched classes themselves.
        stock = getattr(importlib.import_module("transformers.models.deepseek_v4.modeling_deepseek_v4"), name)
        part: Any = _UNLISTED_IN_V4.get(name) or part_for_class(stock)
        return patched_class(part, stock)


for _name in (*_HOMES, "_deepseek_v4"):
    sys.modules[f"{__package__}.{_name}"] = _Moved(f"{__package__}.{_name}")
