"""The backend suite notices a call that cann declines for no good reason."""

import pytest
import torch

import hmops
from hmops.kernels import cann
from hmops.kernels.cann import vendor
from hmops.kernels.cann.mhc import sinkhorn
from tests.backends.harness import Harness
from tests.kernels.cann.targets import TARGETS

FAULTS = {
    "a narrowed limit": lambda patch: patch.setattr(sinkhorn, "STREAM_COUNTS", (4, 8)),
    "a lost kernel": lambda patch: patch.delitem(cann.kernels(), "sinkhorn"),
    "a chip that is not recognised": lambda patch: patch.delitem(vendor._CHIPS, "A2"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_decline_fails(fault, monkeypatch):
    FAULTS[fault](monkeypatch)
    with TARGETS[0].setup(), pytest.raises(AssertionError, match=r"would take the call|should have served"):
        Harness(TARGETS[0]).check(hmops.sinkhorn, torch.randn(2, 6, 6))
