"""Stand-ins for torch_npu, cann_ops_transformer and omni that run on the CPU.

They follow the vendor's manuals, operator sources and golden tests, and use nothing of hmops.reference. They refuse
what the vendor refuses, and put NaN where it leaves memory unwritten. They are stricter in one way: operands must be
contiguous, which some of the vendor's kernels require and the others would pay a copy for.
"""

import atexit
import functools
import json
import os
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch

from hmops.core.dispatch.execution import forget_plans
from hmops.core.primitive import registry
from hmops.kernels.cann import vendor
from hmops.kernels.cann.mhc import sinkhorn_bypass
from tests.kernels.cann.doubles.dense_loss import DenseLoss
from tests.kernels.cann.doubles.fused_mhc import FusedMhc
from tests.kernels.cann.doubles.grouped_matmul import GroupedMatmul
from tests.kernels.cann.doubles.indexer import Indexer
from tests.kernels.cann.doubles.latent_attention import LatentAttention
from tests.kernels.cann.doubles.log_probs import LogProbs
from tests.kernels.cann.doubles.mhc import Mhc, omni_ops
from tests.kernels.cann.doubles.moe import Moe
from tests.kernels.cann.doubles.sparse_loss import SparseLoss
from tests.kernels.cann.doubles.window_attention import WindowAttention

DEVICE_NAMES = {"A2": "Ascend910B2", "A3": "Ascend910_9391", "950": "Ascend950PR_9599"}
SOC_VERSIONS = {"A2": "ascend910b", "A3": "ascend910_93", "950": "ascend950"}
FAMILIES = GroupedMatmul, LogProbs, Moe, Mhc, FusedMhc
FAMILIES += DenseLoss, Indexer, LatentAttention, WindowAttention, SparseLoss


def ops_transformer_ops(chip):
    return {name: getattr(family(chip), name) for family in FAMILIES for name in family.OPS}


def torch_npu_ops(chip):
    families = [family(chip) for family in FAMILIES]
    return {name: getattr(family, name) for family in families for name in dir(family) if name.startswith("npu_")}


def documented_kernels(chip):
    """Those that CANN's sources have for the chip, of the ops that only some chips have."""
    everywhere = "MhcPre", "MhcPreBackward", "MhcPost", "MhcPostBackward"
    everywhere += "DenseLightningIndexerSoftmaxLse", "DenseLightningIndexerGradKLLoss", "SparseFlashAttention"
    everywhere += "SparseFlashAttentionGrad", "SparseFlashMla", "SparseFlashMlaGrad"
    everywhere += "LightningIndexer", "LightningIndexerV2", "SparseLightningIndexerKLLossGrad"
    if chip == "950":
        return *everywhere, "MhcSinkhorn", "MhcSinkhornBackward"
    return *everywhere, "MhcPreSinkhorn", "MhcPreSinkhornBackward", "SparseLightningIndexerGradKLLoss"


def write_kernel_list(package_folder, chip, kernels, subfolder=""):
    folder = Path(package_folder, "op_impl/ai_core/tbe/kernel/config", SOC_VERSIONS[chip], subfolder)
    folder.mkdir(parents=True)
    (folder / "binary_info_config.json").write_text(json.dumps({name: {"binaryList": []} for name in kernels}))


@functools.cache
def _cann_folder():
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    for chip in SOC_VERSIONS:
        write_kernel_list(Path(folder.name, "built-in"), chip, documented_kernels(chip), "ops_transformer")
    return folder.name


@contextmanager
def installed(chip, omni=False, device="cpu", adapt=lambda name, op: op, probed=False, ops_transformer=True):
    """Tensors on `device` count as the NPU's. `adapt` may replace each op, or remove it with None. Yields the calls.

    Unless `probed`, the backend is spared its trial launches, which would show among the calls.
    """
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
        stack.enter_context(package("cann_ops_transformer", present=ops_transformer))
        extension = SimpleNamespace(**exported(ops_transformer_ops(chip)) if ops_transformer else {})
        stack.enter_context(mock.patch.object(torch.ops, "cann_ops_transformer", extension))
        stack.enter_context(mock.patch.object(vendor, "DEVICE_TYPE", device))
        stack.enter_context(mock.patch.dict(os.environ, ASCEND_OPP_PATH=_cann_folder(), ASCEND_CUSTOM_OPP_PATH=""))
        for saved_on in (primitive.saved_on for primitive in registry.values() if primitive.kind == "forward"):
            also_here = {name: [*devices, device] for name, devices in saved_on.items() if "npu" in devices}
            stack.enter_context(mock.patch.dict(saved_on, also_here))
        if not probed:
            stack.enter_context(mock.patch.object(vendor, "launch_failure", mock.Mock(return_value=None)))
            stack.enter_context(mock.patch.object(sinkhorn_bypass, "check_once"))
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
    for finding in (vendor.load, vendor.launch_failure, vendor.listed_kernels, sinkhorn_bypass._gets_through):
        finding.cache_clear()
    vendor.found_absent.clear()
    forget_plans()
