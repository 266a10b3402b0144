"""A middle rank has neighbours on both sides, and a group of tokens can lie on three ranks."""

import pytest

from tests.distributed import cut_models, test_span

RANKS = 3


@pytest.mark.parametrize("kind", cut_models.MODELS)
def test_loss_and_gradients(run, kind):
    run(cut_models.matches, kind, "sparse")
    run(cut_models.matches, kind, "dense", ["packed and padded"])


def test_the_fused_loss(run):
    run(cut_models.fuses_the_loss, "deepseek_v4")


def test_sparse_attention(run):
    run(test_span.every_layer_and_batch)
