"""What Inductor leaves out of a CUDA graph, asked with fake tensors. tests/npu_sim captures and replays whole steps."""

import pytest
import torch
from torch._functorch.aot_autograd import aot_function
from torch._inductor import config
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import decompose_auto_functionalized
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import hmops
from hmops.core.dispatch import backends
from hmops.kernels.interface import Kernel
from hmops.ops.grouped_matmul.overwriting import address_of, clear_once_in_a_graph
from hmops.ops.grouped_matmul.primitives import accumulate_op


@pytest.fixture
def gpu(monkeypatch):
    """A GPU whose kernels are never launched. The test may change the table."""
    names = "grouped_matmul", "grouped_matmul_accumulate_", "swiglu"
    kernels = {name: [Kernel(lambda: None)] for name in names}
    monkeypatch.setattr(backends.load("triton"), "unavailable", lambda device: None)
    monkeypatch.setattr(backends.load("triton"), "kernels", lambda: kernels)
    with FakeTensorMode(shape_env=ShapeEnv()):
        yield kernels


def outside_the_graph(function, *args):
    """For each op of ours that `function` calls, in order, its name and whether Inductor cuts the graph there."""
    found, mode = [], args[0].fake_mode

    def partition(module, inputs):
        graphs = config.patch({"triton.cudagraphs": True, "graph_partition": True})
        with graphs, V.set_fake_mode(mode), V.set_debug_handler(DebugContext()):
            for node in module.graph.nodes:
                node.meta["only_clone_these_tensors"] = ()  # as Inductor would find; a copy would need a real GPU
            decompose_auto_functionalized(module.graph)
            lowering = GraphLowering(module, inputs, shape_env=mode.shape_env)
            with V.set_graph_handler(lowering):
                lowering.run(*inputs)
                lowering.init_wrapper_code()
                scheduler = Scheduler(lowering.operations)
                for node in scheduler.nodes:
                    if (op := getattr(node.node, "op_overload", None)) and op.namespace.startswith("hmops"):
                        found.append((op.overloadpacket.__name__, bool(scheduler.should_partition(node))))
        return module

    aot_function(function, partition, decompositions=select_decomp_table())(*args)
    return found


def operands(list_device):
    x, weight = torch.empty(6, 4, device="cuda"), torch.empty(2, 4, 4, device="cuda")
    return x, weight, torch.empty(2, dtype=torch.int64, device=list_device)


def layer(x, weight, ends):
    return hmops.swiglu(hmops.grouped_matmul(x, weight, None, ends))


def test_only_the_call_with_a_host_list_is_left_out(gpu):
    def both(x, weight, on_host, on_device):
        return layer(hmops.grouped_matmul(x, weight, None, on_host), weight, on_device)

    found = outside_the_graph(both, *operands("cpu"), operands("cuda")[2])
    assert found == [("grouped_matmul", True), ("grouped_matmul", False), ("swiglu", False)]


@pytest.mark.parametrize("kernel", [Kernel(lambda: None, reads_lists=True), Kernel(lambda: None, lambda: "declines")])
def test_a_kernel_or_the_reference_that_reads_a_device_list_is_left_out(gpu, kernel):
    gpu["grouped_matmul"] = [kernel]
    assert outside_the_graph(layer, *operands("cuda")) == [("grouped_matmul", True), ("swiglu", False)]


@pytest.mark.parametrize("list_device", ["cpu", "cuda"])
def test_overwriting_is_left_out_and_adding_follows_its_list(gpu, list_device):
    def backward(x, weight, ends):
        main_grad = hmops.grouped_matmul(x.mT, x, None, ends, group_type=2)
        address, ends_again = address_of(main_grad, ends)
        clear_once_in_a_graph(main_grad, address)
        accumulate_op(main_grad, x.mT, x, ends_again, 0)
        return main_grad

    found = dict(outside_the_graph(backward, *operands(list_device)))
    assert found["address_of"]
    assert found["clear_once_"]
    assert found["grouped_matmul_accumulate_"] == (list_device == "cpu")


def test_an_exported_program_names_the_plain_op(gpu):
    class Layer(torch.nn.Module):
        forward = staticmethod(layer)

    program = torch.export.export(Layer(), operands("cpu")).run_decompositions({})
    assert torch.ops.hmops.grouped_matmul.default in [node.target for node in program.graph.nodes]
