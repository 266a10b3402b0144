"""A primitive's stages, from the table that its op declares."""

from hmops.core.primitive import registry
from hmops.ops.pipeline import Line, Pipeline, parse_lines, parse_pipeline


def pipeline(op: str) -> Pipeline:
    """The stages of a primitive, forward or backward, by its name. A call skips those that it does not need."""
    staged = {name.removeprefix("hmops::"): primitive for name, primitive in registry.items() if primitive.stages}
    found = staged.get(op.removeprefix("hmops::"))
    if found is None:
        raise ValueError(f"pipeline: op is {op!r}, expected one of {', '.join(sorted(staged))}")
    return parse_pipeline(found.name, found.stages)


def lines_of(op: str) -> dict[str, Line]:
    return {line.stage.name: line for line in parse_lines(registry[op].stages)}
