"""A replay accepts what the checks accept, and no more."""

import json

import pytest
import torch
from torch import Tensor

import hmops
from hmops import diagnostics
from hmops.core.dispatch.execution import forget_plans
from hmops.core.primitive import registry
from hmops.kernels.interface import Kernel
from hmops.testing import compare_backends
from hmops.testing._catalogue import VENDOR_SIZED
from tests.diagnostics.helpers import captured
from tests.kernels.cann.doubles import installed
from tests.testing import planted


def verdicts(folder, op, args, backend):
    """Whether the check accepts the call, and whether the replays of its kernel calls do."""
    with diagnostics.capture(folder):
        (comparison,) = compare_backends(op, args, backends=[backend], variants=False)
    assert comparison.exception is None
    calls = [call for call in diagnostics.load(folder).calls if call.backend == backend]
    return not comparison.failed, all(diagnostics.replay(call).agrees for call in calls)


def with_kernel(op, kernel, **facts):
    op.register_kernel("planted")(kernel)
    registry[op.primitive.name()].kernels["planted"] = Kernel(kernel, **facts), None
    return op


@pytest.mark.parametrize("rounds_inside", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_both_draw_the_line_at_the_same_error(tmp_path, dtype, rounds_inside):
    def centred(x: Tensor) -> Tensor:
        return x.double() - x.double().mean(-1, keepdim=True)

    op = hmops.define_op(planted.fresh_name(), centred, None, lambda x: x, rows=["x"])
    x, found = (torch.randn(5, 6) + 30).to(dtype), set()
    x[0] *= 1e6  # which must hide nothing in the other rows
    for step in range(-48, 6):
        error = torch.zeros(5, 1).index_fill(0, torch.tensor(3), 1.5**step)
        with_kernel(op, lambda x, error=error: centred(x) + error, rounds_inside=rounds_inside)
        found.add(verdicts(tmp_path / str(step), op, [x], "planted"))
    assert found == {(True, True), (False, False)}


@pytest.mark.parametrize("record", VENDOR_SIZED, ids=lambda record: record.name)
def test_the_vendors_roundings_are_not_blamed(tmp_path, record):
    with installed("A2", True):
        forget_plans()
        assert verdicts(tmp_path, record.call, record.args(torch.bfloat16, tokens=5), "cann") == (True, True)
    forget_plans()


@pytest.mark.parametrize(("backend", "rounds_inside"), [("cann", True), ("cpu", False)])
def test_a_capture_from_before_kernels_declared_their_rounding(tmp_path, backend, rounds_inside):
    captured(tmp_path, lambda: hmops.sinkhorn(torch.ones(2, 2, requires_grad=True)).sum().backward())
    manifest = tmp_path / "rank0" / "manifest.jsonl"
    header, forward, backward, end = map(json.loads, manifest.read_text().splitlines())
    for entry in (forward, backward):
        del entry["kernel"], entry["rounds_inside"], entry["result_form"]
    manifest.write_text("".join(json.dumps(e) + "\n" for e in (header, forward | {"backend": backend}, backward, end)))
    assert [call.rounds_inside for call in diagnostics.load(tmp_path).calls] == [rounds_inside] * 2


def test_a_backward_inherits_the_rounding_of_the_residuals_that_it_reads(tmp_path):
    def forward(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.double().exp(), x.double().exp()

    def shapes(x):
        return x, x._replace(dtype=torch.float64 if x.dtype == torch.float64 else torch.float32)

    op = hmops.define_op(
        planted.fresh_name(), forward, lambda d_y, x: d_y * x.double().exp(), shapes, residuals=["growth"]
    )
    with_kernel(op, lambda x: ((x / 2).exp().square(),) * 2, rounds_inside=True)
    op.register_vjp_kernel("planted")(lambda d_y, growth: d_y * growth)
    assert verdicts(tmp_path, op, [torch.rand(200).bfloat16()], "planted") == (True, True)


@pytest.mark.parametrize(
    ("second", "rounds_inside", "is_right"), [(0.999, True, True), (0.9, True, False), (0.999, False, False)]
)
def test_only_a_kernel_that_rounds_inside_may_rank_rounded_scores(tmp_path, second, rounds_inside, is_right):
    def best(x: Tensor) -> Tensor:
        return x.argmax(-1, keepdim=True)

    op = hmops.define_op(
        planted.fresh_name(), best, None, lambda x: hmops.Spec((1, 1), torch.int64), selects={"y": lambda x: x}
    )
    with_kernel(op, lambda x: torch.tensor([[1]]), rounds_inside=rounds_inside)
    assert verdicts(tmp_path, op, [torch.tensor([[1, second]])], "planted") == (is_right, is_right)


@pytest.mark.parametrize(("error", "is_right"), [(0, True), (0.01, False)])
def test_a_kernel_may_give_its_results_in_another_form(tmp_path, error, is_right):
    def statistics(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.amax(-1), (x - x.amax(-1, keepdim=True)).exp().sum(-1)

    def shapes(x):
        return (x._replace(shape=x.shape[:-1]),) * 2

    op = hmops.define_op(planted.fresh_name(), statistics, None, shapes, outputs=["maximum", "total"])
    with_kernel(
        op,
        lambda x: (x.logsumexp(-1) + error, x.new_ones(len(x))),
        result_form=lambda results: (results[0] + results[1].log(), torch.ones_like(results[1])),
    )
    assert verdicts(tmp_path, op, [torch.randn(3, 5)], "planted") == (is_right, is_right)


def test_saturating_is_no_rounding(tmp_path):
    def square(x: Tensor) -> Tensor:
        return x.double().square()

    op = with_kernel(
        hmops.define_op(planted.fresh_name(), square, None, lambda x: x), lambda x: square(x).clamp(0, 65504)
    )
    assert verdicts(tmp_path, op, [torch.tensor([1000.0]).half()], "planted") == (False, False)
