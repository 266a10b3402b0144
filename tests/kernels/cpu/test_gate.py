"""The edges of the gate's selection, sparse products and threads. tests/backends has the op's contract."""

import pytest
import torch

import hmops
from hmops.ops.gate.primitives import SCORING_FUNCS
from hmops.reference.gate import scores_of
from hmops.testing import check_backends
from tests.kernels.cpu.products import each_dtype, isa, laid_out  # noqa: F401
from tests.kernels.cpu.splitting import check_on_threads
from tests.repeats import on_one_isa


def routing_weights(*args, **kwargs):
    """With no cotangent on the logits, backward is sparse."""
    return hmops.mega_gate(*args, **kwargs)[1]


def decisive_bias(experts):
    """Its steps dwarf the scores, so that rounding cannot change the choice."""
    return 100 * torch.randperm(experts).float()


@pytest.mark.parametrize("experts", [1, 7, 16, 63, 64, 65, 130, 384])
@pytest.mark.parametrize("levels", [1, 3, 50, 10_000])
def test_selection_is_a_stable_sort(experts, levels):
    # These have exact scores: 0, each square root, infinity and NaN.
    roots = torch.randint(10, 10 + levels, (40, experts)).float().clamp(max=4000)
    special = torch.rand(40, experts) < torch.linspace(0, 1, 40).pow(4).unsqueeze(1)
    roots[special] = torch.tensor([0, torch.inf, torch.nan, -torch.nan])[torch.randint(4, (int(special.sum()),))]
    logits = roots.square().masked_fill(roots == 0, -torch.inf)
    bias = -torch.randint(levels, (experts,)).float()
    expected = (roots + bias).argsort(dim=-1, descending=True, stable=True)
    for top_k in {min(top_k, experts) for top_k in (1, 2, 6, 8, 30, 31, 65, experts)}:
        _, indices = hmops.mega_gate_route(logits, bias, top_k=top_k, routed_scaling_factor=1.0)
        assert torch.equal(indices, expected[:, :top_k])


@pytest.mark.parametrize(("low", "high"), [(-12, 12), (-3, 3), (-200, 0), (0, 600), (400, 1e6)])
@pytest.mark.parametrize("offset", [0, 1e4, -3e5])
def test_estimates_rule_out_no_winner_of_a_close_race(low, high, offset):
    logits = torch.empty(384).uniform_(low, high)
    bias = offset - scores_of(logits, "sqrtsoftplus")
    logits = logits + 1e-4 * torch.randn(50, 384)
    # With every expert chosen, nothing is estimated.
    ranked = hmops.mega_gate_route(logits, bias, top_k=384, routed_scaling_factor=1.0)[1]
    for top_k in (1, 6, 30):
        assert torch.equal(
            hmops.mega_gate_route(logits, bias, top_k=top_k, routed_scaling_factor=1.0)[1], ranked[:, :top_k]
        )


@pytest.mark.parametrize("scoring_func", ["sqrtsoftplus", "sigmoid"])
def test_scores_and_slopes_are_accurate_relative_to_their_size(scoring_func):
    reach = 170 if scoring_func == "sqrtsoftplus" else 85
    logits = torch.cat([torch.linspace(-reach, reach, 20_001), torch.randn(20_000)]).unsqueeze(1).requires_grad_()
    options = {"top_k": 1, "routed_scaling_factor": 1.0, "scoring_func": scoring_func}
    scores, _ = hmops.mega_gate_route(logits, torch.zeros(1), **options)
    z = logits.detach().double()
    exact = scores_of(z, scoring_func)
    slopes = z.sigmoid() / (2 * exact) if scoring_func == "sqrtsoftplus" else exact * (-z).sigmoid()
    eps = torch.finfo(torch.float32).eps
    torch.testing.assert_close(scores.double(), exact, rtol=3 * eps, atol=0)
    torch.testing.assert_close(torch.autograd.grad(scores.sum(), logits)[0].double(), slopes, rtol=4 * eps, atol=0)


@each_dtype
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("tokens", "top_k"), [(1, 2), (12, 9), (13, 2), (70, 3)])
def test_few_and_many_tokens_and_rows_longer_than_a_strip(dtype, weight_dtype, tokens, top_k):
    hidden, weight = torch.randn(tokens, 1100).to(dtype), (0.03 * torch.randn(11, 1100)).to(weight_dtype)
    args = laid_out(hidden, "rows").requires_grad_(), weight.requires_grad_(), decisive_bias(11)
    check_backends(
        routing_weights, args, {"top_k": top_k, "routed_scaling_factor": 1.5}, backends=["cpu"], variants=False
    )


@pytest.mark.parametrize("scoring_func", SCORING_FUNCS)
@pytest.mark.parametrize("gate", [hmops.mega_gate, routing_weights])
@on_one_isa
def test_threads(gate, scoring_func):
    hidden, weight = torch.randn(701, 130), 0.05 * torch.randn(70, 130)
    vision = {"vision_bias": decisive_bias(70), "image_mask": torch.rand(701) < 0.3}
    options = {"top_k": 5, "routed_scaling_factor": 1.5, "scoring_func": scoring_func}
    check_on_threads(gate, hidden.requires_grad_(), weight.requires_grad_(), decisive_bias(70), **vision, **options)


@pytest.mark.parametrize("scoring_func", SCORING_FUNCS)
@pytest.mark.parametrize("expert", [-1, 4, 2**32])
def test_backward_refuses_an_expert_out_of_range(scoring_func, expert):
    logits, weight, d_weights = torch.ones(1, 4), torch.ones(4, 4), torch.ones(1, 2)
    saved = d_weights, None, torch.tensor([[0, expert]]), logits if scoring_func == "softmax" else d_weights
    rest = torch.zeros(4), None, None, 2, 1.0, scoring_func, True, 1, 1, 1, None
    with pytest.raises(ValueError, match=f"mega_gate_route: indices holds {expert}, expected 0 to 3"):
        torch.ops.hmops.mega_gate_route_backward(*saved, logits, *rest, [True], backend="cpu")
    with pytest.raises(ValueError, match=f"mega_gate: indices holds {expert}, expected 0 to 3"):
        torch.ops.hmops.mega_gate_backward(None, *saved, logits, weight, *rest, [True, True], backend="cpu")
