import pytest
import torch

import hmops
from hmops.testing._catalogue import RECORDS
from tests.transforms.subject import Subject

DIFFERENTIABLE = [record for record in RECORDS if record.differentiable]


@pytest.fixture(autouse=True)
def _no_vmap_fallback():
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(True)
    torch._dynamo.reset()


@pytest.fixture(params=["reference"])
def device(request):
    with hmops.backend(request.param):
        yield "cpu"


@pytest.fixture(params=RECORDS, ids=lambda record: record.name)
def any_op(request, device):
    return Subject(request.param, device)


@pytest.fixture(params=DIFFERENTIABLE, ids=lambda record: record.name)
def op(request, device):
    return Subject(request.param, device)


@pytest.fixture(params=DIFFERENTIABLE, ids=lambda record: record.name)
def float64_op(request):
    """No backend is forced: float64 has only the reference."""
    return Subject(request.param)


@pytest.fixture(params=RECORDS, ids=lambda record: record.name)
def traced_op(request):
    """For tracers, which see the same opaque primitive whatever the backend."""
    return Subject(request.param)


@pytest.fixture(params=DIFFERENTIABLE, ids=lambda record: record.name)
def traced_differentiable_op(request):
    return Subject(request.param)
