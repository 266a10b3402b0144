"""The sparse kernels' bands, their atomics, and lengths that the host has not checked."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from hmops.kernels.triton import chips
from hmops.kernels.triton.dsa import bands
from hmops.reference.dsa import attention, compress
from hmops.testing._catalogue import RECORDS
from tests.backends.records import each_of
from tests.kernels.triton.test_launches import each_target, run_unchecked

SPARSE = [record for record in RECORDS if record.name.startswith(("dsa_indexer", "dsa_sparse", "dsa_kl"))]


@each_target
@each_of(SPARSE)
def test_several_bands(on, record, monkeypatch):
    monkeypatch.setattr(bands, "_LOWEST_BAND", 4)
    monkeypatch.setattr(bands, "_USUAL_SLOTS", 1)
    on.check(record.call, *record.args(on.dtype, tokens=11))


@each_target
@each_of(SPARSE[1:])
def test_atomics_beside_the_products_as_on_a_gpu(on, record, monkeypatch):
    if on.target.id == "triton-interpreter":
        monkeypatch.setattr(chips, "INTERPRETER", replace(chips.INTERPRETER, adds_beside_products=True))
        monkeypatch.setattr(chips, "chip_of", lambda device: chips.INTERPRETER)
    on.check(record.call, *record.args(on.dtype))


@each_target
@each_of(SPARSE[2:])
def test_deterministic_mode_refuses_the_atomics(on, record):
    mode = torch.get_deterministic_debug_mode()
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match=r"with atomics .* not deterministic"):
            on.vjp(record.call, *record.args(on.dtype))
    finally:
        torch.set_deterministic_debug_mode(mode)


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
