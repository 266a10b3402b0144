import torch

import hmops
from hmops import diagnostics
from hmops.core.primitive import registry
from hmops.reference.dsa import chunks
from hmops.tolerance import tied_rows
from tests.diagnostics.helpers import captured


def test_a_query_whose_slots_are_all_empty_is_no_fault(tmp_path):
    q, indices = torch.randn(1, 3, 1, 2), torch.tensor([0, -1, 1]).view(3, 1, 1)

    def step():
        _, *statistics = hmops.dsa_sparse_attention(q, q, None, None, indices, 1.0, None, None)
        hmops.dsa_kl_loss(q, q, q[..., 0], q, q, indices, *statistics, None, None, None, None, 1.0, 1.0)

    assert diagnostics.first_nonfinite(captured(tmp_path, step)) is None


def test_only_a_near_tie_excuses_another_selection_however_small_the_scores(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 1)
    keys = 1e-8 * torch.tensor([1, 1 + 1e-6, 0.5, 0.9]).view(4, 1, 1)
    args = {"index_query": torch.ones(4, 1, 1), "index_key": keys, "merge_weight": torch.ones(4, 1)}
    args |= {"actual_seq_qlen": None, "actual_seq_kvlen": None, "sparse_count": 1, "compress_ratio": 1}
    chosen, replayed = ({"topk_indices": torch.tensor(row).view(4, 1, 1)} for row in ([0, 0, 2, 0], [0, 1, 1, 1]))
    ties = tied_rows(registry["hmops::dsa_indexer"], "topk_indices", chosen["topk_indices"], args | replayed, 0, False)
    assert ties.flatten().tolist() == [False, True, False, True]
