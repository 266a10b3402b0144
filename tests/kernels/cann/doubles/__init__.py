"""Stand-ins for torch_npu and omni that run on the CPU.

They follow the vendor's manuals, operator sources and golden tests, and use nothing of hmops.reference. They refuse
what the vendor refuses, and put NaN where it leaves memory unwritten. They are stricter in one way: operands must be
contiguous, which some of the vendor's kernels require and the others would pay a copy for.
"""

import functools
import sys
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch

from hmops.core.execution import forget_plans
from hmops.kernels.cann import vendor
from tests.kernels.cann.doubles.dsa import Indexer
from tests.kernels.cann.doubles.grouped_matmul import GroupedMatmul
from tests.kernels.cann.doubles.mhc import Mhc, omni_ops
from tests.kernels.cann.doubles.moe import Moe

DEVICE_NAMES = {"A2": "Ascend910B2", "A3": "Ascend910_9391", "950": "Ascend950PR_9599"}


def torch_npu_ops(chip):
    families = [family(chip) for family in (GroupedMatmul, Mhc, Indexer, Moe)]
    return {name: getattr(family, name) for family in families for name in dir(family) if name.startswith("npu_")}


@contextmanager
def installed(chip, omni=False, device="cpu", adapt=lambda name, op: op):
    """Tensors on `device` count as the NPU's. `adapt` may replace each op, or remove it with None. Yields the calls."""
    calls = []

    def logged(name, op, *args, **kwargs):
        calls.append(name)
        return op(*args, **kwargs)

    def exported(ops):
        adapted = {name: adapt(name, op) for name, op in ops.items()}
        return {name: functools.partial(logged, name, op) for name, op in adapted.items() if op is not None}

    npu = SimpleNamespace(get_device_name=lambda: DEVICE_NAMES.get(chip, chip), is_available=lambda: device != "cpu")
    with ExitStack() as stack:
        stack.enter_context(package("torch_npu", npu=npu, **exported(torch_npu_ops(chip))))
        stack.enter_context(package("omni_training_custom_ops", present=omni))
        custom = SimpleNamespace(**exported(omni_ops()) if omni else {})
        stack.enter_context(mock.patch.object(torch.ops, "custom", custom))
        stack.enter_context(mock.patch.object(vendor, "DEVICE_TYPE", device))
        yield calls


@contextmanager
def package(name, present=True, **attributes):
    """Unlike mock.patch.dict, this does not unload what is imported meanwhile."""
    module = ModuleType(name)
    vars(module).update(attributes, __spec__=ModuleSpec(name, None))
    outer = {name: sys.modules[name]} if name in sys.modules else {}
    sys.modules[name] = module if present else None
    forget_installation()
    try:
        yield
    finally:
        sys.modules.pop(name, None)
        sys.modules.update(outer)
        forget_installation()


def forget_installation():
    vendor.load.cache_clear()
    forget_plans()
