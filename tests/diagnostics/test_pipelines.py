import pytest
import torch

import hmops
from hmops import diagnostics
from hmops.core.primitive import registry
from hmops.diagnostics._pipelines import lines_of
from hmops.testing._catalogue import RECORDS
from tests.diagnostics.helpers import captured, forward_and_backward, fused_matmul_step, route

PLAN = hmops.build_mega_gate_plan("cpu", num_workers=4)
PRIMITIVES = [name for name, primitive in registry.items() if primitive.is_built_in and not primitive.is_tangent]


def stage_values(call):
    values = {}
    outputs = diagnostics.replay(call, on_stage=values.__setitem__).outputs
    return values, outputs


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    """For each primitive, the first call; the catalogue's first record of an op takes every option."""
    folder = tmp_path_factory.mktemp("every_op")
    with diagnostics.capture(folder), hmops.backend("reference"):
        # Under grad(vmap) the forward keeps no gradients, so the losses' backward goes through every stage.
        for record in (record for record in RECORDS if record.name.endswith("kl_loss")):
            query, *rest = record.args()
            mapped = torch.vmap(record.call, (0, *[None] * len(rest)))
            torch.func.grad(lambda *args, mapped=mapped: mapped(*args)[0].sum())(query[None], *rest)
        for record in RECORDS:
            forward_and_backward(record)
        fused_matmul_step(torch.zeros(2, 3, 4), torch.ones(5, 3))
    calls = diagnostics.load(folder).calls
    shortened = [call for call in calls if call.direction == "forward" and call.options.get("keep_gradients") is False]
    return {call.op: call for call in reversed(calls) if call not in shortened}


@pytest.mark.parametrize("op", PRIMITIVES)
def test_a_pipeline_is_what_the_reference_runs(calls, op):
    pipeline = diagnostics.pipeline(op)
    values, outputs = stage_values(calls[op])
    assert list(values) == [stage.name for stage in pipeline.stages]
    written = {lines_of(op)[stage.name].output: values[stage.name] for stage in pipeline.stages}
    assert set(outputs) - {"kept"} <= set(written)
    if "grouped_matmul" not in op and "dsa" not in op:  # whose stages come in pieces
        for name in outputs.keys() & written.keys():
            assert torch.equal(written[name].flatten().to(outputs[name].dtype), outputs[name].flatten())
    if "gate" not in op:  # whose ports have upstream's names
        assert set(pipeline.inputs) <= set(registry[op].names)


def test_the_gradient_stages_hold_upstreams_terms(tmp_path):
    logits = torch.logit(torch.tensor([[0.6, 0.2, 0.1]], dtype=torch.float64)).requires_grad_()
    weights, _ = route(logits, scoring_func="sigmoid")
    (call,) = captured(tmp_path, weights.backward, torch.tensor([[2.0, 4.0]])).calls
    expected = {
        "MulsScaleGrad": [3, 6],
        "BroadcastDenominator": [0.8, 0.8],
        "Neg": [-3, -6],
        "DivSelected": [0.75, 0.25],
        "DivSelectedRatio": [0.9375, 0.3125],
        "MulCross": [-2.8125, -1.875],
        "DivDirect": [3.75, 7.5],
        "ReduceSum": [-4.6875],
        "BroadcastRowSum": [-4.6875, -4.6875],
        "AddSelectedGrad": [-0.9375, 2.8125],
        "ZerosLike": [0, 0, 0],
        "RouteGradPost": [-0.225, 0.45, 0],
    }
    values = {name: value[0].tolist() for name, value in stage_values(call)[0].items()}
    assert values == {name: pytest.approx(row) for name, row in expected.items()}


def test_other_options_run_other_stages(tmp_path):
    logits = torch.randn(3, 4, requires_grad=True)
    capture = captured(tmp_path / "top1", lambda: route(logits, top_k=1, scoring_func="softmax")[0].sum().backward())
    forward, backward = (list(stage_values(call)[0]) for call in capture.calls)
    assert forward == ["Softmax", "AddBias", "TopK", "Gather", "MulScale", "CastIndex"]
    assert backward == [stage.name for stage in PLAN.route_grad_top1.stages]
    (call,) = captured(tmp_path / "groups", lambda: route(logits, num_groups=2)).calls
    assert list(stage_values(call)[0])[2:5] == ["AddBias", "OpenGroups", "TopK"]


def test_the_picture_names_every_stage_port_and_shard():
    from matplotlib.figure import Figure

    ax = diagnostics.plot_pipeline(PLAN.route, shards=PLAN.row_shards(10), highlight="Div", ax=Figure().subplots())
    texts = {text.get_text() for text in ax.texts}
    assert {word for stage in PLAN.route.stages for word in (stage.name, stage.writes)} <= texts
    assert {"logits", "worker 3", "rows 9-9"} <= texts
    with pytest.raises(ValueError, match="highlight is 'Divide'"):
        diagnostics.plot_pipeline(PLAN.route, highlight="Divide")


def test_an_unknown_op_is_refused():
    with pytest.raises(ValueError, match=r"op is 'gate', expected one of .*mega_gate_route"):
        diagnostics.pipeline("gate")
