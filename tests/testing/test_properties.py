"""The kit on the library's own ops."""

import inspect
import os

import torch
from hypothesis import given
from hypothesis import strategies as st

import hmops
from hmops.kernels.cpu import extension
from hmops.testing import check_backends, check_grads, check_transforms, strategies
from hmops.testing._flat import FlatCall, normal_cotangents
from hmops.testing._kernel_check import KernelCheck
from tests.testing.profiles import OPS, each_op, profile

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def dense(outputs):
    return normal_cotangents(outputs)


def stride_0(outputs):
    return [output.new_tensor(-2).expand_as(output) for output in outputs]


def column_major(outputs):
    return [t if t is None or t.ndim < 2 else t.mT.contiguous().mT for t in dense(outputs)]


def first_only(outputs):
    return [tensor if i == 0 else None for i, tensor in enumerate(dense(outputs))]


def all_but_first(outputs):
    return [None if i == 0 < len(outputs) - 1 else tensor for i, tensor in enumerate(dense(outputs))]


cotangent_styles = st.sampled_from([dense, stride_0, column_major, first_only, all_but_first])


def hard_calls(op):
    return getattr(strategies, op)(dtypes=KERNEL_DTYPES, max_size=260, extreme=True)


@each_op
def test_kernels(op):
    """The instruction sets share each call and its reference, which cost far more than the kernels."""
    isas = [os.environ["HMOPS_CPU_ISA"]] if os.environ.get("HMOPS_CPU_ISA") else extension.supported_isas()
    assert isas, extension.load()

    @profile(60)
    @given(hard_calls(op), cotangent_styles)
    def run(call, cotangents):
        check = KernelCheck(FlatCall(call, (), None), make_cotangents=cotangents)
        for isa in isas:
            with extension.using(isa):
                comparison = check.compare("cpu")
            assert comparison.declined is None
            assert not comparison.failed, f"{isa}: {comparison}"

    run()


@each_op
def test_fallback(op):
    @profile(20, 0.1)
    @given(hard_calls(op), cotangent_styles)
    def run(call, cotangents):
        check_backends(call, backends=["reference"], cotangents=cotangents, variants=False)

    run()


@each_op
def test_derivatives(op):
    @profile(15, 0.05)
    @given(getattr(strategies, op)(max_size=9))
    def run(call):
        if op == "dsa_dense_indexer_lse":
            assert not any(
                output.requires_grad
                for output in call.func(call.args[0].requires_grad_(), *call.args[1:], **call.keywords)
            )
        else:
            check_grads(call)

    run()


@each_op
def test_transforms(op):
    @profile(5, 0.02)
    @given(getattr(strategies, op)(max_size=9))
    def run(call):
        check_transforms(call, transforms=("fake", "vmap", "adjoint"))

    run()


def test_every_op_has_a_strategy():
    others = {"backend", "build_mega_gate_plan", "custom_vjp", "define_op", "explain"}
    others |= {"router_z_loss", "sequence_balance_loss", "switch_balance_loss"}  # plain torch
    functions = {name for name in hmops.__all__ if inspect.isfunction(getattr(hmops, name))}
    assert set(OPS) == functions - others | {"grouped_matmul_packed"}
