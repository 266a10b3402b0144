import pytest
import torch

import hmops
from hmops import diagnostics
from hmops.ops.gate.primitives import route_op
from hmops.reference.dsa import chunks
from tests.diagnostics.helpers import captured, fused_matmul_step, route, spoiled


def found(folder, function, *args, **options):
    return diagnostics.first_nonfinite(captured(folder, function, *args, **options), num_workers=4)


def dsa_operands(*tokens):
    shapes = (2, 4), (1, 4), (2,), (2, 3), (1, 3)
    return [torch.randn(*tokens, *shape) for shape in shapes]


def dsa_step(operands, lengths, layout):
    operands[0].requires_grad_()
    options = {"query_lengths": lengths, "key_lengths": lengths, "layout": layout}
    hmops.dsa_dense_indexer_kl_loss(*operands, None, None, None, scale=1.0, **options).backward()


def test_an_overflow_is_laid_at_its_stage(tmp_path):
    x = torch.ones(10, 4)
    x[7] = 1e30
    finding = found(tmp_path, lambda: hmops.swiglu(hmops.swiglu(x)))
    assert (finding.call.occurrence, finding.cause, finding.stage) == (0, "op", "Mul")
    assert (finding.rows.indices, finding.workers) == ((7,), (2,))


def test_an_overflow_in_the_final_rounding_has_no_stage(tmp_path):
    finding = found(tmp_path, hmops.swiglu, torch.tensor([[1.0, 1.0], [300.0, 300.0]], dtype=torch.float16))
    assert (finding.cause, finding.stage, finding.rows.indices) == ("op", None, (1,))


def test_a_nan_made_by_the_kernel_is_not_blamed_on_a_stage(tmp_path):
    with spoiled(route_op, lambda weights, *_: weights[5].fill_(torch.nan)):
        finding = found(tmp_path, route, torch.randn(8, 4))
    assert (finding.cause, finding.stage, finding.rows.indices) == ("kernel", None, (5,))
    assert "kernel, output weights: 2 not finite in row 5 of 8, worker 2 of 4" in str(finding)


def test_a_nan_bias_is_found_though_every_output_is_finite(tmp_path):
    finding = found(tmp_path, route, torch.randn(3, 4), torch.tensor([0, torch.nan, 0, 0]))
    assert (finding.evidence[0].name, finding.stage) == ("correction_bias", "AddBias")


def test_a_fault_in_backward(tmp_path):
    weights = route(torch.full((6, 4), -200.0, requires_grad=True))[0]
    cotangent = torch.ones(6, 2).index_fill(0, torch.tensor(4), 1e30)
    finding = found(tmp_path, weights.backward, cotangent)
    assert (finding.call.direction, finding.cause, finding.rows.indices) == ("backward", "op", (4,))
    assert finding.stage == "DivDirect"  # d is 1e-20 here


def test_a_bad_expert_names_its_rows(tmp_path):
    weight = torch.ones(3, 2, 2)
    weight[2, 0, 0] = torch.inf
    finding = found(tmp_path, hmops.grouped_matmul, torch.ones(9, 2), weight, None, [4, 4, 7])
    assert (finding.cause, finding.stage, finding.rows.indices) == ("input", "Matmul", (4, 5, 6))


@pytest.mark.parametrize("maps_bias", [False, True])
def test_rows_under_vmap(tmp_path, maps_bias):
    logits = torch.randn(3, 8, 4)
    logits[2, 1, 0] = torch.nan
    bias = torch.zeros(3, 4) if maps_bias else torch.zeros(4)
    finding = found(tmp_path, torch.vmap(route, (0, 0 if maps_bias else None)), logits, bias)
    assert {str(summary.rows) for summary in finding.evidence} == {"row 17 of 24 (at [2, 1] of [3, 8])"}
    assert finding.workers == ((0,) if maps_bias else (2,))  # a kernel call for each sample, or one for all


@pytest.mark.parametrize(("tokens", "lengths", "layout"), [((24,), [9, 22], "TND"), ((2, 12), [5, 11], "BSND")])
def test_dsa_rows_are_put_together_from_chunks(tmp_path, monkeypatch, tokens, lengths, layout):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 64)
    operands = dsa_operands(*tokens)
    operands[1].view(24, 4)[19] = torch.nan  # a key, which the queries from 19 to its document's end see
    finding = found(tmp_path, dsa_step, operands, lengths, layout)
    key, stage, *_ = finding.evidence
    assert (key.name, key.rows.indices) == ("index_key", (19,))
    assert (stage.name, stage.rows.indices) == ("ReluDots", tuple(range(19, 22 if layout == "TND" else 23)))


def test_a_dsa_gradient_is_traced_to_its_query(tmp_path):
    operands = dsa_operands(2, 6)
    operands[3][1, 4] = torch.nan
    (call,) = captured(tmp_path, dsa_step, operands, [6, 6], "BSND", direction="backward").calls
    stages = {stage.name: stage.rows for stage in diagnostics.replay(call).stages}
    assert stages["ScaleQueryGrad"] == diagnostics.Rows((10,), (2, 6))


def test_padding_and_masks_are_no_faults(tmp_path):
    operands = dsa_operands(2, 6)
    for operand in operands:
        operand[0, 4:] = torch.nan
    x = torch.ones(7, 3).index_fill(0, torch.tensor([5, 6]), torch.nan)
    masked = torch.tensor([0, -torch.inf, 0, 0])
    with diagnostics.capture(tmp_path):
        dsa_step(operands, [4, 6], "BSND")
        fused_matmul_step(torch.zeros(2, 3, 4), x)
        route(masked.repeat(3, 1).requires_grad_(), masked, scoring_func="softmax")[0].sum().backward()
        hmops.sinkhorn(masked.view(1, 2, 2))
    capture = diagnostics.load(tmp_path)
    assert all(any(summary.nan + summary.inf for summary in call.summaries()) for call in capture.calls)
    assert diagnostics.first_nonfinite(capture) is None


def test_the_last_row_before_the_padding_counts(tmp_path):
    x = torch.ones(7, 3).index_fill(0, torch.tensor([4, 5, 6]), torch.nan)
    assert found(tmp_path, fused_matmul_step, torch.zeros(2, 3, 4), x, direction="backward").rows.indices == (4,)
