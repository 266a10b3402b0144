"""The public surface is a promise. A change to this file may only add to it."""

import inspect
from pathlib import Path

import hmops
from hmops.core.primitive import registry

RELEASED = Path(__file__).with_name("released.txt")


def surface():
    for name in hmops.__all__:
        if inspect.isfunction(function := getattr(hmops, name)):
            parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
            yield f"{name}{inspect.Signature(parameters)}"
    for name, primitive in registry.items():
        if name.startswith("hmops::"):
            yield str(primitive.op._schema)
    yield str(hmops.ops.mhc.pre_op._passthrough[0]._schema)


def test_signatures_and_schemas_are_as_released():
    assert sorted(surface()) == RELEASED.read_text().splitlines()
