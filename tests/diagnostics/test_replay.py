from dataclasses import replace

import pytest
import torch

import hmops
from hmops import diagnostics
from hmops.demo.model import CONTEXT, LanguageModel
from hmops.ops.gate.primitives import route_op
from hmops.ops.mhc.primitives import post_op
from hmops.reference.dsa import chunks
from hmops.testing._catalogue import RECORDS
from tests.diagnostics.helpers import captured, forward_and_backward, route, spoiled


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)
def test_right_kernels_agree_with_their_replay(tmp_path, record, dtype):
    capture = captured(tmp_path, forward_and_backward, record, dtype)
    assert capture.calls
    assert [diagnostics.replay(call).differences for call in capture.calls] == [()] * len(capture.calls)
    assert diagnostics.first_nonfinite(capture) is None


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_a_small_error_shows_at_any_scale_and_beside_a_huge_row(tmp_path, scale):
    x, streams = scale * torch.randn(9, 4), scale * torch.randn(9, 8)
    x[0] *= 1e9
    with spoiled(post_op, lambda y: y[6].mul_(1.001)):
        (call,) = captured(tmp_path, hmops.mhc_post, x, streams, torch.rand(9, 2), torch.rand(9, 2, 2), 2).calls
    (difference,) = diagnostics.replay(call).differences
    assert (difference.name, difference.rows.indices) == ("y", (6,))
    assert diagnostics.replay(call, tolerance=0.01).agrees


def test_a_result_that_is_all_rounding_error_does_not_differ(tmp_path):
    """Two streams cancel, and the kernel is nearer the truth than the float32 reference."""
    stream, third = torch.randn(20, 8), torch.full((20, 2, 2), 1 / 3)
    args = torch.randn(20, 8) * 1e-9, torch.cat([stream * 3, -stream], 1), torch.ones(20, 2), third
    third[:, 1] = 1
    exact = hmops.mhc_post(*(arg.double() for arg in args), 2)
    with spoiled(post_op, lambda y: y.copy_(exact)):
        (call,) = captured(tmp_path, hmops.mhc_post, *args, 2).calls
    assert diagnostics.replay(call).agrees
    assert not diagnostics.replay(call, tolerance=1e-4).agrees


def _sum_of_sinkhorn():
    hmops.sinkhorn(torch.randn(64, 4, 4, requires_grad=True)).sum().backward()


def _equal_streams():
    layer = hmops.nn.HyperConnection(torch.tanh, hidden_size=32, num_stream=4)
    layer(torch.randn(64, 32).tile(4)).square().sum().backward()


def _the_demos_step():
    language_loss, indexer_loss, _ = LanguageModel()(torch.randint(256, (2, CONTEXT + 1)))
    (language_loss + indexer_loss).backward()


@pytest.mark.parametrize("step", [_sum_of_sinkhorn, _equal_streams, _the_demos_step])
def test_healthy_kernels_agree_where_the_reference_cancels_exactly(tmp_path, step):
    replays = map(diagnostics.replay, captured(tmp_path, step).calls)
    assert [str(found) for replayed in replays for found in replayed.differences] == []


def test_a_wrong_kernel_still_shows_where_the_reference_cancels(tmp_path):
    with spoiled(hmops.primitives.sinkhorn, lambda d_h_res: d_h_res[5].add_(1e-4), backward=True):
        _, call = captured(tmp_path, _sum_of_sinkhorn).calls
    assert [found.rows.indices for found in diagnostics.replay(call).differences] == [(5,)]


@pytest.mark.parametrize(
    ("experts", "is_tie"), [([0, 2], True), ([0, 3], False), ([0, 0], False), ([0, 9], False), ([1, 0], False)]
)
def test_only_an_equally_good_choice_of_experts_is_excused(tmp_path, experts, is_tie):
    logits = torch.tensor([[5.0, 4, 3, 2], [3, 1 + 1e-6, 1, 0]])
    with spoiled(route_op, lambda _, indices, __: indices[1].copy_(torch.tensor(experts))):
        (call,) = captured(tmp_path, route, logits).calls
    replayed = diagnostics.replay(call)
    assert replayed.agrees == is_tie
    assert (replayed.ties if is_tie else replayed.differences[0].rows).indices == (1,)


def test_a_nan_row_may_take_any_experts_but_not_finite_weights(tmp_path):
    def spoil(weights, indices, _):
        indices.copy_(indices.flip(-1))
        weights[1] = 0.75

    with spoiled(route_op, spoil):
        (call,) = captured(tmp_path, route, torch.full((2, 4), torch.nan)).calls
    assert [(found.name, found.rows.indices) for found in diagnostics.replay(call).differences] == [("weights", (1,))]


def test_a_long_dsa_call_is_replayed_in_pieces(tmp_path):
    tokens, sizes = 1500, []
    operands = torch.randn(1, tokens, 2, 2), torch.randn(1, tokens, 1, 2), torch.randn(1, tokens, 2)
    (call,) = captured(tmp_path, lambda: hmops.dsa_dense_indexer_lse(*operands, layout="BSND")).calls
    replayed = diagnostics.replay(call, on_stage=lambda _, value: sizes.append(value.numel()))
    assert max(sizes) <= chunks.CHUNK_ELEMENTS < tokens * tokens
    maximum = next(stage for stage in replayed.stages if stage.name == "Max")
    assert (maximum.finite, maximum.maximum) == (tokens, replayed.outputs["maximum"].max())
    assert maximum.mean == pytest.approx(replayed.outputs["maximum"].mean().item(), rel=1e-5)


def test_empty_calls(tmp_path):
    with diagnostics.capture(tmp_path):
        route(torch.ones(0, 4))
        torch.vmap(route)(torch.ones(0, 3, 4), torch.ones(0, 4))
    calls = diagnostics.load(tmp_path).calls
    assert [str(diagnostics.replay(call)).splitlines()[-1] for call in calls] == [
        "the kernel agrees with the replay"
    ] * 2


def test_a_users_op_is_replayed_without_stages(tmp_path):
    def clip(x: torch.Tensor, high: float, dtype: torch.dtype) -> torch.Tensor:
        return x.clamp(max=high).to(dtype)

    op = hmops.define_op("test_replay::clip", clip, None, lambda x, dtype: x._replace(dtype=dtype), rows=("x",))
    (call,) = captured(tmp_path, op, torch.tensor([[1.0], [1e6]]), torch.inf, torch.float16).calls
    assert call.options == {"high": torch.inf, "dtype": torch.float16}
    replayed = diagnostics.replay(call)
    assert (replayed.agrees, replayed.stages) == (True, ())
    assert diagnostics.first_nonfinite(tmp_path).rows.indices == (1,)


def test_a_call_that_cannot_be_replayed_says_why(tmp_path):
    (call,) = captured(tmp_path, route, torch.ones(1, 4)).calls
    with pytest.raises(diagnostics.CaptureError, match="import the module that defines it"):
        diagnostics.replay(replace(call, op="elsewhere::op"))
    with pytest.raises(diagnostics.CaptureError, match="top_k is 9"):
        diagnostics.replay(replace(call, options=call.options | {"top_k": 9}))


def test_a_replay_is_not_captured(tmp_path):
    (call,) = captured(tmp_path / "first", route, torch.ones(1, 4)).calls
    assert captured(tmp_path / "second", diagnostics.replay, call).calls == ()


@pytest.mark.parametrize(("rival", "agrees"), [(1 - 1e-7, True), (0.9, False)])
def test_a_group_that_ties_within_rounding_may_be_chosen(tmp_path, rival, agrees):
    def second_group(weights, indices, kept):
        indices += 2
        kept.copy_(logits[:, 2:])
        weights.copy_(kept.sigmoid())

    logits = torch.tensor([[1, 0, rival, 0]])
    options = {"top_k": 2, "routed_scaling_factor": 1.0, "scoring_func": "sigmoid", "normalize": False, "num_groups": 2}
    with spoiled(hmops.primitives.mega_gate_route, second_group), hmops.backend("spoiled"):
        (call,) = captured(tmp_path, lambda: hmops.mega_gate_route(logits, torch.zeros(4), **options)).calls
    assert diagnostics.replay(call).agrees == agrees
