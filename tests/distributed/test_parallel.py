"""Patched models under context, expert and tensor parallelism. tests/parallel has more models, and more ranks."""

from tests.distributed import cut_models


def test_a_cut_v4(on_two_ranks):
    on_two_ranks(cut_models.matches, "deepseek_v4", "sparse", ["packed and padded", "a rank of padding"])


def test_a_cut_v32(on_two_ranks):
    on_two_ranks(cut_models.matches, "deepseek_v32", "dense", ["weighted", "padded"])


def test_a_cut_fused_loss(on_two_ranks):
    on_two_ranks(cut_models.fuses_the_loss, "deepseek_v32")


def test_refusals(on_two_ranks):
    on_two_ranks(cut_models.refusals)


def test_tensor_and_expert_parallelism(on_two_ranks, tmp_path):
    on_two_ranks(cut_models.split_by_transformers, "deepseek_v32", tmp_path, {"tp_size": 2, "ep_size": 2}, ["sparse"])
