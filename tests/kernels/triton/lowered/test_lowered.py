"""The check reaches every kernel, and fails when it should."""

from unittest import mock

import pytest
import torch
import triton

import hmops
from hmops.kernels.triton import launch, probe
from hmops.kernels.triton.device import grouped_matmul, tiles
from hmops.testing._catalogue import RECORDS
from tests.kernels.triton.compilation.check import library_kernels
from tests.kernels.triton.compilation.record import deterministic
from tests.kernels.triton.targets import TARGETS

pytestmark = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.id)
_ONLY_FOR_CUDA = "fused_attention.", "fused_loss.", "selection.select_entries"


def test_the_catalogue_reaches_every_kernel(on):
    with mock.patch.object(launch, "submit", wraps=launch.submit) as submit:
        for record in RECORDS:
            on.check(record.call, *record.args(torch.bfloat16))
        with deterministic():
            (loss,) = (record for record in RECORDS if record.name == "dsa_kl_loss")
            on.check(loss.call, *loss.args(torch.bfloat16))
    for_ascend = {name for name in library_kernels() if not name.startswith(_ONLY_FOR_CUDA)}
    kernels = {call.args[0] for call in submit.call_args_list}
    assert {f"{kernel.module.rpartition('.')[2]}.{kernel.__name__}" for kernel in kernels} == for_ascend


def test_the_trial_kernel_is_right(on):
    assert probe.launch_failure.__wrapped__(torch.device("cpu")) is None


def test_padding_that_is_not_zero_fails(on, monkeypatch):
    def check():
        with torch.no_grad():
            on.check(hmops.grouped_matmul, x, weight, group_list=torch.tensor([2, 5]))

    x, weight = on.draw()(5, 6), on.draw()(2, 6, 4)
    check()
    monkeypatch.setattr(tiles.load_tile, "src", tiles.load_tile.src.replace("inside, 0)", "inside, 1)"))
    for function in (*vars(tiles).values(), *vars(grouped_matmul).values()):
        if isinstance(function, triton.JITFunction):
            monkeypatch.setattr(function, "hash", None)  # of its source and its callees'
    with pytest.raises(AssertionError, match="backend triton"):
        check()
