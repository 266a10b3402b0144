"""An op's insides as data: its stages, and the tensors that pass between them."""

from dataclasses import dataclass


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


def parse_pipeline(name: str, *parts: str | Pipeline) -> Pipeline:
    """Join pipelines and tables. A table's lines read `Stage read read -> written`, with * after a replicated port."""
    stages: list[Stage] = []
    replicated: set[str] = set()
    for part in parts:
        if isinstance(part, Pipeline):
            stages += part.stages
            replicated |= part.replicated
            continue
        replicated |= {word[:-1] for word in part.split() if word.endswith("*")}
        for line in part.replace("*", "").strip().splitlines():
            stage, *reads, _, writes = line.split()
            stages.append(Stage(stage, tuple(reads), writes))
    return Pipeline(name, tuple(stages), frozenset(replicated))
