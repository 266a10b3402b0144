"""The public surface is a promise. A change to released.txt may only add to it; running this module rewrites it."""

import importlib
import inspect
from pathlib import Path

import torch

RELEASED = Path(__file__).with_name("released.txt")
MODULES = "", ".primitives", ".nn", ".testing", ".testing.strategies", ".diagnostics", ".integrations.transformers"
MADE_BY_HMOPS = "Op", "diagnostics.Recorder"  # users get these, and never construct them


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return inspect.Signature(parameters)


def members(name, cls):
    """Those that hmops defines, in this class or in a base of its own."""
    owners = [owner for owner in reversed(cls.__mro__) if owner.__module__.startswith("hmops.")]
    for key, member in {key: member for owner in owners for key, member in vars(owner).items()}.items():
        if not key.startswith("_") or (key == "__init__" and name not in MADE_BY_HMOPS):
            yield f"{name}.{key}{signature(member) if inspect.isfunction(member) else ''}"


def surface():
    for suffix in MODULES:
        module = importlib.import_module(f"hmops{suffix}")
        for short in module.__all__:
            name, member = f"{suffix}.{short}".lstrip("."), getattr(module, short)
            if inspect.isclass(member):
                yield from {name, *members(name, member)}
            else:
                yield f"{name}{signature(member) if inspect.isroutine(member) else ''}"
    yield from (str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("hmops::"))


def test_signatures_and_schemas_are_as_released():
    assert sorted(surface()) == RELEASED.read_text().splitlines()


if __name__ == "__main__":
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(surface())))
