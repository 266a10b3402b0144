"""Shape checks of the operands that several of the family's ops take."""

from typing import Any

from hmops.core.checks import INTEGERS, check_dtype, check_floats, check_shape
from hmops.kernels.interface import Spec


def width_of(spec: Spec | None) -> int:
    return 0 if spec is None else spec.shape[-1]


def check_like(name: str, spec: Spec | None, query: Spec, *axes: Any) -> None:
    """It has the query's dtype and batch axes, and then `axes`."""
    if spec is not None:
        check_shape(name, spec, *query.shape[:-3], *axes)
        check_dtype(name, spec, query.dtype)


def check_both_or_neither(**pair: object) -> None:
    first, second = pair.values()
    if (first is None) != (second is None):
        raise ValueError(f"only one of {' and '.join(pair)} is None, expected both or neither")


def check_ropes(query: Spec, entries: Spec, query_rope: Spec | None, key_rope: Spec | None) -> None:
    check_both_or_neither(query_rope=query_rope, key_rope=key_rope)
    check_like("query_rope", query_rope, query, *query.shape[-3:-1], "Dr")
    check_like("key_rope", key_rope, query, entries.shape[-3], 1, width_of(query_rope))


def check_indices(query: Spec, topk_indices: Spec | None) -> None:
    if topk_indices is not None:
        check_shape("topk_indices", topk_indices, *query.shape[:-2], 1, "K")
        check_dtype("topk_indices", topk_indices, *INTEGERS)


def check_indexer(index_query: Spec, index_key: Spec, weights_name: str, weights: Spec, axes: tuple[str, str]) -> None:
    """`axes` are what the op's manual calls the counts of queries and of keys."""
    check_floats("index_query", index_query, ..., axes[0], "Hi", "Di")
    check_like("index_key", index_key, index_query, axes[1], 1, index_query.shape[-1])
    check_floats(weights_name, weights, *index_query.shape[:-1])
