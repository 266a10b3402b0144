"""DTensor rules, and expert and context parallelism. Nothing here is public: see docs/guides/distributed.md."""

import importlib

from hmops.core.torch_glue.lazy import when_imported

# DTensor takes most of a second to import, and no rule is needed before someone has paid for that.
when_imported("torch.distributed.tensor", lambda: importlib.import_module("hmops.distributed.dispatch"))

__all__: list[str] = []
