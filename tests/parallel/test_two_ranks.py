"""Everything that context parallelism must serve, and models that transformers has split."""

import pytest

from tests.distributed import cut_models, test_span
from tests.distributed.cut_models import MODELS

RANKS = 2


@pytest.mark.parametrize("stage", ["dense", "sparse"])
@pytest.mark.parametrize("kind", MODELS)
def test_loss_and_gradients(run, kind, stage):
    run(cut_models.matches, kind, stage)


@pytest.mark.parametrize(("kind", "implementation"), [("deepseek_v32", "eager"), ("hy_v4", "eager")])
def test_with_no_indexer_loss(run, kind, implementation):
    run(cut_models.matches, kind, None, ["padded", "packed and padded"], implementation)


@pytest.mark.parametrize(
    "check",
    [
        cut_models.reports_the_routers,
        cut_models.takes_embeddings_and_shifted_labels,
        cut_models.sees_an_image,
        cut_models.attends_by_head,
        cut_models.balances,
        cut_models.refuses_what_it_cannot_cut,
        cut_models.sends_only_keys,
    ],
    ids=lambda check: check.__name__,
)
def test_on_both_ranks(run, check):
    run(check)


@pytest.mark.parametrize("kind", MODELS[:2])
def test_attention_dropout(run, kind):
    run(cut_models.attends_with_dropout, kind)


@pytest.mark.parametrize("kind", MODELS)
def test_a_rank_saves_little_more_than_half(run, kind):
    run(cut_models.saves_its_share, kind)


@pytest.mark.parametrize(("kind", "reentrant"), [("deepseek_v4", True), ("glm_moe_dsa", False)])
def test_checkpointing(run, kind, reentrant):
    run(cut_models.checkpoints, kind, reentrant)


@pytest.mark.parametrize("kind", MODELS[:2])
@pytest.mark.parametrize("wrapped", [cut_models.under_ddp, cut_models.under_fsdp], ids=["ddp", "fsdp"])
def test_wrappers_average_the_gradients(run, wrapped, kind):
    run(wrapped, kind)


@pytest.mark.parametrize("kind", MODELS[:2])
def test_compiled(run, kind):
    run(cut_models.compiles, kind)


def test_a_compiled_span(run):
    run(test_span.compiles)


@pytest.mark.parametrize(
    ("kind", "parallelism"),
    [
        ("deepseek_v4", {"tp_size": 2, "ep_size": 2}),
        ("deepseek_v4", {"fsdp_size": 2, "ep_size": 2}),
        ("glm_moe_dsa", {"tp_size": 2}),
        ("hy_v4", {"tp_size": 2, "ep_size": 2, "ep_implementation": "all_reduce"}),
    ],
    ids=str,
)
def test_split_by_transformers(run, tmp_path, kind, parallelism):
    run(cut_models.split_by_transformers, kind, tmp_path, parallelism)
