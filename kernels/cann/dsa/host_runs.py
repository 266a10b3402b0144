"""Documents for the vendor's ops that take their lengths as Python lists.

These ops sum their loss over a whole call, and refuse a document with more queries than keys. So each batch row goes in
by itself, cut down to the queries that see a key. Padding never reaches them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hmops.kernels.cann.kernel import CAUSAL_FROM_THE_END
from hmops.reference.grouped_matmul import group_ends

MOST_DOCUMENTS = 256
MOST_KEYS = 128 * 1024


@dataclass
class Run:
    """Documents of one batch row with no gap between them: one vendor call. The bounds begin with the first's start."""

    row: int
    query_bounds: list[int]
    key_bounds: list[int]

    @property
    def queries(self) -> slice:
        return slice(self.query_bounds[0], self.query_bounds[-1])

    @property
    def keys(self) -> slice:
        return slice(self.key_bounds[0], self.key_bounds[-1])

    def layout(self) -> dict[str, Any]:
        return {
            "actual_seq_qlen": [end - self.query_bounds[0] for end in self.query_bounds[1:]],
            "actual_seq_klen": [end - self.key_bounds[0] for end in self.key_bounds[1:]],
            "layout": "TND",
            "sparse_mode": CAUSAL_FROM_THE_END,
        }

    def has_room_for(self, queries: range, first_key: int, most_queries: int) -> bool:
        adjoins = (self.queries.stop, self.keys.stop) == (queries.start, first_key)
        return adjoins and len(self.key_bounds) <= MOST_DOCUMENTS and queries.stop - self.queries.start <= most_queries


def runs_of(query_ends: list[list[int]], key_ends: list[list[int]], most_queries: int = MOST_KEYS) -> Iterator[Run]:
    """A document of more than `most_queries` is cut, and each part gets the keys that its last query sees."""
    for row, ends in enumerate(zip(query_ends, key_ends, strict=True)):
        runs: list[Run] = []
        for q_start, q_end, k_start, k_end in zip([0, *ends[0]], ends[0], [0, *ends[1]], ends[1], strict=False):
            for start in range(max(q_start, q_end - (k_end - k_start)), q_end, most_queries):
                queries = range(start, min(start + most_queries, q_end))
                if not runs or not runs[-1].has_room_for(queries, k_start, most_queries):
                    runs.append(Run(row, [start], [k_start]))
                runs[-1].query_bounds.append(queries.stop)
                runs[-1].key_bounds.append(k_end - (q_end - queries.stop))
        yield from runs


def ends_of(lengths: Tensor | None, batch: int, tokens: int) -> list[list[int]]:
    """Each batch row's running ends, from lengths that are on the host."""
    return [[tokens]] * batch if lengths is None else group_ends(lengths, 0, tokens).tolist()
