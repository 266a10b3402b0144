"""What a released program may rely on: the calls that the manual shows, and the schemas that stored programs name.

released.txt lists them. Each may gain parameters with defaults, but may lose or move none. At a release, add a line
for each new one, as `python -m tests.ops.test_signatures NAME...` prints it.
"""

import ast
import inspect
import pkgutil
import sys
from pathlib import Path

import pytest
import torch

import hmops  # noqa: F401 (defines the ops)

RELEASED = Path(__file__).with_name("released.txt").read_text().splitlines()


def line_of(name):
    if name.startswith("hmops::"):
        return str(getattr(torch.ops.hmops, name.removeprefix("hmops::")).default._schema)
    member = pkgutil.resolve_name(f"hmops.{name}")
    if not inspect.isroutine(member):
        return name
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(member).parameters.values()]
    return f"{name}{inspect.Signature(parameters)}"


def parameters_in(line):
    """Those that may be given by position, and the others. Each is its name or declaration, and its default or None."""
    if line.startswith("hmops::"):
        groups = line.partition("(")[2].rpartition(") -> ")[0].partition(", *, ")[::2]
        return [[(*text.split("=", 1), None)[:2] for text in group.split(", ") if text] for group in groups]
    found = ast.parse(f"def f({line.partition('(')[2] or ')'}: ...").body[0].args
    defaults = [None] * (len(found.args) - len(found.defaults)) + found.defaults
    pairs = zip(found.args, defaults, strict=True), zip(found.kwonlyargs, found.kw_defaults, strict=True)
    return [[(arg.arg, default and ast.unparse(default)) for arg, default in group] for group in pairs]


def keeps(released, current):
    (positional, keywords), (new_positional, new_keywords) = parameters_in(released), parameters_in(current)
    old, new = dict(positional + keywords), dict(new_positional + new_keywords)
    return (
        [name for name, _ in positional] == [name for name, _ in new_positional[: len(positional)]]
        and all(name in new and default in (None, new[name]) for name, default in old.items())
        and all(default is not None for name, default in new.items() if name not in old)
        and released.partition(") -> ")[2] == current.partition(") -> ")[2]
    )


def test_every_released_call_still_binds():
    current = {line: line_of(line.partition("(")[0]) for line in RELEASED}
    assert {line: now for line, now in current.items() if "(" in line and not keeps(line, now)} == {}


@pytest.mark.parametrize(
    ("current", "is_kept"),
    [
        ("f(x, y=1, z=2, *, k=0, new=3)", True),
        ("f(x, z=2, y=1, *, k=0)", False),
        ("f(x, y=2, *, k=0)", False),
        ("f(x, y=1)", False),
        ("f(x, y=1, *, k=0, new)", False),
    ],
)
def test_only_parameters_with_defaults_may_be_added(current, is_kept):
    assert keeps("f(x, y=1, *, k=0)", current) == is_kept


def test_a_schema_may_gain_only_defaulted_options():
    released = 'hmops::f(Tensor x, *, str backend="auto") -> Tensor'
    assert keeps(released, released.replace("x,", "x, int n=1,"))
    assert not keeps(released, released.replace("x,", "x, int n,"))
    assert not keeps(released, released.replace("-> Tensor", "-> (Tensor, Tensor)"))


if __name__ == "__main__":
    print(*map(line_of, sys.argv[1:]), sep="\n")
