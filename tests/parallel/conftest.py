import os

import pytest

from tests.distributed.ranks import Ranks

# These start many processes, so they run only under `make test-parallel`.
collect_ignore_glob = [] if os.environ.get("HMOPS_TEST_PARALLEL") == "1" else ["test_*.py"]


@pytest.fixture(scope="module")
def run(request, tmp_path_factory):
    """On as many ranks as the module's RANKS says."""
    ranks = Ranks(request.module.RANKS, tmp_path_factory)
    yield ranks.run
    ranks.stop()
