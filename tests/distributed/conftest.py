import pytest

from tests.distributed.ranks import Ranks


@pytest.fixture(scope="package")
def on_two_ranks(tmp_path_factory):
    ranks = Ranks(2, tmp_path_factory)
    yield ranks.run
    ranks.stop()


@pytest.fixture(scope="package")
def on_four_ranks(tmp_path_factory):
    ranks = Ranks(4, tmp_path_factory)
    yield ranks.run
    ranks.stop()
