"""A cut model on two simulated NPUs reaches the kernels that an uncut one does. gloo stands in for HCCL."""

import copy

import pytest
import torch
from torch.testing import assert_close

import hmops.nn
from hmops.core.dispatch import observers
from hmops.integrations.transformers import patch
from tests.distributed.ranks import Ranks, mesh_of
from tests.npu_sim import audit, device, step
from tests.npu_sim.stack import simulated

ENDS = [130, 133, 139]  # the cut falls inside the first document, and inside a group of either ratio
CHECKS_THE_BATCH = "hmops/distributed/collectives.py"

_collectives = torch.library.Library("_c10d_functional", "IMPL")


def _through_the_host(op):
    def collective(*args):
        return torch.ops._c10d_functional.wait_tensor(op(*args))

    return device.as_kernel(op.__name__, collective)


for _name in ("all_gather_into_tensor", "reduce_scatter_tensor", "all_reduce"):
    _collectives.impl(_name, _through_the_host(getattr(torch.ops._c10d_functional, _name)), "PrivateUse1")


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    ranks = Ranks(2, tmp_path_factory)
    yield ranks.run
    ranks.stop()


def on_npu(module):
    with audit.recorded():
        return copy.deepcopy(module).to("npu")


def assert_same_kernels(uncut, cut):
    """Each computes a loss."""
    results = []
    for compute, may_sync in ((uncut, ()), (cut, [CHECKS_THE_BATCH])):
        with simulated("A2", omni=False, may_sync=may_sync) as vendor_ops, observers.observe((calls := []).append):
            (loss := compute()).backward()
        served = {(call.primitive.name, call.backend) for call in calls if call.primitive.name.startswith("dsa_")}
        assert {pair for pair in served if pair[0] in step.SPARSE_STAGE} == {(op, "cann") for op in step.SPARSE_STAGE}
        results.append((loss.detach().cpu(), served, set(vendor_ops)))
    assert results[1][1:] == results[0][1:]
    assert_close(results[1][0], results[0][0], rtol=step.TOLERANCES["loss"], atol=0)


def _a_patched_model(kind):
    uncut = on_npu(step.build(kind))
    cut = on_npu(patch(step.build(kind), indexer_loss="sparse", context_parallel=mesh_of(2)))
    tokens = torch.randint(step.VOCABULARY, (1, ENDS[-1])).to("npu")
    inputs = {"input_ids": tokens, "labels": tokens, "cu_seq_lens_q": torch.tensor([0, *ENDS]).int().to("npu")}
    assert_same_kernels(lambda: uncut(**inputs, use_cache=False).loss, lambda: cut(**inputs).loss)


@pytest.mark.parametrize("kind", step.MODELS)
def test_a_patched_model(on_two_ranks, kind):
    on_two_ranks(_a_patched_model, kind)


def _sparse_attention():
    sizes = {"hidden_size": 16, "num_heads": 2, "head_dim": 512, "index_heads": 64, "index_head_dim": 128}
    layer = on_npu(hmops.nn.SparseAttention(**sizes, compress_ratio=4, top_k=512, sliding_window=128).bfloat16())
    x, mesh = torch.randn(1, ENDS[-1], 16).bfloat16().to("npu"), mesh_of(2)

    def uncut():
        output, loss = layer(x, ends=ENDS)
        return output.float().square().mean() + loss

    def cut():
        span = hmops.nn.Span(mesh, x, ends=ENDS)
        output, loss = layer(span.cut(x), span=span)
        return span.gather(output).float().square().mean() + loss

    assert_same_kernels(uncut, cut)


def test_sparse_attention(on_two_ranks):
    on_two_ranks(_sparse_attention)
