"""An op's insides as data: its stages, and the tensors that pass between them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Stage:
    """Its value is what `stage(name, ...)` marks in the op's reference. `reads` and `writes` name ports."""

    name: str
    reads: tuple[str, ...]
    writes: str


@dataclass(frozen=True, repr=False)
class Pipeline:
    """Stages in the order in which they run. Every port is sharded by token rows, except the `replicated` ones."""

    name: str
    stages: tuple[Stage, ...]
    replicated: frozenset[str] = frozenset()

    @property
    def inputs(self) -> tuple[str, ...]:
        """The ports that no stage writes."""
        written = {stage.writes for stage in self.stages}
        return tuple(dict.fromkeys(port for stage in self.stages for port in stage.reads if port not in written))

    def __repr__(self) -> str:
        return f"<Pipeline {self.name}: {', '.join(stage.name for stage in self.stages)}>"

    def __str__(self) -> str:
        width = max(len(stage.name) for stage in self.stages)
        lines = [f"  {stage.name:{width}}  {', '.join(stage.reads)} -> {stage.writes}" for stage in self.stages]
        whole = [f"  not sharded by rows: {', '.join(sorted(self.replicated))}"] if self.replicated else []
        return "\n".join([self.name, *lines, *whole])


class Line(NamedTuple):
    """`output` is the op's name for the port that the stage writes. An `alternative` runs only with other options."""

    stage: Stage
    output: str
    alternative: bool


def parse_lines(table: str) -> Iterator[Line]:
    """A line reads `Stage read read -> written`. It may say `Stage?` for an alternative, and `written=output`."""
    for line in filter(str.strip, table.replace("*", "").splitlines()):
        if not (match := re.fullmatch(r"\s*(\w+)(\??)([\w\s]*)-> *(\w+)(?:=(\w+))?\s*", line)):
            raise ValueError(f"a line of stages is {line.strip()!r}, expected 'Stage read read -> written'")
        name, alternative, reads, writes, output = match.groups()
        yield Line(Stage(name, tuple(reads.split()), writes), output or writes, bool(alternative))


def parse_pipeline(name: str, table: str) -> Pipeline:
    """A * after a port marks it as replicated."""
    stages = tuple(line.stage for line in parse_lines(table) if not line.alternative)
    return Pipeline(name, stages, frozenset(re.findall(r"(\w+)\*", table)))
