"""The sparse kernels' bands, their sums over queries, and lengths that the host has not checked."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from hmops.core.primitive import registry
from hmops.kernels.triton import chips, launch
from hmops.kernels.triton.dsa import slots
from hmops.kernels.triton.schedules import Schedule
from hmops.ops.dsa import cases
from hmops.reference.dsa import attention, compress
from hmops.testing import compare_backends
from hmops.testing._catalogue import RECORDS
from tests.backends.records import each_of
from tests.backends.test_sparse import attend, loss, select
from tests.kernels.triton.compilation.record import deterministic
from tests.kernels.triton.targets import AS_GPU
from tests.kernels.triton.test_launches import each_target, run_unchecked
from tests.kernels.triton.test_tiles import shrunk
from tests.repeats import repeats

SPARSE = [record for record in RECORDS if record.name.startswith(("dsa_indexer", "dsa_sparse", "dsa_kl"))]


@pytest.fixture
def low_bands(monkeypatch):
    monkeypatch.setattr(slots, "_LOWEST_BAND", 4)
    monkeypatch.setattr(slots, "_USUAL_SLOTS", 1)


def check_once(on, call, *args):
    """`on.check`, in the caller's deterministic mode and without the variants."""
    (comparison,) = compare_backends(call, on.place(args), backends=["triton"], variants=False)
    if comparison.exception is not None:
        raise comparison.exception
    assert not comparison.failed, str(comparison)
    assert comparison.declined is None


@each_target
@each_of(SPARSE)
def test_several_bands(on, record, low_bands):
    check_once(on, record.call, *record.args(on.dtype, tokens=11))


@pytest.mark.parametrize("target", [AS_GPU], ids=lambda target: target.id)
@each_of(SPARSE)
@repeats("the record with a window", lambda record: record is not SPARSE[1])
def test_the_stages_on_a_gpu_with_no_fused_kernels(on, record, monkeypatch):
    chip = chips.gpu(1, 99 * chips.KIB, "sm_120")
    monkeypatch.setattr(chips, "chip_of", lambda device: chip)
    check_once(on, record.call, *record.args(on.dtype))


@pytest.mark.parametrize("target", [AS_GPU], ids=lambda target: target.id)
@pytest.mark.parametrize("layer", [cases.ODD_CSA, cases.ODD_MLA], ids=["window", "rope"])
def test_the_stages_transpose_few_heads_for_wgmma(on, layer):
    record = cases.attention("attention", layer._replace(heads=(3, 70)))
    with shrunk(fused_dtypes=()):
        check_once(on, record.call, *record.args(torch.bfloat16))


@each_target
@each_of(SPARSE[1:])
@repeats("the records with a rope, which has a second sum", lambda record: record is SPARSE[1])
def test_deterministic_mode_adds_in_order(on, record, low_bands, monkeypatch):
    launched, submit = [], launch.submit

    def record_and_submit(kernel, grid, device, arguments):
        launched.append((kernel, arguments))
        submit(kernel, grid, device, arguments)

    monkeypatch.setattr(launch, "submit", record_and_submit)
    with deterministic():
        check_once(on, record.call, *record.args(on.dtype, tokens=9))
    assert "key_sums.sum_terms" in {launch.name_of(kernel) for kernel, _ in launched}
    for kernel, arguments in launched:
        adds_beside_products = launch.name_of(kernel) == "gathered.scatter" and arguments["terms"] is None
        adds_as_it_goes = arguments.get("IN_ORDER") is False and arguments["indices"] is not None
        assert not adds_beside_products
        assert not adds_as_it_goes
        assert launch.name_of(kernel) != "key_sums.add_terms"


@each_target
@pytest.mark.parametrize("spoilt", ["query", "cotangent"])
def test_a_nan_reaches_only_the_keys_that_its_query_reads(on, spoilt):
    """Though a tile of keys has their neighbours too."""
    draw = on.draw()
    tensors = {"query": draw(1, 6, 2, 3), "cotangent": draw(1, 6, 2, 3)}
    tensors[spoilt][0, 3, 1, 0] = torch.nan
    call = tensors["query"], draw(1, 3, 1, 3), draw(1, 6, 1, 3), None, None, (None, None)
    _, (_, d_entries, d_window) = on.vjp(attend, *call, cotangents=[tensors["cotangent"], None, None])
    assert d_entries.isnan().any(3).flatten().tolist() == [True, True, False]
    assert d_window.isnan().any(3).flatten().tolist() == [False, False, True, True, False, False]


@each_target
def test_keys_that_several_tiles_and_documents_share(on):
    draw, ends = on.draw(), ([3, 3, 7], [66, 70, 200])
    check_once(
        on, partial(attend, ends=ends, size=5), draw(1, 8, 2, 3), draw(1, 100, 1, 3), draw(1, 200, 1, 3), None, None
    )


@pytest.mark.parametrize("target", [AS_GPU], ids=lambda target: target.id)
def test_the_fused_backward_reads_a_saved_output(on, monkeypatch):
    monkeypatch.setitem(registry["hmops::dsa_sparse_attention"].saved_on, "output", ("cpu",))
    check_once(on, SPARSE[2].call, *SPARSE[2].args(torch.bfloat16))


@pytest.mark.parametrize("target", [AS_GPU], ids=lambda target: target.id)
def test_selecting_across_tiles_of_scores(on, monkeypatch):
    chip = chips.chip_of(torch.device("cpu"))
    monkeypatch.setitem(chip.schedules, "selection.select_entries", Schedule(slots=16))
    keys = torch.tensor([3, 1 + 2**-20, 0, 1, -1] * 9)[None, :, None, None]
    ones = torch.ones(1, 2, 1, 1)
    weights = torch.tensor([1.0, -1]).view(1, 2, 1)
    check_once(on, lambda *tensors: select(*tensors, ([2], [45]), 22), ones, keys, weights)


@each_target
def test_bad_lengths_are_clamped(on):
    draw, ends = on.draw(), torch.tensor([[4, -1, 2**40]])
    call = dict.fromkeys(("query_rope", "key_rope", "sinks", "topk_indices")) | {"scale": 1.0, "compress_ratio": 2}
    call |= {"query_nope": draw(1, 9, 2, 4), "compressed_kv": draw(1, 3, 1, 4), "window_kv": draw(1, 8, 1, 4)}
    call |= {"actual_seq_qlen": ends, "actual_seq_kvlen": torch.tensor([[5, 2, 99]]), "sliding_window": 3}
    shapes = {"output": (1, 9, 2, 4), "softmax_max": (1, 9, 2), "softmax_sum": (1, 9, 2)}
    torch.testing.assert_close(
        run_unchecked(on, "dsa_sparse_attention", shapes, **call), attention.dsa_sparse_attention(**call)
    )

    call = {"kv": draw(1, 9, 2), "gate": draw(1, 9, 2), "position_bias": draw(1, 2, 2), "actual_seq_len": ends}
    pooled, _ = run_unchecked(on, "dsa_compress", {"pooled": (1, 3, 2), "positions": (1, 3)}, **call, overlap=False)
    torch.testing.assert_close(pooled, compress.dsa_compress(**call, batch_size=3)[0])


@each_target
def test_a_bands_scores_end_at_its_causal_width(on, low_bands):
    """The first band sees 64 entries, though a whole tile of queries would see more."""
    keys, ones = torch.arange(70.0, 0, -1).view(1, -1, 1, 1), torch.ones(1, 10, 1, 1)
    assert on.forward(select, ones, keys, ones[..., 0], ([10], [70]), 2).tolist() == [[0, 1]] * 10


@each_target
@pytest.mark.parametrize("mode", [nullcontext, deterministic], ids=["atomics", "in_order"])
@repeats("the sums in order, which have more offsets", lambda mode: mode is nullcontext)
def test_each_batch_row_has_its_own_sums(on, mode):
    draw, no_ends = on.draw(), (None, None)
    query, entries, indices = draw(2, 4, 2, 3), draw(2, 2, 1, 3), draw.integers(2, 8, 1, 2)
    indexer = [tensor.requires_grad_() for tensor in (draw(2, 4, 2, 4), draw(2, 2, 1, 4), draw(2, 4, 2))]
    with mode():
        check_once(on, partial(attend, ends=no_ends), query, entries, draw(2, 4, 1, 3), draw(2), indices)
        check_once(on, partial(loss, ends=no_ends), *indexer, query, entries, indices, *torch.ones(2, 1, 8, 2))
