"""Two kinds of parallelism together."""

import pytest

from tests.distributed import cut_models

RANKS = 4


def test_context_and_data(run):
    run(cut_models.beside_data_parallelism, "deepseek_v4")


@pytest.mark.parametrize(
    ("kind", "parallelism"),
    [("deepseek_v4", {"fsdp_size": 4, "ep_size": 2}), ("deepseek_v32", {"fsdp_size": 2, "tp_size": 2, "ep_size": 4})],
    ids=["experts", "tensors and experts"],
)
def test_context_and_what_transformers_splits(run, tmp_path, kind, parallelism):
    run(cut_models.split_by_transformers, kind, tmp_path, parallelism, ["sparse"], True)
