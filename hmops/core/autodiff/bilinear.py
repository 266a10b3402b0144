"""The rules of an op that is a sum of products: y = a₁·b₁ + a₂·b₂ + ... + bias, where each · is linear in both sides.

Its tangent is the op on (ȧ, b) plus the op on (a, ḃ). The gradient of a factor reads only the other factor, so the
gradients' tangents are the backward on (ȧ, ḃ). No rule multiplies by an absent tangent, since inf·0 is NaN.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from hmops.core.primitive import Primitive, spec_of, zeros_like_spec


class Bilinear:
    """`pairs` name the factors of each product. Any other differentiable input is a bias, which must be optional."""

    def __init__(self, primitive: Primitive, pairs: Sequence[Sequence[str]]) -> None:
        self.primitive, self.pairs = primitive, pairs
        factors = [name for pair in pairs for name in pair]
        are_pairs = all(len(pair) == 2 for pair in pairs) and len(set(factors)) == len(factors)
        if not are_pairs or not set(factors) <= set(primitive.differentiable) or len(primitive.outputs) != 1:
            raise ValueError(
                f"{primitive.name}: bilinear takes pairs of differentiable inputs, of an op with one output"
            )
        self.partners = {a: b for pair in pairs for a, b in (pair, pair[::-1])}
        self.biases = [name for name in primitive.differentiable if name not in factors]
        if required := [p.name for p in primitive.parameters if p.name in self.biases and not p.is_optional]:
            raise ValueError(f"{primitive.name}: {required[0]} is in no bilinear pair, so annotate it Tensor | None")

    def saved_for(self) -> dict[str, list[str]]:
        return {name: [partner] for name, partner in self.partners.items()} | {name: [] for name in self.biases}

    def jvp_rule(self) -> Callable[..., Any]:
        primals = [name for name in self.primitive.names if name not in self.biases]
        return _asking_for(self._jvp, "bind", *primals, *(f"d_{name}" for name in self.primitive.differentiable))

    def hvp_rule(self) -> Callable[..., Any]:
        return _asking_for(self._hvp, "vjp", *(f"t_{name}" for name in self.partners))

    def _jvp(self, bind: Callable[..., Tensor], **call: Any) -> Tensor | None:
        biases = {name: call[f"d_{name}"] for name in self.biases}
        sides = [side for side in zip(*self.pairs, strict=True) if any(call[f"d_{name}"] is not None for name in side)]
        terms = [self._factors_of_term(side, call) for side in sides]
        if any(tangent is not None for tangent in biases.values()):
            terms = terms or [self._factors_of_term((), call)]
            terms[0] |= biases
        op = SimpleNamespace(primitive=self.primitive.op)
        results = [bind(op, *map((call | term).get, self.primitive.names)) for term in terms]
        return functools.reduce(torch.add, results) if results else None

    def _factors_of_term(self, side: Sequence[str], call: dict[str, Any]) -> dict[str, Any]:
        """The tangents of the factors in `side`, with their partners. A product that has no tangent is of zeros."""
        factors = {}
        for name in side:
            if call[f"d_{name}"] is not None:
                factors[name], factors[self.partners[name]] = call[f"d_{name}"], call[self.partners[name]]
        unmoved = [name for name in self.partners if name not in factors and call[name] is not None]
        return factors | {name: zeros_like_spec(spec_of(call[name]), call[name]) for name in unmoved}

    def _hvp(self, vjp: Callable[..., Any], **call: Any) -> list[Tensor | None]:
        inputs = self.primitive.differentiable
        tangents = {name: call[f"t_{name}"] for name in self.partners if call[f"t_{name}"] is not None}
        gradients = vjp(**tangents) if tangents else [None] * len(inputs)
        pairs = zip(inputs, gradients, strict=True)
        return [gradient if self.partners.get(name) in tangents else None for name, gradient in pairs]


def _asking_for(method: Callable[..., Any], *names: str) -> Callable[..., Any]:
    """`method` as a rule that asks for these arguments, and takes an absent tangent as None."""
    rule: Any = functools.partial(method)
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=Tensor | None) for name in names]
    rule.__signature__ = inspect.Signature(parameters)
    return rule
