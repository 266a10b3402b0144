"""Under NPU graphs each step gets its own values, or the capture raises."""

import pytest
import torch

import hmops
from hmops.core.dispatch.execution import forget_plans
from hmops.demo import compiling
from hmops.kernels.cann import vendor
from hmops.kernels.graph_capture import GraphCaptureError
from hmops.kernels.triton import probe
from hmops.ops.dsa import cases as dsa
from hmops.testing._records import Draw
from tests.npu_sim import audit
from tests.npu_sim.graphs import Graph, graphs_backend
from tests.npu_sim.stack import simulated

STEPS = [2, 6], [5, 6], [1, 3], [0, 4]


@pytest.fixture(autouse=True)
def _a2():
    torch.compiler.reset()
    with simulated("A2"):
        yield


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, device="npu")


def sizes(ends):
    return [ends[0], ends[1] - ends[0]]


@pytest.mark.parametrize("backend", ["cann", "triton"])
@pytest.mark.parametrize("list_device", ["cpu", "npu"])
def test_a_compiled_step_uses_its_own_groups(backend, list_device):
    def layer(x, weight, ends):
        return hmops.grouped_matmul(2 * x, weight, None, ends).sum(1)

    compiled = torch.compile(layer, fullgraph=True, backend=graphs_backend(replayed := set()))
    for ends in STEPS:
        weight = ones(2, 4, 3).requires_grad_()
        with hmops.backend(backend):
            y = compiled(ones(6, 4), weight, torch.tensor(ends).to(list_device))
        y.sum().backward()
        assert y.tolist() == [24] * ends[1] + [0] * (6 - ends[1])
        assert (weight.grad[:, 0, 0] / 2).tolist() == sizes(ends)
    assert "aten.mul.Tensor" in replayed
    ours = {name for name in replayed if name.startswith("hmops")}
    both = {"hmops.grouped_matmul.default", "hmops.grouped_matmul_outer.default"}
    assert ours == (both if list_device == "npu" else set())


@pytest.mark.parametrize("list_device", ["cpu", "npu"])
def test_a_compiled_step_overwrites_main_grad_once(list_device):
    weight = ones(2, 4, 3).requires_grad_()
    weight.main_grad, weight.overwrite_main_grad = ones(2, 4, 3, dtype=torch.float32), True

    def layer(x, ends):
        return hmops.grouped_matmul(x, weight, None, ends, gemm_fusion=True)

    compiled = torch.compile(layer, fullgraph=True, backend=graphs_backend(set()))
    for ends in STEPS:
        on_device = torch.tensor(ends).to(list_device)
        (compiled(ones(6, 4), on_device) + compiled(ones(6, 4), on_device)).sum().backward()
        assert (weight.main_grad[:, 0, 0] / 2).tolist() == sizes(ends)


def test_the_step_of_hmops_check_agrees_under_graphs(monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, fullgraph, mode: compile_(f, backend=graphs_backend(set())))
    with audit.recorded():  # it reads its results back, as the rest of the check does
        fault, replayed, calls = compiling.compare_with_eager(torch.device("npu"), "reduce-overhead")
    assert fault is None
    assert calls - replayed == 3  # the product with a host list, its dx and its dW


def indexer_statistics(query, key, weights, ends):
    return hmops.dsa_dense_indexer_lse(query, key, weights, query_lengths=ends, key_lengths=ends)


def indexer_operands():
    return dsa.dense_operands(Draw(torch.bfloat16, "npu", 0), (6,), (6,), dsa.VENDOR_HEADS)[:3]


def test_a_kernel_that_reads_its_lengths_back_stays_outside():
    compiled, operands = torch.compile(indexer_statistics, backend=graphs_backend(set())), indexer_operands()
    for ends in STEPS:
        with hmops.backend("cann"):
            found, expected = (f(*operands, torch.tensor(ends).to("npu")) for f in (compiled, indexer_statistics))
        assert [tensor.tolist() for tensor in found] == [tensor.tolist() for tensor in expected]


def test_a_compiled_loss_uses_its_own_coefficient_and_count_of_tokens():
    def loss(lengths, coefficient, *operands):
        options = {"query_lengths": lengths, "key_lengths": lengths, "loss_coefficient": coefficient}
        return dsa.dense_loss(*operands, layout="BSND", given=False, **options)

    compiled = torch.compile(loss, fullgraph=True, backend=graphs_backend(set()))
    operands = dsa.dense_operands(Draw(torch.float32, "npu", 0), (1, 6), (1, 6), dsa.ODD_HEADS)
    for length in (6, 5, 3):
        found, expected = (f(torch.tensor([length]), torch.tensor(1 / length), *operands) for f in (compiled, loss))
        assert found.tolist() == expected.tolist()


def captured(step):
    step()
    with (graph := Graph()).capture():
        return graph, step()


@pytest.mark.parametrize("backend", ["cann", "triton"])
def test_a_hand_made_capture_follows_a_device_list(backend):
    x, weight, ends = ones(6, 4), ones(2, 4, 3), torch.tensor([2, 6]).to("npu")
    with hmops.backend(backend):
        graph, y = captured(lambda: hmops.grouped_matmul(x, weight, None, ends))
    ends.copy_(torch.tensor([1, 3]))
    graph.replay()
    assert y[:, 0].tolist() == [4, 4, 4, 0, 0, 0]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_hand_made_capture_of_a_host_list_raises(compiled):
    x, weight = ones(6, 4), ones(2, 4, 3)
    matmul = torch.compile(hmops.grouped_matmul, backend="aot_eager") if compiled else hmops.grouped_matmul
    with pytest.raises(GraphCaptureError, match=r"grouped_matmul cannot be captured.*group_list is on the host"):
        captured(lambda: matmul(x, weight, None, [2, 6]))


@pytest.mark.parametrize(("backend", "reason"), [("cann", "its kernel reads"), ("reference", "runs on the reference")])
def test_a_hand_made_capture_of_a_read_back_raises(backend, reason):
    operands, ends = indexer_operands(), torch.tensor([2, 6]).to("npu")
    with hmops.backend(backend), pytest.raises(GraphCaptureError, match=reason):
        captured(lambda: indexer_statistics(*operands, ends))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_hand_made_capture_of_overwriting_raises(compiled):
    x, weight, ends = ones(6, 4), ones(2, 4, 3).requires_grad_(), torch.tensor([2, 6]).to("npu")
    weight.main_grad, weight.overwrite_main_grad = ones(2, 4, 3, dtype=torch.float32), True
    matmul = torch.compile(hmops.grouped_matmul, backend="aot_eager") if compiled else hmops.grouped_matmul
    with pytest.raises(GraphCaptureError, match="overwrite_main_grad"):
        captured(lambda: matmul(x, weight, None, ends, gemm_fusion=True).sum().backward())


@pytest.mark.parametrize("backend", ["cann", "triton"])
def test_a_first_use_inside_a_capture_raises_and_is_not_held_against_the_backend(backend):
    for forget in (probe.launch_failure.cache_clear, vendor.launch_failure.cache_clear, forget_plans):
        forget()
    x = ones(2, 4)
    with hmops.backend(backend):
        with Graph().capture(), pytest.raises(GraphCaptureError, match="Run the step once before"):
            hmops.swiglu(x)
        assert hmops.swiglu(x).shape == (2, 2)
