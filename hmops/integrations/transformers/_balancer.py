"""What a model that was pickled with an earlier release's balancer names."""

from typing import Any

from hmops.integrations.transformers.balancer import LoadBalancer  # noqa: F401


class _Counter:
    """Its methods are hooks of such a model. No balancer reads their counts any more, so they do nothing."""

    def _ignore(self, *_: Any) -> None:
        pass

    _begin = _end = _count = _ignore
