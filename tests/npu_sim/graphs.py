"""NPU graphs on the simulated device, and a compile backend that uses them as `mode="reduce-overhead"` does."""

import itertools
from contextlib import contextmanager
from unittest import mock

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.fx.passes.split_module import split_module
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.npu_sim import audit, device


def _as_recorded(tensor):
    """The device's memory at this address, or the host's values of this moment."""
    return tensor.clone() if tensor.is_cpu else device._device_view(device._host_view(tensor))


class Graph:
    """It holds launches. What a launch took from the host stays as it was, and waiting for the device is an error."""

    def __init__(self):
        self.launches = []

    @contextmanager
    def capture(self):
        launch = device._on_host

        def record(function, args, kwargs):
            results = launch(function, args, kwargs)
            self.launches.append((function, *tree_map_only(torch.Tensor, _as_recorded, (args, kwargs, results))))
            return results

        def refuse(cause):
            raise RuntimeError(f"{cause} is not permitted while the stream is capturing")

        with (
            mock.patch.object(device, "_on_host", record),
            mock.patch.object(audit, "note_sync", refuse),
            mock.patch.object(device.module, "is_current_stream_capturing", return_value=True, create=True),
        ):
            yield

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, results in self.launches:
            again = device._on_host(function, args, kwargs)
            for old, new in zip(tree_leaves(results), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor):
                    device._host_view(old).copy_(device._host_view(new))


class _Graphed(torch.nn.Module):
    """Warms up, captures, and from then on replays. As in torch_npu, an input on the host is not looked at again."""

    def __init__(self, module, replayed):
        super().__init__()
        self.module, self.replayed, self.calls = module, replayed, 0

    def forward(self, *args):
        self.calls += 1
        if self.calls == 1:
            return self.module(*args)
        if self.calls == 2:
            self.graph, self.inputs = Graph(), tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args)
            with self.graph.capture():
                self.outputs = self.module(*self.inputs)
        else:
            for static, arg in zip(self.inputs, args, strict=True):
                if isinstance(arg, torch.Tensor) and not arg.is_cpu:
                    static.copy_(arg)
            self.graph.replay()
            self.replayed.update(str(op) for op in map(_op_of, self.module.graph.nodes))
        return tree_map_only(torch.Tensor, torch.clone, self.outputs)


def _op_of(node):
    is_mutation = isinstance(node.target, torch._ops.HigherOrderOperator)
    return node.args[0] if is_mutation else node.target


def _stays_outside(node):
    """Inductor's rule: an op with the tag, an op on the host, and a copy between devices or into an input."""
    results = [value for value in tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]
    is_tagged = torch.Tag.cudagraph_unsafe in getattr(_op_of(node), "tags", ())
    is_unpacking = node.name.startswith("getitem") and _stays_outside(node.args[0])
    is_copy = node.target is torch.ops.aten.copy_.default or "device" in node.kwargs
    return is_tagged or is_unpacking or is_copy or any(result.is_cpu for result in results)


def graphs_backend(replayed):
    """A backend for torch.compile. The set `replayed` gains the name of each op that runs from a graph."""

    def compiler(module, _):
        calls = [node for node in module.graph.nodes if node.op == "call_function"]
        runs = [(outside, list(nodes)) for outside, nodes in itertools.groupby(calls, _stays_outside)]
        part_of = {node: part for part, (_, nodes) in enumerate(runs) for node in nodes}
        parts = split_module(module, None, part_of.__getitem__, keep_original_order=True)
        for part, (outside, _) in enumerate(runs):
            if not outside:
                setattr(parts, f"submod_{part}", _Graphed(getattr(parts, f"submod_{part}"), replayed))
        return make_boxed_func(parts)

    return aot_autograd(fw_compiler=compiler, partition_fn=min_cut_rematerialization_partition)
