"""Imports point down the layers, and the generic layers know no op.

import-linter cannot do the first: it passes over `kernels`, which must have no __init__.py.
"""

import ast
import re
from pathlib import Path

import pytest

import hmops

PACKAGE = Path(hmops.__file__).parent
# Lowest first. Those on one line may not import each other.
LAYERS = [
    "_version reference kernels.interface",
    "families",
    "kernels",
    "core",
    "ops",
    "distributed primitives tolerance",
    "nn diagnostics",
    "__init__",
    "testing integrations demo",
    "bench",
    "cli",
    "__main__",
]
# A family's files that are loaded on demand belong to the layer that they serve.
ON_DEMAND = {"cases": "testing", "indexed_cases": "testing", "strategies": "testing", "workloads": "bench"}
GENERIC = "core", "tolerance", "diagnostics", "distributed", "testing", "bench", "cli"
# The public list of the ops' strategies, and the expert-parallel layer, are made of ops.
EXEMPT = "testing/strategies.py", "distributed/experts.py"
OP_NAMES = re.compile("|".join(name.rstrip("_") for name in hmops.primitives.__all__))


def layer_of(module):
    parts = module.split(".")[1:]
    if parts[:1] == ["ops"] and len(parts) > 2 and parts[2] in ON_DEMAND:
        parts = [ON_DEMAND[parts[2]]]
    for name in (".".join(parts[:2]), *parts[:1], "__init__"):
        for height, names in enumerate(LAYERS):
            if name in names.split():
                return height, name


def upward_imports(module, source):
    for node in ast.walk(ast.parse(source)):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            if (target := prefix + alias.name).split(".")[0] == "hmops":
                ours, theirs = layer_of(module), layer_of(target)
                if theirs != ours and theirs[0] >= ours[0]:
                    yield f"{module} imports {target}"


def test_imports_point_down():
    files = [path for pattern in ("**/*.py", "kernels/**/*.py", "reference/**/*.py") for path in PACKAGE.glob(pattern)]
    modules = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in files}
    assert {layer_of(module)[1] for module in modules} == set(" ".join(LAYERS).split())
    assert [module for module in modules if layer_of(module)[1] == "__init__"] == ["hmops.__init__"]
    assert [found for module, path in modules.items() for found in upward_imports(module, path.read_text())] == []


def test_an_upward_import_is_found():
    assert list(upward_imports("hmops.kernels.cpu.gate", "def f():\n from hmops.core import op"))
    assert list(upward_imports("hmops.diagnostics._plot", "import hmops"))
    assert list(upward_imports("hmops.ops.gate", "from hmops.ops.gate import cases"))


def op_names_in(source):
    return OP_NAMES.findall(ast.unparse(ast.parse(source)))


@pytest.mark.parametrize("layer", GENERIC)
def test_a_generic_layer_names_no_op(layer):
    files = [path for path in (PACKAGE / layer).rglob("*.py") if str(path.relative_to(PACKAGE)) not in EXEMPT]
    assert files
    assert {path.name: names for path in files if (names := op_names_in(path.read_text()))} == {}


def test_a_named_op_is_found():
    assert op_names_in('is_special = primitive.name == "sinkhorn"') == ["sinkhorn"]
