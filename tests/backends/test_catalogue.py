"""What contracts hold for every op."""

import re

import pytest
import torch

from hmops.kernels.cpu import extension
from hmops.testing._catalogue import RECORDS, VENDOR_SIZED
from hmops.testing._deviation import same_bits
from tests.backends.records import each_of, each_record
from tests.repeats import repeats

FLOAT_OUTPUTS = {
    record: sum(out.is_floating_point() for out in record.call(*record.args(device="meta")))
    for record in (*RECORDS, *VENDOR_SIZED)
    if record.differentiable
}
ONE_OF_SEVERAL_COTANGENTS = [
    pytest.param(record, used, id=f"{used}-{record.name}")
    for record, count in FLOAT_OUTPUTS.items()
    for used in range(count if count > 1 else 0)
]
SEVERAL_GRADIENTS = [record for record in (*RECORDS, *VENDOR_SIZED) if record.differentiable > 1]
on_the_best_isa = repeats(
    "test_properties, which draws strides and absent cotangents for every instruction set",
    lambda target: target.id in {f"cpu-{isa}" for isa in extension.supported_isas() if isa != extension.current_isa()},
)


def sliced(tensor):
    """Every other element of a larger buffer, with the axes reversed in memory. The gaps hold NaN or huge integers."""
    gap = (
        torch.nan
        if tensor.is_floating_point()
        else tensor.dtype == torch.bool or min(2**30, torch.iinfo(tensor.dtype).max)
    )
    buffer = torch.full(
        [2 * size + 1 for size in reversed(tensor.shape)], gap, dtype=tensor.dtype, device=tensor.device
    )
    return buffer[(slice(1, None, 2),) * tensor.ndim].permute(*reversed(range(tensor.ndim))).copy_(tensor)


def padded(tensor):
    """Contiguous rows at an odd pitch and an unaligned address."""
    if not tensor.is_floating_point():
        return tensor
    return tensor.new_full((*tensor.shape[:-1], tensor.shape[-1] + 3), torch.nan)[..., 1:-2].copy_(tensor)


@each_record
@pytest.mark.interprets_vendor_sizes
@repeats(
    "test_tiles, which takes the indexer across tiles",
    lambda target, record: target.slow and record.name.startswith("dsa") and "x128" in record.name,
)
@repeats(
    "the records with fewer slots, for these counts are there for cann's limits",
    lambda target, record: target.slow and re.search(r"-\d+-of-", record.name),
)
def test_agrees_with_float64(on, dtype, record):
    on.check(record.call, *record.args(dtype))


@each_record
def test_more_tokens_than_a_tile(on, record):
    tokens = 131 if not on.target.slow else 17 if record in VENDOR_SIZED else 37
    on.check(record.call, *record.args(on.dtype, tokens=tokens))


@each_record
@pytest.mark.parametrize("arrange", [sliced, padded])
@on_the_best_isa
def test_strided_operands_and_cotangents(on, record, arrange):
    def cotangents(outputs):
        normal = [torch.randn_like(out) if out.requires_grad else None for out in outputs]
        return [tensor if tensor is None or tensor.ndim == 0 else arrange(tensor) for tensor in normal]

    on.check(record.call, *map(arrange, record.args(on.dtype)), cotangents=cotangents)


@each_record
@pytest.mark.parametrize("axis", [0, -1])
@on_the_best_isa
def test_expanded_operands_and_stride_0_cotangents(on, record, axis):
    """Every second float operand repeats along one axis, so that the result still varies along it."""
    args = list(record.args(on.dtype))
    for i in range(0, len(args), 2):
        if args[i].is_floating_point():
            args[i] = args[i].narrow(axis, 0, 1).expand_as(args[i])
    on.check(record.call, *args, cotangents=lambda outputs: [out.new_tensor(3).expand_as(out) for out in outputs])


@pytest.mark.parametrize(("record", "used"), ONE_OF_SEVERAL_COTANGENTS)
@on_the_best_isa
def test_absent_cotangents(on, record, used):
    def cotangents(outputs):
        floats = [out for out in outputs if out.is_floating_point()]
        return [torch.randn_like(out) if out is floats[used] else None for out in outputs]

    on.check(record.call, *record.args(on.dtype), cotangents=cotangents)


@each_of(SEVERAL_GRADIENTS)
def test_one_gradient_at_a_time(on, record):
    count = record.differentiable
    for wanted in (0, count - 1) if on.target.slow else range(count):
        args = record.args(on.dtype)
        args[wanted].requires_grad_()
        on.check(record.call, *args)


@each_record
@repeats("compiled kernels, since an interpreter has no races", lambda target: target.slow)
def test_same_bits_twice_and_without_grad(on, record):
    args = record.args(on.dtype)
    outputs, grads = on.vjp(record.call, *args)
    again = on.vjp(record.call, *args)
    torch.testing.assert_close(on.forward(record.call, *args), outputs)
    if on.target.device == "cpu":
        assert all(map(same_bits, (*outputs, *grads), (*again[0], *again[1])))
    else:
        torch.testing.assert_close(again, (outputs, grads))


@each_of(RECORDS)
@repeats("the other backends, since the core turns autocast off", lambda target: target.slow)
def test_autocast_changes_only_the_ops_that_follow_it(on, record):
    if torch.float32 not in on.target.dtypes:
        pytest.skip("the target has no float32")
    args = record.args()
    plain = on.forward(record.call, *args)
    with torch.autocast(on.target.device, torch.float16):
        cast = on.forward(record.call, *args)
    if record.follows_autocast:
        assert cast[0].dtype == torch.float16
        torch.testing.assert_close(cast[0].float(), plain[0], rtol=0, atol=2**-8 * float(plain[0].abs().max()))
    else:
        torch.testing.assert_close(cast, plain)
