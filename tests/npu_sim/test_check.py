"""`hmops check --device npu`."""

import re
import sys

import pytest

from hmops.cli import info, main
from tests.kernels.cann.calls import NAMED
from tests.npu_sim.stack import HOSTS, simulated


def check(capsys, *flags):
    status, text = main(["check", "--device", "npu", *flags]), capsys.readouterr().out
    return status, set(re.findall(r"^\| \S+ +\| (\w+) +\|.*(?:%|WRONG)", text, re.MULTILINE)), text


def test_every_backend_and_their_mixture(capsys):
    """Variants, and calls with the vendor's 512 slots or more, would take Triton's interpreter many minutes."""
    with simulated("A2"):
        names = [name for name in NAMED if not re.search(r"-\d+-of-", name)]
        status, measured, text = check(capsys, "--no-variants", "--compile", *names)
    assert (status, measured) == (0, {"cann", "triton", "reference", "auto"}), text
    assert "npu: 1 x Ascend910B2" in text
    assert '- mode="reduce-overhead": declined' in text  # the simulation has no Inductor


@pytest.fixture
def _only_cann(monkeypatch):
    monkeypatch.setattr(info, "backend_states", lambda device: {"cann": None})


@pytest.mark.usefixtures("_only_cann")
@pytest.mark.parametrize("chip", [chip for chip in HOSTS if chip != "A2"])
def test_cann_on_the_other_chips(chip, capsys):
    with simulated(chip):
        status, measured, text = check(capsys)
    assert (status, measured) == (0, {"cann"}), text


@pytest.mark.usefixtures("_only_cann")
def test_a_wrong_kernel_fails_it(capsys):
    with simulated("950"):
        torch_npu = sys.modules["torch_npu"]
        right = torch_npu.npu_mhc_post
        torch_npu.npu_mhc_post = lambda x, h_res, *others: right(x, h_res.mT.contiguous(), *others)
        status, _, text = check(capsys, "--no-variants")
    assert status == 1
    assert re.search(r"mhc_post.*WRONG", text)
