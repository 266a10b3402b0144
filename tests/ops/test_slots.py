"""Slot counts and running ends, in torch's forms and in those that keep off Ascend's AI CPU."""

import pytest
import torch

import hmops
from hmops.ops import slots
from hmops.reference.grouped_matmul import scan_by_reductions


@pytest.mark.parametrize("count", [0, 1, 7, 1024, 1025, 2500])
def test_a_scan_by_reductions_is_exact(count):
    values = torch.randint(2**50, (2, count))
    assert torch.equal(scan_by_reductions(values, adds=True), values.cumsum(-1))
    assert torch.equal(scan_by_reductions(values, adds=False), values.cummax(-1).values)


def test_counts_in_int32_are_exact_beyond_its_range(monkeypatch):
    monkeypatch.setattr(slots, "_MOST_IN_INT32", 3)
    indices = torch.tensor([[2, 0, 2, 2, 3, 2, 2], [-(2**40), 1, 1, 2**32, 4, 0, 1]])
    assert slots.count_in_int32(indices, 4).tolist() == [[1, 0, 5, 1], [1, 3, 0, 0]]
    assert slots.count_in_int32(indices[0, :0], 2).tolist() == [0, 0]


def test_counts_under_vmap():
    indices = torch.randint(5, (4, 3, 2))
    expected = torch.stack([sample.flatten().bincount(minlength=5) for sample in indices.unbind(1)])
    assert torch.equal(torch.vmap(slots.count_slots, (1, None))(indices, 5), expected)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_code_names_an_index_out_of_range(compiler):
    compiled = torch.compile(hmops.moe_experts, fullgraph=True, backend=compiler)
    for stray in (2, -2):
        with pytest.raises(ValueError, match="expert_indices is out of range"):
            compiled(
                torch.ones(1, 4), torch.tensor([[stray]]), torch.ones(1, 1), torch.ones(2, 4, 6), torch.ones(2, 3, 4)
            )
