"""A table for each architecture with sparse attention or hyper-connections, from its classes' names to parts.

A table has the name of its folder in `transformers.models`, and is imported when such a model is met. Routers, experts
and dense decoders need none.
"""

import functools
import importlib
import importlib.util

from hmops.integrations.transformers.parts.base import Part


def part_for_class(stock: type) -> type[Part] | str | None:
    """The part for this class or the nearest that it derives from, or why its table cannot be read."""
    for kind in stock.__mro__:
        if kind.__module__.startswith("transformers.models."):
            table = _table(kind.__module__.split(".")[2])
            if isinstance(table, str) or kind.__name__ in table:
                return table if isinstance(table, str) else table[kind.__name__]
    return None


@functools.cache
def _table(architecture: str) -> dict[str, type[Part]] | str:
    name = f"{__name__}.{architecture}"
    try:
        return importlib.import_module(name).PARTS if importlib.util.find_spec(name) else {}
    except ImportError as error:
        return f"needs what this transformers lacks ({error})"
