"""Sends every call that the bindings make through the real schemas and shape functions of a torch_npu wheel.

Usage: python -m tests.kernels.cann.trace_wheel WHEEL. It prints each op's name and what it was checked against, as
JSON. The ops stay registered for good, so this needs a process of its own.
"""

import ast
import inspect
import json
import math
import sys
import zipfile
from unittest import mock

import pytest
import torch
import yaml

from hmops.testing._flat import map_tensors, named_tensors
from tests.kernels.cann.calls import every_call
from tests.kernels.cann.doubles import DEVICE_NAMES, installed, torch_npu_ops

SCHEMAS = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
SHAPE_FUNCTIONS = "torch_npu/op_plugin/meta/_meta_registrations.py"


def define_ops(library, wheel, names):
    """Gives the names of those that have a shape function."""
    for entry in yaml.load(wheel.read(SCHEMAS), getattr(yaml, "CSafeLoader", yaml.SafeLoader))["custom"]:
        if entry["func"].partition("(")[0].partition(".")[0] in names:
            library.define(entry["func"])
    with_shapes = set()

    def impl(target, name):
        def register(function):
            if target is library and name in names:
                library.impl(name, function, "Meta")
                with_shapes.add(name)
            return function

        return register

    def is_kept(node):  # imports would need CANN, and m and m_aten are its libraries
        is_constant = isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) not in ("m", "m_aten")
        return is_constant or isinstance(node, ast.FunctionDef)

    module = ast.parse(wheel.read(SHAPE_FUNCTIONS))
    module.body = list(filter(is_kept, module.body))
    scope = {"torch": torch, "math": math, "impl": impl, "m": library, "m_aten": None, "ops_error": lambda code: ""}
    scope |= {"ErrCode": mock.Mock(), "torch_npu": mock.Mock()}
    scope |= {"get_cann_version": lambda: "9.0.0", "get_soc_version": lambda: 221}
    exec(compile(module, SHAPE_FUNCTIONS, "exec"), scope)
    return with_shapes


def check_parameters(double, schema):
    """A double that means by each position what the vendor means also checks the order of a binding's arguments."""
    arguments = {argument.name: argument for argument in schema.arguments}
    for position, parameter in enumerate(inspect.signature(double).parameters.values()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            assert parameter.name == schema.arguments[position].name, f"{parameter} in {schema}"
        if parameter.default is not parameter.empty:
            assert parameter.default == arguments[parameter.name].default_value, f"{parameter} in {schema}"


def layouts(results):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in named_tensors(results)}


def main(wheel_path):
    library = torch.library.Library("npu", "DEF")
    with_shapes = define_ops(library, zipfile.ZipFile(wheel_path), set(torch_npu_ops("A2")))
    checked = {}

    def through_the_wheel(name, double):
        op = getattr(torch.ops.npu, name)
        check_parameters(double, op.default._schema)

        def call(*args, **kwargs):
            meta_args, meta_kwargs = map_tensors(lambda tensor: tensor.to("meta"), (args, kwargs))
            results = double(*args, **kwargs)
            if name in with_shapes:
                # A shape function leaves out an absent gradient, for which the binary returns a placeholder.
                assert layouts(op(*meta_args, **meta_kwargs)).items() <= layouts(results).items(), name
            else:
                with pytest.raises(NotImplementedError):  # which comes after the arguments have fitted the schema
                    op(*meta_args, **meta_kwargs)
                assert len(layouts(results)) == len(op.default._schema.returns), name
            checked[name] = "shape function" if name in with_shapes else "schema"
            return results

        return call

    for chip in DEVICE_NAMES:
        with installed(chip, adapt=through_the_wheel, ops_transformer=False):
            every_call()

    lenient = through_the_wheel("npu_swiglu", lambda x, /, **options: x)
    with pytest.raises(RuntimeError, match="axis"):
        lenient(torch.ones(2, 2), axis=1)
    with pytest.raises(AssertionError, match="npu_swiglu"):
        lenient(torch.ones(2, 2))
    print(json.dumps(checked))


if __name__ == "__main__":
    main(sys.argv[1])
