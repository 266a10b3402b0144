"""Matrix products that sum over tokens. A matmul may add its terms one by one, and then drifts by 1% over a million."""

from torch import Tensor

_SHORT = 512  # terms that one matmul is trusted with


def _is_short(terms: int) -> bool:
    return not isinstance(terms, int) or terms <= _SHORT  # halving a symbolic count would tie a graph to it


def _is_one(terms: int) -> bool:
    """On Intel's AVX-512, torch's matmul of one term is wrong where an offset passes 2³¹."""
    return isinstance(terms, int) and terms == 1


def long_matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, as the sum of its two halves."""
    terms = a.shape[-1]
    if _is_short(terms):
        return a * b if _is_one(terms) else a @ b
    half = terms // 2
    return long_matmul(a[..., :half], b[..., :half, :]) + long_matmul(a[..., half:], b[..., half:, :])


def add_long_matmul_(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    terms = a.shape[-1]
    if _is_one(terms):
        return total.addcmul_(a, b)
    return total.addmm_(a, b) if _is_short(terms) else total.add_(long_matmul(a, b))
