"""mhc_pre on the op that has Sinkhorn inside it."""

import warnings

import pytest
import torch

import hmops
from hmops import primitives
from hmops.core.dispatch import choice
from hmops.testing import check_backends
from hmops.testing._catalogue import Draw
from tests.kernels.cann.doubles import installed


def operands(gamma):
    draw = Draw(torch.bfloat16, "cpu", 0)
    parameters = draw(24, 512, scale=0.05, wide=True), draw(3, wide=True), draw(24, wide=True)
    return draw(5, 512), *parameters, draw(512, wide=True) if gamma else None, 4, 1e-6


@pytest.mark.parametrize("gamma", [False, True])
@pytest.mark.parametrize("hc_eps", [1e-6, 0.05])
def test_any_cotangent_of_the_logits_gets_past_the_vendors_sinkhorn(gamma, hc_eps):
    with installed("A2", omni=True, probed=True) as calls:
        check_backends(primitives.mhc_pre, (*operands(gamma), hc_eps), backends=["cann"])
    assert set(calls) == {"npu_swiglu", "mhc_pre_sinkhorn", "mhc_pre_sinkhorn_backward"}


def test_a_backward_that_walks_another_way_gives_way_to_omni(monkeypatch):
    def without_eps(name, op):
        def backward(*args):
            *others, steps, hc_eps = args
            return op(*others, steps - hc_eps, hc_eps)

        return backward if name == "mhc_pre_sinkhorn_backward" else op

    monkeypatch.setattr(choice, "_warned", set())
    with installed("A2", omni=True, probed=True, adapt=without_eps), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_backends(primitives.mhc_pre, (*operands(False), 1e-6), backends=["cann"])
    assert "runs on omni_training_custom_ops, because cann has a mhc_pre_sinkhorn_backward whose" in str(
        caught[0].message
    )


@pytest.mark.parametrize(
    ("installation", "op"),
    [
        ({"omni": True}, "mhc_post"),
        ({"omni": True, "ops_transformer": False}, "npu_ai_infra_manifold_constrained_hyper_connection_post"),
        ({"ops_transformer": False}, "npu_mhc_post"),
    ],
)
def test_the_order_of_the_packages(installation, op):
    streams = torch.ones(2, 512, dtype=torch.bfloat16)
    with installed("A3", **installation) as calls, hmops.backend("cann"):
        hmops.mhc_post(streams[:, :128], streams, torch.ones(2, 4), torch.ones(2, 4, 4), 4)
    assert calls == [op]
