import pytest
import torch

import hmops
from hmops.families import modules_named
from hmops.testing._catalogue import RECORDS
from tests.backends.conftest import TARGETS
from tests.conftest import EXHAUSTIVE
from tests.repeats import repeats
from tests.transforms.subject import Subject

# One target for each backend and device. A limited one would decline the catalogue's small shapes.
WHOLE_BACKENDS = {(target.backend, target.device): target for target in reversed(TARGETS) if not target.limited}
DIFFERENTIABLE = [record for record in RECORDS if record.differentiable]
FIRST_OF_EACH_FAMILY = [next(r for r in cases.ODD if r.differentiable) for cases in modules_named("cases")]
ON_AN_INTERPRETER = repeats(
    "the tests that hand kernels something new, and the kernels' own tests of vmap",
    lambda target, item: target.slow and not item.get_closest_marker("hands_kernels_something_new"),
)


@pytest.fixture(autouse=True)
def _no_vmap_fallback():
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(True)
    torch._dynamo.reset()


@pytest.fixture(
    params=[pytest.param(target, id=target.id, marks=ON_AN_INTERPRETER) for target in WHOLE_BACKENDS.values()]
)
def device(request):
    target = request.param
    with target.setup(), hmops.backend(target.backend):
        yield target.device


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


@pytest.fixture(params=DIFFERENTIABLE if EXHAUSTIVE else FIRST_OF_EACH_FAMILY, ids=lambda record: record.name)
def traced_differentiable_op(request):
    """For tracers of transforms, whose rules are the same for every op."""
    return Subject(request.param)
