"""The sparse kernels' threads, long sums and pairs of bfloat16. tests/backends has the ops' contract."""

import subprocess
import sys

import pytest
import torch

import hmops
from hmops.ops.dsa import cases
from hmops.testing import check_backends
from tests.kernels.cpu.products import isa, whole_numbers  # noqa: F401
from tests.kernels.cpu.splitting import check_on_threads
from tests.repeats import on_one_isa

LAYER = cases.Layer((18, 70), (7, 33), 2, 40, window=21)
RECORDS = [
    cases.attention("csa", LAYER),
    cases.attention("mla", LAYER._replace(rope=9, slots=None)),
    cases.sparse_loss("loss", LAYER._replace(rope=9), weighted=True),
    cases.compress("compress", 2, 700, overlap=True),
]


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)
@on_one_isa
def test_threads(record):
    check_on_threads(record.call, *record.args(torch.bfloat16, tokens=300))


@pytest.mark.parametrize("keys", [1, 3, 37])
def test_keys_that_do_not_divide_among_the_threads(keys):
    query, key = torch.randn(1, 300, 16, 128), torch.randn(1, keys, 1, 128)
    slots = torch.randint(keys, (300, 1, 8))
    call = query, key, None, None, slots, 0.1, [300], [300]
    check_on_threads(hmops.dsa_sparse_attention, *call, compress_ratio=300 // keys)


def test_threads_of_the_indexer():
    q, k, w = whole_numbers(2, 300, 7, 33), whole_numbers(2, 150, 1, 33), whole_numbers(2, 300, 7)
    ends = [70, 71, 400, 590]
    check_on_threads(lambda *indexer: hmops.dsa_indexer(*indexer, ends, ends, 60, compress_ratio=2)[0], q, k, w)


def test_subnormal_bfloat16_keys_count():
    query, key = (2.0**120 * torch.randn(1, 5, 2, 6)).bfloat16(), (2.0**-129 * torch.randn(1, 5, 1, 6)).bfloat16()
    check_backends(
        hmops.dsa_sparse_attention, (query, key, None, None, None, 500.0, None, None), backends=["cpu"], variants=False
    )
    q, k = torch.full((1, 1, 1, 1), 2.0**120).bfloat16(), (2.0**-130 * torch.tensor([1, 3, 2])).bfloat16()
    assert hmops.dsa_indexer(q, k.view(1, 3, 1, 1), torch.ones(1, 1, 1), [1], [3], 3)[0].tolist() == [[[1, 2, 0]]]


def test_a_key_that_every_query_reads_does_not_drift():
    tokens = 2**18
    key, sinks = torch.full((1, tokens, 1, 1), 0.7, requires_grad=True), torch.full((1,), 0.3, requires_grad=True)
    slots = torch.zeros(1, 1, 1, dtype=torch.int32).expand(tokens, 1, 1)
    output = hmops.dsa_sparse_attention(0 * key.detach(), key, None, None, slots, 1.0, None, None, sinks=sinks)[0]
    d_key, d_sinks = torch.autograd.grad(output.sum(), (key, sinks))
    share = torch.tensor(-0.3).sigmoid()
    torch.testing.assert_close(d_key[0, 0, 0, 0], tokens * share, rtol=5e-5, atol=0)
    torch.testing.assert_close(d_sinks[0], -tokens * 0.7 * share * (1 - share), rtol=2e-6, atol=0)


MANY_THREADS = """
import resource, torch, hmops
torch.set_num_threads(32)
query, key = torch.randn(1, 128, 1, 8, requires_grad=True), torch.randn(1, 2**16, 1, 8, requires_grad=True)
def step(tokens):
    with hmops.backend("cpu"):
        hmops.dsa_sparse_attention(query, key, None, None, None, 1.0, [128], [tokens])[0].sum().backward()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(-step(128) + step(2**16))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss counts KiB on Linux")
@pytest.mark.parametrize("isa", [None])  # the process chooses its own
def test_scratch_memory_does_not_grow_with_the_threads(isa):  # noqa: F811
    grown = subprocess.run([sys.executable, "-c", MANY_THREADS], capture_output=True, text=True, check=True).stdout
    assert int(grown) < 128 * 2**10
