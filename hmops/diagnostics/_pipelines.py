"""A primitive's stages, from the table that its op declares."""

from hmops.core.primitive import find_primitive, registry
from hmops.ops.pipeline import Line, Pipeline, parse_lines, parse_pipeline


def pipeline(op: str) -> Pipeline:
    """The stages of a primitive, forward or backward, by its name. A call skips those that it does not need."""
    found = find_primitive(op if "::" in op else f"hmops::{op}")
    if found is None or not found.stages:
        staged = [name.removeprefix("hmops::") for name, primitive in registry.items() if primitive.stages]
        raise ValueError(f"pipeline: op is {op!r}, expected one of {', '.join(sorted(staged))}")
    return parse_pipeline(found.name, found.stages)


def lines_of(op: str) -> dict[str, Line]:
    return {line.stage.name: line for line in parse_lines(registry[op].stages)}
