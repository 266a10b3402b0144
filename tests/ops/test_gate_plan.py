import copy
import dataclasses
import pickle
from types import SimpleNamespace

import pytest
import torch

import hmops

PLAN = hmops.build_mega_gate_plan("cpu", num_workers=4)


def gate(hidden, plan):
    return hmops.mega_gate(hidden, torch.eye(4), torch.zeros(4), plan, top_k=2, routed_scaling_factor=1.0)


def test_is_cached_immutable_and_copyable():
    assert hmops.build_mega_gate_plan(torch.device("cpu"), num_workers=4) is PLAN
    assert pickle.loads(pickle.dumps(PLAN)) == copy.deepcopy(PLAN) == PLAN
    for owner, name in (PLAN, "num_workers"), (PLAN, "route"), (PLAN.route, "stages"), (PLAN.route.stages[0], "name"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(owner, name, None)


def test_default_workers_follow_the_device(monkeypatch):
    assert hmops.build_mega_gate_plan("cpu").num_workers == torch.get_num_threads()
    assert hmops.build_mega_gate_plan("meta").num_workers == 1
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=132))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert hmops.build_mega_gate_plan("cuda").num_workers == 132
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="there is no cuda to ask"):
        hmops.build_mega_gate_plan("cuda")


@pytest.mark.parametrize(
    ("device", "num_workers", "error", "message"),
    [
        ("cpu", 0, ValueError, "num_workers is 0, expected at least 1"),
        ("cpu", 2.0, TypeError, "num_workers is a float"),
        ("cpu", True, TypeError, "num_workers is a bool"),
        ("abacus", 1, ValueError, "device is 'abacus'"),
        (None, 1, TypeError, "device is a NoneType"),
    ],
)
def test_bad_arguments(device, num_workers, error, message):
    with pytest.raises(error, match=message):
        hmops.build_mega_gate_plan(device, num_workers=num_workers)


@pytest.mark.parametrize(("tokens", "stops"), [(0, []), (3, [1, 2, 3]), (5, [2, 4, 5]), (10, [3, 6, 9, 10])])
def test_row_shards(tokens, stops):
    assert PLAN.row_shards(tokens) == tuple(map(range, [0, *stops], stops))


def test_stages_have_upstreams_names():
    def names(pipeline):
        return " ".join(stage.name for stage in pipeline.stages)

    assert names(PLAN.route) == "Softplus Sqrt AddBias TopK Gather ReduceSum AddEpsilon Div MulScale CastIndex"
    assert names(PLAN.route_grad) == (
        "MulsScaleGrad BroadcastDenominator Neg DivSelected DivSelectedRatio MulCross DivDirect ReduceSum "
        "BroadcastRowSum AddSelectedGrad ZerosLike RouteGradPost"
    )
    assert names(PLAN.route_grad_top1) == "MulsScaleGrad ZerosLike RouteGradPost"


def test_ports():
    assert PLAN.route.inputs == ("logits", "text_bias", "vision_bias", "image_mask")
    assert PLAN.route.replicated == {"text_bias", "vision_bias"}
    assert [stage.writes for stage in PLAN.route.stages[-2:]] == ["routing_weights", "expert_indices"]
    saved = {"logits", "route_scores", "expert_indices", "selected_scores", "normalization_denominator"}
    assert saved - {"logits"} <= {stage.writes for stage in PLAN.route.stages}
    for pipeline in PLAN.route_grad, PLAN.route_grad_top1:
        assert set(pipeline.inputs) == {"grad_routing_weights", *saved}
        assert (pipeline.stages[-1].writes, pipeline.replicated) == ("grad_logits", set())
    assert "  Div         selected_scores, normalization_denominator -> normalized_scores\n" in str(PLAN)


def test_is_an_argument_of_compiled_code_and_changes_no_result():
    hidden, compiled = torch.randn(9, 4), torch.compile(gate, fullgraph=True, backend="aot_eager")
    for plan in PLAN, hmops.build_mega_gate_plan("cpu", num_workers=48):
        torch.testing.assert_close(compiled(hidden, plan), gate(hidden, None), rtol=0, atol=0)
