"""Parameters' gradients over a million equal tokens, whose rounding errors all lean the same way."""

import pytest
import torch

import hmops
from hmops.kernels.cpu import extension

TOKENS = 2**20 + 3
BOUND = 512 * 2.0**-25 + 64 * 2.0**-25  # a run of 512 terms in float32, within a run of 64 such sums


def matmul(x, weight, bias):
    return [hmops.grouped_matmul(x, weight, bias, [len(x)])]


def gate(x, weight):
    return hmops.mega_gate(x, weight, torch.zeros(4), top_k=2, routed_scaling_factor=1.0)[:2]


def pre(x, phi, alpha, beta, gamma):
    return hmops.mhc_pre(x, phi, alpha, beta, 1, 1, gamma=gamma)[:2]


CASES = {
    "thin matmul": (matmul, [(1, 4, 8), (1, 8)]),
    "sparse gate": (lambda *operands: gate(*operands)[1:], [(4, 4)]),
    "dense gate": (gate, [(4, 4)]),
    "mhc": (pre, [(3, 4), (3,), (3,), (4,)]),
}


def gradients(function, shapes, tokens, dtype):
    torch.manual_seed(0)
    x, *parameters = (torch.randn(shape).to(dtype) for shape in [(1, 4), *shapes])
    outputs = function(x.repeat(tokens, 1), *(parameter.requires_grad_() for parameter in parameters))
    seeds = [torch.randn(1, y.shape[1]).to(dtype).repeat(tokens, 1) for y in outputs]
    return torch.autograd.grad(outputs, parameters, seeds)


def assert_near(actual, exact):
    assert (actual - exact).abs().max() <= BOUND * exact.abs().max()


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("case", CASES)
def test_gradients(case, backend):
    with hmops.backend("reference"):
        of_one_token = gradients(*CASES[case], 1, torch.float64)
    with hmops.backend(backend):
        for actual, one in zip(gradients(*CASES[case], TOKENS, torch.float32), of_one_token, strict=True):
            assert_near(actual, TOKENS * one)


@pytest.mark.parametrize("isa", extension.supported_isas())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_packed_product_into_main_grad(isa, dtype):
    """Wide enough for whole and ragged panels, with a second group that must not inherit the first's sums."""
    x, d_y, sizes = torch.rand(26, 1).to(dtype), torch.rand(1, 70).to(dtype), torch.tensor([2**18, 5])
    main_grad, total = torch.ones(2, 26, 70), int(sizes.sum())
    with extension.using(isa):
        operands = x.expand(-1, total), d_y.expand(total, -1), sizes
        torch.ops.hmops.grouped_matmul_accumulate_(main_grad, *operands, 1, backend="cpu")
    for actual, size in zip(main_grad, sizes, strict=True):
        assert_near(actual, 1 + size * (x.double() @ d_y.double()))
