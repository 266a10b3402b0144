"""Patched models under context, expert and tensor parallelism. tests/parallel has more models, and more ranks."""

import pytest
from accelerate.big_modeling import _attach_context_parallel_hooks

from tests.distributed import cut_models
from tests.integrations.zoo import SPARSE, pair


def test_a_cut_v4(on_two_ranks):
    on_two_ranks(cut_models.matches, "deepseek_v4", "sparse", ["packed and padded", "a rank of padding"])


def test_a_cut_v32(on_two_ranks):
    on_two_ranks(cut_models.matches, "deepseek_v32", "dense", ["weighted", "padded"])


def test_a_cut_fused_loss(on_two_ranks):
    on_two_ranks(cut_models.fuses_the_loss, "deepseek_v32")


def test_refusals(on_two_ranks):
    on_two_ranks(cut_models.refusals)


@pytest.mark.parametrize("kind", SPARSE)
def test_accelerates_cp_size_refuses_a_patched_model(kind):
    """It would cut the rows, and gather keys only for SDPA."""
    with pytest.raises(ValueError, match="does not support context parallelism"):
        _attach_context_parallel_hooks(pair(kind)[1])


def test_tensor_and_expert_parallelism(on_two_ranks, tmp_path):
    on_two_ranks(cut_models.split_by_transformers, "deepseek_v32", tmp_path, {"tp_size": 2, "ep_size": 2}, ["sparse"])
