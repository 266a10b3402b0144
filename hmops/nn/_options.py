"""A module's options as Python's own values: NumPy's small integers overflow, and its scalars do not compile."""

import math
import numbers

from hmops.core.checks import check_range


def as_size(name: str, value: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is a {type(value).__name__}, expected int")
    check_range(name, int(value), 1, most)
    return int(value)


def as_number(name: str, value: float, least: float = -math.inf) -> float:
    """A tensor is refused, since it would get no gradient and its later values would be ignored."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a number")
    number = int(value) if isinstance(value, numbers.Integral) else float(value)
    check_range(name, number, least)
    return number


def as_flag(name: str, value: bool) -> bool:
    if isinstance(value, str):  # "false" would be true
        raise TypeError(f"{name} is {value!r}, expected True or False")
    return bool(value)
