"""`torch.ops.hmops.*` is public, so a primitive must not rely on the checks of the function in front of it."""

import functools

import pytest
import torch
from torch import Tensor
from torch.autograd import forward_ad

import hmops
from hmops.core.dispatch import observers
from hmops.core.primitive import registry
from hmops.testing._catalogue import RECORDS
from hmops.testing._flat import FlatCall, gradients, map_tensors, normal_cotangents

PRIMITIVES = [primitive.name for name, primitive in registry.items() if name.startswith("hmops::")]
each_primitive = pytest.mark.parametrize("name", PRIMITIVES)
on_each_backend = pytest.mark.parametrize("backend", ["reference", "cpu"])


def op_of(name):
    return name.removesuffix(f"_{registry[f'hmops::{name}'].kind}")


@functools.cache
def valid_calls():
    """The arguments by name of each primitive's first call in the catalogue, forward, backward and tangents."""
    calls = []
    with hmops.backend("reference"), observers.observe(calls.append):
        for record in RECORDS:
            call = FlatCall(record.call, record.args(), None)
            leaves = call.leaves(call.tensors)
            outputs = call(*leaves)
            cotangents = normal_cotangents(outputs)
            gradients(outputs, leaves, cotangents)
            with forward_ad.dual_level():
                duals = [forward_ad.make_dual(leaf, leaf.detach()) if leaf.requires_grad else leaf for leaf in leaves]
                gradients(call(*duals), duals, cotangents)
        torch.ops.hmops.grouped_matmul_accumulate_(
            torch.zeros(2, 3, 4), torch.ones(3, 7), torch.ones(7, 4), torch.tensor([2, 6]), 0
        )
    named = [(c.primitive, map_tensors(Tensor.detach, c.args)) for c in reversed(calls)]
    return {primitive.name: dict(zip(primitive.names, args, strict=True)) for primitive, args in named}


def run(name, backend, batch_dims=0, **changes):
    return getattr(torch.ops.hmops, name)(
        *(valid_calls()[name] | changes).values(), backend=backend, batch_dims=batch_dims
    )


def tensors_of(name):
    return [(key, value) for key, value in valid_calls()[name].items() if isinstance(value, Tensor)]


def free_axes(name):
    """Those that, by the op's declaration, no other argument pins down."""
    primitive, axes = registry[f"hmops::{name}"], {}
    for key, tensor in tensors_of(name):
        named = primitive.facts.axes_of(key)
        has_rows = key in primitive.row_inputs and primitive.row_axes(valid_calls()[name]) == 1
        axes |= {(key, 0): "rows"} if has_rows else {}
        axes |= {(key, axis): label for axis, label in enumerate(named, tensor.ndim - len(named))}
    return {place for place, label in axes.items() if label != "_" and list(axes.values()).count(label) == 1}


def is_refused(name, backend, **changes):
    try:
        run(name, backend, **changes)
    except (ValueError, TypeError) as error:
        return str(error).startswith(op_of(name))
    return False


@each_primitive
@on_each_backend
def test_a_short_axis_is_refused(name, backend):
    run(name, backend)
    accepted = {
        (key, axis)
        for key, tensor in tensors_of(name)
        for axis, size in enumerate(tensor.shape)
        if not is_refused(name, backend, **{key: tensor.narrow(axis, 0, size - 1).clone()})
    }
    assert accepted <= free_axes(name)


@each_primitive
@on_each_backend
def test_a_wrong_rank_or_kind_of_dtype_is_refused(name, backend):
    for key, tensor in tensors_of(name):
        assert is_refused(name, backend, **{key: tensor.to(torch.int16)}), key
        assert is_refused(name, backend, **{key: tensor.new_zeros(() if tensor.ndim else (2,))}), key


@each_primitive
@pytest.mark.parametrize("batch_dims", [-1, 9])
def test_batch_axes_that_are_not_there_are_refused(name, batch_dims):
    assert is_refused(name, "auto", batch_dims=batch_dims)


@pytest.mark.parametrize("name", [name for name in PRIMITIVES if name != op_of(name)])
def test_a_wrong_list_of_wanted_gradients_is_refused(name):
    assert is_refused(name, "auto", wanted=[])
    assert is_refused(name, "auto", wanted=[True] * 9)


COUNTS = [
    (name, key)
    for name in PRIMITIVES
    for key in registry[f"hmops::{name}"].names
    if key in ("top_k", "num_stream", "group_list_type")
]


@pytest.mark.parametrize(("name", "key"), COUNTS)
@pytest.mark.parametrize("value", [-1, 2**40])
def test_a_count_out_of_range_is_refused(name, key, value):
    assert is_refused(name, "auto", **{key: value})


# The lists, and the integer outputs of a forward that its backward is given.
ADDRESSES = [
    (name, key)
    for name in PRIMITIVES
    for key, tensor in tensors_of(name)
    for primitive in [registry[f"hmops::{name}"]]
    if key in primitive.host_inputs
    or (not tensor.is_floating_point() and key in registry[f"hmops::{op_of(name)}"].outputs)
]


@pytest.mark.parametrize(("name", "key"), ADDRESSES)
@pytest.mark.parametrize("value", [-1, 21, 2**31 - 1, -(2**31), 2**32, 2**63 - 1])
@on_each_backend
def test_a_list_or_index_that_points_outside_raises(name, key, value, backend):
    addresses = valid_calls()[name][key].clone()
    addresses.view(-1)[-1] = min(value, torch.iinfo(addresses.dtype).max)
    with pytest.raises((ValueError, IndexError, RuntimeError)) as refusal:
        run(name, backend, **{key: addresses})
    assert refusal.type is not hmops.BackendError


@pytest.mark.parametrize(("name", "key"), ADDRESSES)
def test_a_list_or_index_on_the_meta_device_is_refused(name, key):
    assert is_refused(name, "auto", **{key: valid_calls()[name][key].to("meta")})
