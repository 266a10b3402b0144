"""Kernels that defer to a cheaper one, and kernels that prove unusable as they run."""

import warnings
from types import SimpleNamespace

import pytest
import torch

import hmops
from hmops.core.dispatch import backends, choice
from hmops.core.dispatch.execution import forget_plans
from hmops.core.dispatch.observers import observe
from hmops.kernels.interface import Kernel, Unusable

X = torch.ones(2, 4)


@pytest.fixture
def install(monkeypatch):
    """Gives two backends a kernel each for one op, a list of them or none, and tries them in that order."""

    def install(first, second, op="swiglu"):
        def load(name):
            kernel = {"cann": first, "triton": second}.get(name)
            listed = {op: [kernel] if isinstance(kernel, Kernel) else kernel or []}
            return SimpleNamespace(unavailable=lambda device: None, kernels=lambda: listed, chip=lambda: "A3")

        monkeypatch.setattr(backends, "load", load)
        forget_plans()

    monkeypatch.setitem(backends.ORDER, "cpu", ("cann", "triton"))
    monkeypatch.setattr(choice, "_warned", set())
    yield install
    forget_plans()


def filling(value, **options):
    return Kernel(lambda out: out[0].fill_(value), **options)


def unusable(tries):
    def run(out):
        tries.append(out[0].fill_(99))
        raise Unusable("failed to compile")

    return Kernel(run)


def test_a_backend_offers_its_best_kernel_for_the_chip_and_the_call(install):
    wide_only = filling(2, declines=lambda x: "needs more columns" if x.shape[1] < 8 else None)
    install([filling(1, chips=("950",)), wide_only, filling(3, chips=("A2", "A3"))], filling(4))
    assert [hmops.swiglu(torch.ones(1, width))[0, 0] for width in (8, 4)] == [2, 3]


def test_each_kernel_of_a_backend_gives_its_reason(install):
    new, old = (filling(1, declines=lambda n=n: f"needs {n} rows", name=name) for name, n in (("new", 8), ("old", 4)))
    install([new, old], [filling(2, chips=("950",))])
    declined = hmops.explain(hmops.swiglu, X).forward[0].declined
    assert declined["cann"] == "needs 8 rows (for new), or needs 4 rows (for old)"
    assert declined["triton"] == "has no kernel for this op on the A3"


@pytest.mark.parametrize("forced", ["auto", "cann"])
def test_an_unusable_kernel_gives_way_to_its_backends_next(install, forced):
    install([unusable([]), filling(2, name="the older kernel")], filling(3))
    with hmops.backend(forced), pytest.warns(match="runs on the older kernel, because cann failed to compile"):
        assert hmops.swiglu(X).unique().tolist() == [2]


def test_an_unusable_kernel_gives_way_with_one_warning(install):
    install(unusable(tries := []), filling(2))
    with warnings.catch_warnings(record=True) as caught, observe((calls := []).append):
        warnings.simplefilter("always")
        results = [hmops.swiglu(x) for x in (X, X, X[:1])]
    assert [result.unique().tolist() for result in results] == [[2]] * 3
    assert [str(warning.message) for warning in caught] == [
        "hmops::swiglu runs on triton, because cann failed to compile"
    ]
    assert [call.backend for call in calls] == ["triton"] * 3
    assert len(tries) == 2  # once for each shape


def test_the_reference_serves_when_every_kernel_is_unusable(install):
    install(unusable([]), unusable([]))
    with pytest.warns(UserWarning, match="failed to compile") as caught:
        result = hmops.swiglu(X)
    torch.testing.assert_close(result, torch.ones(2, 2).sigmoid())
    assert str(caught[-1].message).endswith("slow reference: cann failed to compile; triton failed to compile")


def test_a_forced_backend_that_is_unusable_raises(install):
    install(unusable([]), filling(2))
    with hmops.backend("cann"), pytest.raises(hmops.BackendError, match="forced backend 'cann' failed to compile"):
        hmops.swiglu(X)


def test_another_error_is_raised(install):
    install(Kernel(lambda x: x.view(3)), filling(2))
    with pytest.raises(RuntimeError, match="invalid for input"):
        hmops.swiglu(X)


def costly_with_a_limit():
    return filling(1, defers=lambda limit: limit and "it clamps apart")


def test_a_kernel_defers_for_the_calls_that_it_names(install):
    install(costly_with_a_limit(), filling(2))
    assert (hmops.swiglu(X)[0, 0], hmops.swiglu(X, limit=7.0)[0, 0]) == (1, 2)
    assert hmops.explain(hmops.swiglu, X, limit=7.0).forward[0].declined["cann"] == "defers to triton: it clamps apart"
    with hmops.backend("cann"):
        assert hmops.swiglu(X, limit=7.0)[0, 0] == 1


@pytest.mark.filterwarnings("ignore:.*runs on cann, because triton")
@pytest.mark.parametrize("second", [None, filling(2, declines=lambda: "needs more"), unusable([])])
def test_a_kernel_never_defers_to_the_reference(install, second):
    install(costly_with_a_limit(), second)
    assert hmops.swiglu(X, limit=7.0).unique().tolist() == [1]


@pytest.mark.parametrize(("takes_samples", "expected"), [(False, 1), (True, 2)])
def test_a_loop_over_samples_defers_to_a_kernel_that_takes_them(install, takes_samples, expected):
    def product(x):
        return hmops.grouped_matmul(x, torch.ones(1, 4, 3), None, [2])

    install(filling(1), filling(2, takes_samples=takes_samples), "grouped_matmul")
    assert product(X).unique().tolist() == [1]
    assert torch.vmap(product)(X.expand(3, 2, 4)).unique().tolist() == [expected]
