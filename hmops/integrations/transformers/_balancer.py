"""What the pickles of an earlier release's balancer, and of a model that had one, name."""

from typing import Any

from torch import nn

from hmops.integrations.transformers import balancer


class LoadBalancer(balancer.LoadBalancer):
    """It held no model, so it meets each decoder at that decoder's next call, and counts from the step after."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._model = nn.ModuleList()
        for counter in state.pop("_counters", ()):
            counter.decoders = self._model
        vars(self).update(state)


class _Counter:
    """Its methods are hooks of such a model. They count nothing any more."""

    decoders: nn.ModuleList | None = None

    def _begin(self, decoder: nn.Module, *_: Any) -> None:
        if self.decoders is not None and decoder not in self.decoders:
            self.decoders.append(decoder)

    def _end(self, *_: Any) -> None:
        pass

    _count = _end
