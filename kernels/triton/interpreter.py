"""bfloat16 for Triton's interpreter.

NumPy has no bfloat16, so the interpreter keeps it as uint16 and then computes with those integers. Here each operation
is done in float32 and rounded to nearest even, as the chips do it.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle

Method = Callable[..., Any]


def _is_bfloat16(value: Any) -> bool:
    """A comparison's result carries its operands' dtype, so the data's type counts too."""
    return isinstance(value, TensorHandle) and value.data.dtype == np.uint16 and value.dtype.scalar == tl.bfloat16


def _widened(value: Any) -> Any:
    if not _is_bfloat16(value):
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(value: TensorHandle) -> TensorHandle:
    floats = value.data.astype(np.float32)
    bits = floats.view(np.uint32)
    nearest_even = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return TensorHandle(np.where(np.isnan(floats), 0x7FC0, nearest_even).astype(np.uint16), tl.bfloat16)


def _arithmetic(original: Method, builder: InterpreterBuilder, *args: Any) -> TensorHandle:
    if not any(map(_is_bfloat16, args)):
        return original(builder, *args)
    result = original(builder, *map(_widened, args))
    *_, last = (arg for arg in args if isinstance(arg, TensorHandle))  # it has the result's dtype
    return _rounded(result) if _is_bfloat16(last) and result.data.dtype == np.float32 else result


def _cast(original: Method, builder: InterpreterBuilder, value: TensorHandle, dtype: Any) -> TensorHandle:
    value = _widened(value)
    return _rounded(value) if dtype.scalar == tl.bfloat16 else original(builder, value, dtype)


def _reduction(original: Method, operation: ReduceOps | ScanOps, inputs: Any) -> Any:
    if all(value.dtype != tl.bfloat16 for value in inputs):
        return original(operation, inputs)

    def like(source: Any, result: Any) -> Any:
        return result.to(tl.bfloat16) if source.dtype == tl.bfloat16 else result

    results = original(operation, tuple(x.to(tl.float32) if x.dtype == tl.bfloat16 else x for x in inputs))
    return tuple(map(like, inputs, results)) if isinstance(results, (tuple, list)) else like(inputs[0], results)


def _atomic(
    original: Method, builder: InterpreterBuilder, operation: Any, pointers: Any, values: Any, mask: Any, *rest: Any
) -> TensorHandle:
    """Triton has only addition for bfloat16. Lanes may share an address, so they go one by one."""
    if not _is_bfloat16(values):
        return original(builder, operation, pointers, values, mask, *rest)
    before, terms = np.zeros_like(values.data), _widened(values).data
    for lane in zip(*np.broadcast_to(mask.data, before.shape).nonzero(), strict=True):
        cell = ctypes.c_uint16.from_address(int(pointers.data[lane]))
        before[lane] = cell.value
        total = _widened(TensorHandle(np.array([cell.value], np.uint16), tl.bfloat16)).data + terms[lane]
        cell.value = int(_rounded(TensorHandle(total, tl.float32)).data[0])
    return TensorHandle(before, tl.bfloat16)


def _constant(original: Method | None, builder: InterpreterBuilder, value: float) -> TensorHandle:
    """Older interpreters have none."""
    return _rounded(builder.get_fp32(value))


_ARITHMETIC = "binary_op", "unary_op", "ternary_op", "create_fma", "create_dot", "create_rsqrt"
_MENDS: dict[tuple[type, str], Method] = {
    **{(InterpreterBuilder, name): _arithmetic for name in _ARITHMETIC},
    (InterpreterBuilder, "cast_impl"): _cast,
    (InterpreterBuilder, "create_atomic_rmw"): _atomic,
    (InterpreterBuilder, "get_bf16"): _constant,
    (ReduceOps, "apply_impl"): _reduction,
    (ScanOps, "apply_impl"): _reduction,
}
_is_mended = False


def _mended(mend: Method, original: Method | None) -> Method:
    return lambda *args, **kwargs: mend(original, *args, **kwargs)


@contextmanager
def with_bfloat16() -> Iterator[None]:
    """The mends last for the outermost such block. Like the interpreter itself, they hold for the whole process."""
    global _is_mended
    if _is_mended:
        yield
        return
    originals = {(owner, name): getattr(owner, name, None) for owner, name in _MENDS}
    try:
        _is_mended = True
        for (owner, name), original in originals.items():
            setattr(owner, name, _mended(_MENDS[owner, name], original))
        yield
    finally:
        _is_mended = False
        for (owner, name), original in originals.items():
            if original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
