"""The primitives of a `jvp` rule and an `hvp` rule.

Such a primitive enters the dispatcher only if it has a kernel. Otherwise its rule is traced like any torch code, so
that a compiler can fuse it with its neighbours.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from hmops.core.autodiff.autograd_kernel import Options, Tensors
from hmops.core.autodiff.backward_primitive import derivative_of
from hmops.core.primitive import Primitive, is_float, zeros_like_spec
from hmops.core.signature import Rule, as_tuple
from hmops.core.torch_glue.torch_internals import view_root

Function = Callable[..., Any]


def jvp_of(
    forward: Primitive,
    backward: Primitive,
    jvp: Function,
    outputs: Sequence[str],
    residuals: Collection[str],
    unsaved: frozenset[str],
) -> Primitive:
    """From the tangents of the inputs to those of the outputs."""
    tangents = {f"d_{name}": name for name in forward.differentiable}
    rule = _rule(forward, backward, jvp, tangents, {*residuals, *unsaved})
    return _primitive(forward, backward, "jvp", rule, tangents, {f"d_{name}": name for name in outputs}, unsaved)


def hvp_of(
    forward: Primitive, backward: Primitive, hvp: Function, varying: Collection[str], residuals: Collection[str]
) -> Primitive:
    """From the tangents `t_<name>` of what the backward reads to those of its gradients.

    A saved output counts as one more input, so it has a tangent and a result. The cotangents' tangents are passed only
    if the rule asks for them: the backward is linear in its cotangents, and so can serve the others itself.
    """
    varied = [*forward.differentiable, *(name for name in backward.names if name in varying and name not in residuals)]
    read = {f"t_{name}": name for name in varied if name not in backward.unsaved}
    named = inspect.signature(hvp).parameters  # `**rest` does not count, for a rule may ignore it
    vectors = (
        {f"t_{name}": like for name, like in backward.vectors.items() if f"t_{name}" in named} | read | backward.vectors
    )
    if taken := [name for name in vectors if name in (*forward.names, *forward.outputs)]:
        raise ValueError(f"{forward.name}: the name {taken[0]} is reserved in an op with an hvp rule")
    rule = _rule(forward, backward, hvp, vectors, {*residuals, *backward.unsaved})
    return _primitive(
        forward, backward, "hvp", rule, vectors, {f"t_d_{name}": name for name in varied}, backward.unsaved
    )


def _rule(
    forward: Primitive, backward: Primitive, function: Function, vectors: Collection[str], hidden: Collection[str]
) -> Rule:
    saved = [name for name in backward.saved_names if name not in hidden]
    return Rule(forward.name, function, [*vectors, *saved, "bind", "vjp", "wanted"])


def _primitive(
    forward: Primitive,
    backward: Primitive,
    kind: str,
    rule: Rule,
    vectors: Mapping[str, str],
    results: Mapping[str, str],
    unsaved: frozenset[str],
) -> Primitive:

    def reference(wanted: Any, backend: str, batch_dims: int = 0, **call: Any) -> list[Tensor | None]:
        options, inputs = Options(backend, batch_dims), forward.differentiable

        def vjp(**changed: Any) -> tuple[Tensor | None, ...]:
            if unknown := [name for name in changed if name not in backward.names]:
                raise TypeError(f"{forward.name}: the {kind} rule gives vjp {unknown[0]}, which it does not take")
            asked = wanted[: len(inputs)] if kind == "hvp" else [call[f"d_{name}"] for name in inputs]
            flags = [entry is not None for entry in asked]
            values = dict.fromkeys((*backward.vectors, *backward.saved_on)) | call | changed | {"wanted": flags}
            if not any(flags):
                return (None,) * len(inputs)
            return as_tuple(options.bind(backward.op, *map(values.__getitem__, backward.names)))

        anchor = call[forward.anchor]
        absent = primitive.absent_vectors(rule, primitive.specs([call.get(n, ()) for n in primitive.names], batch_dims))
        zeros = {name: zeros_like_spec(spec, anchor, anchor.shape[:batch_dims]) for name, spec in absent.items()}
        found = as_tuple(rule.by_keyword({"bind": options.bind_op, "vjp": vjp, "wanted": wanted} | call | zeros))
        for name, result in zip(inputs, found, strict=False) if kind == "hvp" else ():
            if result is not None and name in unsaved:  # double backward has no way to it but through an output
                raise TypeError(f"{forward.name}: the hvp rule must give None for {name}, which vjp does not read")
        if len(found) != len(results):
            raise TypeError(f"{forward.name}: the {kind} rule gave {len(found)} results, expected {list(results)}")
        return unshared(found, [*call.values(), *zeros.values()])

    kept = [name for name in backward.names if name in forward.outputs and name not in forward.saved_on]
    opt_in = tuple(name for name in forward.opt_in if name in rule.names)
    primitive = derivative_of(forward, kind, reference, vectors, kept, results, unsaved=unsaved, opt_in=opt_in)
    return primitive


def primals_and_tangents(names: Sequence[str], args: Sequence[Any], tangents: Tensors, prefix: str) -> dict[str, Any]:
    """By name. torch lets a tangent have another dtype than its primal, and a rule should not have to."""
    values = {}
    for name, arg, tangent in zip(names, args, tangents, strict=True):
        values[name] = unpack_dual(arg, level=0).primal if is_float(arg) else arg
        if tangent is not None:
            values[prefix + name] = tangent.to(arg.dtype)
    return values


def unshared(results: Sequence[Tensor | None], args: Sequence[Any]) -> list[Tensor | None]:
    """A rule may hand back an input's own tangent, which a change in place of the output would then spoil."""
    taken = [view_root(arg) for arg in args if isinstance(arg, Tensor)]
    fresh: list[Tensor | None] = []
    for result in results:
        if result is not None:
            result = result.clone() if any(view_root(result) is root for root in taken) else result
            taken.append(view_root(result))
        fresh.append(result)
    return fresh
