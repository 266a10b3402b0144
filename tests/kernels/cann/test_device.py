"""Host syncs, and values on the device that nobody has checked.

Meta tensors stand for the device's: they have no values, so any attempt to read one raises.
"""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from hmops.core.dispatch.execution import executor
from hmops.core.primitive import registry
from hmops.core.torch_glue.torch_internals import TorchDispatchMode
from hmops.kernels import cann
from hmops.testing._flat import map_tensors
from tests.kernels.cann.calls import every_call
from tests.kernels.cann.doubles import installed, metadata, tnd

_NO_CHECKSUM = SimpleNamespace(crc32=lambda text: 0)


class Lengths(torch.Tensor):
    """Integers on the device that can be copied to the host, which counts as a sync."""

    syncs = 0

    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="meta")
        tensor.host_values = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*map_tensors(lambda tensor: tensor.host_values, args), **kwargs or {})
        if not isinstance(result, torch.Tensor) or (kwargs or {}).get("device") == torch.device("cpu"):
            cls.syncs += 1
            return result
        return cls(result)


class Uploads(TorchDispatchMode):
    """Whether each copy from the host blocks. Nothing is pinned for meta, so the simulated NPU's audit holds that."""

    def __init__(self):
        super().__init__()
        self.blocking = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_meta:
            self.blocking.append(not kwargs.get("non_blocking"))
        return result


def on_device(name, double):
    """The double runs on zeros, unseen by `Uploads`, and gives only its results' shapes."""

    def zeros(tensor):
        assert tensor.is_meta, f"{name} got a tensor on the host"
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).zero_()

    def call(*args, **kwargs):
        args, kwargs = map_tensors(zeros, (args, kwargs))
        with mock.patch.object(tnd, "check_cover"), mock.patch.object(metadata, "zlib", _NO_CHECKSUM):
            results = double(*args, **kwargs)
        return map_tensors(lambda tensor: torch.empty_like(tensor, device="meta"), results)

    return call


@pytest.fixture(scope="module")
def calls():
    with installed("A2", omni=True):
        return every_call()


@pytest.mark.parametrize("name", cann.kernels())
@pytest.mark.parametrize("lists", ["on the host", "on the device"])
def test_only_the_dense_indexers_lengths_cost_a_sync(calls, name, lists):
    primitive = registry[f"hmops::{name}"]
    reads_lengths = name.startswith("dsa_dense") and not name.endswith("backward") and lists == "on the device"

    def place(parameter, value):
        if not isinstance(value, torch.Tensor) or (parameter in primitive.host_inputs and lists == "on the host"):
            return value
        return Lengths(value) if parameter.endswith("lengths") else value.detach().to("meta")

    samples = [list(map(place, primitive.names, call.args)) for call in calls if call.primitive is primitive]
    assert samples
    with installed("A2", omni=True, device="meta", adapt=on_device), Uploads() as uploads:
        for args in samples:
            Lengths.syncs = 0
            executor(primitive)(*args, backend="cann")
            assert Lengths.syncs == reads_lengths
    assert not any(uploads.blocking)


def run_unchecked(name, **arguments):
    """The core checks values only on the host, so this goes round it, as a list on the device would."""
    with installed("A2"):
        return cann.kernels()[name][0].run(**arguments)


@pytest.mark.parametrize(("values", "kind"), [([2, 1, 9], 0), ([2, -1, 2**62], 1)])
def test_bad_group_lists_stay_inside_the_buffers(values, kind):
    x, groups = torch.ones(4, 2).half(), {"group_list": torch.tensor(values), "group_list_type": kind}
    weight = torch.tensor([1, 2, 3]).half().view(3, 1, 1).expand(3, 2, 2)
    assert run_unchecked("grouped_matmul", x=x, weight=weight, bias=None, **groups)[:, 0].tolist() == [2, 2, 6, 6]
    main_grad = run_unchecked("grouped_matmul_outer", x=x.T, weight=x, **groups).float()
    run_unchecked("grouped_matmul_accumulate_", main_grad=main_grad, x=x.T, weight=x, **groups)
    assert main_grad[:, 0, 0].tolist() == [4, 0, 4]


def test_bad_rows_stay_inside_the_buffer():
    rows = torch.tensor([2**40, -1, 1])
    out = run_unchecked("moe_token_unpermute", permuted_tokens=torch.eye(3), sorted_indices=rows, probs=None)
    assert out.argmax(1).tolist() == [2, 0, 1]


def test_bad_lengths_stay_inside_the_buffers():
    indexer = {"index_query": torch.zeros(1, 3, 8, 128).half(), "index_key": torch.zeros(1, 3, 1, 128).half()}
    lengths = dict.fromkeys(("query_lengths", "key_lengths"), torch.tensor([[1, -5, 9]]))
    out = registry["hmops::dsa_dense_indexer_lse"].Outputs(torch.empty(1, 1, 3), torch.empty(1, 1, 3))
    run_unchecked("dsa_dense_indexer_lse", **indexer, head_weights=torch.ones(1, 3, 8), **lengths, out=out)
    assert out.exp_sum.flatten().tolist() == [1, 1, 2]
