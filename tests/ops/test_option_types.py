"""Every public function takes NumPy's numbers as options, and names an integer that is too large."""

import functools
import inspect
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import hmops
from hmops.testing._catalogue import RECORDS

AS_NUMPY = {int: np.int32, float: np.float32, bool: np.bool_}


def has_options(function):
    return {p.annotation for p in inspect.signature(function).parameters.values()} & {int, float, bool, float | None}


CATALOGUED = {record.name.split("-")[0] for record in RECORDS}
FUNCTIONS = [name for name in hmops.__all__ if name in CATALOGUED and has_options(getattr(hmops, name))]


@functools.cache
def valid_call(name):
    """Every argument by name, of the catalogue's call that leaves the fewest of them None."""
    function, calls = getattr(hmops, name), []

    def note(*args, **kwargs):
        calls.append(inspect.signature(function).bind(*args, **kwargs))
        calls[-1].apply_defaults()
        return function(*args, **kwargs)

    with mock.patch.object(hmops, name, note):
        for record in (record for record in RECORDS if record.name.split("-")[0] == name):
            record.call(*record.args())
    return min((call.arguments for call in calls), key=lambda call: sum(value is None for value in call.values()))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_numpy_options_compile_into_one_graph(name):
    function, call = getattr(hmops, name), valid_call(name)
    call = {key: AS_NUMPY[type(value)](value) if type(value) in AS_NUMPY else value for key, value in call.items()}
    assert_close(torch.compile(function, backend="eager", fullgraph=True)(**call), function(**call), equal_nan=True)


@pytest.mark.parametrize(
    "limit_from", [lambda value: value, lambda value: 1 / np.sqrt(value)], ids=["given", "computed"]
)
def test_compiled_code_follows_a_numpy_options_value(limit_from):
    def activation(value):
        return hmops.swiglu(x, limit=limit_from(value))

    torch.compiler.reset()
    x, compiled = 4 * torch.randn(3, 8), torch.compile(activation, backend="aot_eager", fullgraph=True)
    for value in (np.float32(4), np.float32(0.25)):
        assert_close(compiled(value), activation(value))


def test_a_random_option_is_not_frozen():
    compiled = torch.compile(lambda x: hmops.swiglu(x, limit=np.random.rand(1)[0]), backend="eager")
    assert not torch.equal(*(compiled(torch.full((2,), 9.0)) for _ in range(2)))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_integer_past_64_bits_is_named(name):
    call = valid_call(name)
    for key in (key for key, value in call.items() if type(value) in (int, float)):
        for huge in (2**63, -(2**63) - 1, np.uint64(2**63)) if type(call[key]) is int else (10**400,):
            try:
                found = getattr(hmops, name)(**call | {key: huge})
            except ValueError as error:
                assert str(error).startswith(f"{name}: {key} "), error  # noqa: PT017
            else:  # a limit that large limits nothing
                assert_close(found, getattr(hmops, name)(**call | {key: 10**6}))
