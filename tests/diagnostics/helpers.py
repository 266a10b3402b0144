from contextlib import contextmanager
from pathlib import Path

import torch

import hmops
from hmops import diagnostics
from hmops.core.dispatch import backends
from hmops.core.dispatch.execution import forget_plans
from hmops.core.primitive import registry

VERSION_1 = Path(__file__).parent / "version1"


def route(logits, bias=None, top_k=2, **options):
    bias = torch.zeros(logits.shape[-1]) if bias is None else bias
    return hmops.mega_gate_route(logits, bias, top_k=top_k, routed_scaling_factor=1.5, **options)


def captured(folder, function, *args, **options):
    with diagnostics.capture(folder, **options):
        function(*args)
    return diagnostics.load(folder)


def forward_and_backward(record, dtype=torch.float32):
    args = record.args(dtype)
    for arg in args[: record.differentiable]:
        arg.requires_grad_()
    if outputs := [output for output in record.call(*args) if output.requires_grad]:
        torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])


def fused_matmul_step(main_grad, x):
    weight = torch.ones(2, 3, 4, requires_grad=True)
    weight.main_grad = main_grad
    hmops.grouped_matmul(x, weight, None, [2, 5], gemm_fusion=True).sum().backward()


@contextmanager
def spoiled(op, spoil, backward=False):
    """Serve `op` by a kernel named "spoiled": the reference, then `spoil(*results)`, which changes them in place."""
    primitive = registry[op.primitive.name()]
    primitive = primitive.backward if backward else primitive

    def kernel(**args):
        results = primitive.rule(primitive.reference)(args)
        results = [result.clone() for result in (results if isinstance(results, tuple) else [results])]
        spoil(*results)
        return results

    def takes_groups(num_groups=1, top_k_groups=1):
        return None

    (op.register_vjp_kernel if backward else op.register_kernel)("spoiled", declines=takes_groups)(kernel)
    try:
        yield
    finally:
        del primitive.kernels["spoiled"]
        backends.known_names.remove("spoiled")
        forget_plans()
