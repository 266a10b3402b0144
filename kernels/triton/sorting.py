"""Sorting integers with torch, on the cores of either chip."""

from torch import Tensor

from hmops.kernels.triton.launch import chip_for


def stable_order(integers: Tensor) -> Tensor:
    """Of each row."""
    return integers.argsort(dim=1, stable=True) if chip_for(integers).sorts_integers else _argsort_as_floats(integers)


def _argsort_as_floats(integers: Tensor) -> Tensor:
    """A stable argsort of each row, exact for any integers.

    Rounding to float32 keeps their order but makes ties above 2²⁴, which are broken by what the rounding left over.
    """
    keys = [integers.float()]
    for _ in range(integers.element_size() // 4):
        integers = integers - keys[-1].to(integers.dtype)
        keys.append(integers.float())
    order = keys.pop().argsort(dim=1, stable=True)
    for key in reversed(keys):
        order = order.gather(1, key.gather(1, order).argsort(dim=1, stable=True))
    return order
