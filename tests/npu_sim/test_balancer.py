"""What LoadBalancer costs on an NPU."""

import pytest
import torch
from torch import nn

from tests.npu_sim import audit
from tests.npu_sim.stack import simulated

LoadBalancer = pytest.importorskip("hmops.integrations.transformers", exc_type=ImportError).LoadBalancer


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.e_score_correction_bias = nn.Buffer(torch.zeros(4))

    def forward(self, expert_indices, attention_mask):
        return None, None, expert_indices


def test_counting_makes_no_sync_and_a_step_makes_one():
    with simulated("A2"):
        gate = Gate()
        balancer = LoadBalancer(gate, rate=0.5)
        gate.to("npu")
        indices, mask = torch.tensor([[0, 1], [0, 2], [3, 3]]).to("npu"), torch.tensor([[1, 1, 0]]).to("npu")
        with audit.recorded() as found:
            gate(indices, mask)
        assert not found
        with audit.recorded():  # the first step also uploads the empty load that was made on the host
            assert balancer.step() == 1
        with audit.recorded() as found:
            balancer.step()
        assert [audit.SYNC in finding.fault for finding in found] == [True]
        assert gate.e_score_correction_bias.tolist() == [-0.5, 0, 0, 0.5]
