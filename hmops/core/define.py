"""`define_op`: from a forward, a VJP rule and a shape rule to an op that works under every transform."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hmops.core.autograd import Derivatives, autograd_kernel
from hmops.core.backward import backward_of
from hmops.core.derivatives import FromBackwardPrimitive, FromOtherOps, FromReference
from hmops.core.op import Op
from hmops.core.passthrough import define_passthrough
from hmops.core.primitive import Primitive, Specs, registry
from hmops.core.registration import library, register
from hmops.core.signature import Parameter, Rule, as_tuple, parameters_of
from hmops.core.torch_internals import OpOverload
from hmops.kernels.interface import Spec

_RESERVED = {"backend", "batch_dims", "bind", "needs", "out", "wanted"}


def define_op(
    name: str,
    forward: Callable[..., Any],
    vjp: Callable[..., Any] | None,
    shapes: Callable[..., Any],
    *,
    outputs: Sequence[str] = ("y",),
    differentiable: Sequence[str] | None = None,
    residuals: Sequence[str] = (),
    passthrough: Mapping[str, str] | None = None,
    rows: Sequence[str] = (),
    row_ndim: int = 1,
    broadcasts: bool = False,
    host_inputs: Sequence[str] = (),
    check_values: Callable[..., None] | None = None,
    jvp: Callable[..., Any] | None = None,
) -> Op:
    """Register `torch.ops.<namespace>.<op>` and its backward, with fake, vmap and autograd rules.

    Every rule asks for the arguments that it needs by name. docs/defining-ops.md has examples.

    Args:
        name: "namespace::op".
        forward: The op in plain torch. Its annotations give the schema. A keyword parameter named after an integer
            output receives the kernel's choice when the forward is differentiated.
        vjp: The gradients of the `differentiable` inputs, in plain torch, or None for an op with no gradient. It
            takes `d_<output>` for each float output, and may ask for inputs and outputs; only those are saved. An
            absent cotangent is zeros, or None if annotated `Tensor | None`. `wanted.d_<input>` is the Spec of each
            gradient that is needed, else None.
        shapes: Checks the arguments, whose tensors are Specs, and returns a Spec or None for each output and residual.
        outputs: The names of the results.
        differentiable: The inputs that get gradients; by default every tensor.
        residuals: Further results of the forward, hidden from the caller, that only backward kernels may ask for.
        passthrough: `{output: input}` returns that input, uncopied, as a last output. `vjp` adds its cotangent.
        rows: Inputs whose rows are independent and give the rows of every output. They may have any leading axes,
            which rules and kernels see as one. Mapping only these costs vmap a single kernel call.
        row_ndim: How many axes one row of `rows[0]` has.
        broadcasts: Whether `forward` and `vjp` also work with the same extra leading axes on every tensor. If not,
            forward-mode and higher derivatives of a vmapped call loop over the samples.
        host_inputs: Integer tensors that may be on another device than the rest.
        check_values: Raises ValueError for bad values. It runs when `host_inputs` are on the CPU, or
            HMOPS_CHECK_VALUES=1.
        jvp: For an op whose derivatives are other ops. Both rules then call `bind(op, *args)` and must broadcast;
            `jvp` takes tangents `d_<input>`, and `vjp` may ask for `needs`, the names of the inputs to serve.
    """
    if not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name):
        raise ValueError(f"define_op: name is {name!r}, expected 'namespace::op'")
    if name in registry:
        raise ValueError(f"define_op: {name} is already defined, and torch cannot replace an op")
    lists = {"outputs": outputs, "differentiable": differentiable, "residuals": residuals, "rows": rows}
    for option, value in (lists | {"host_inputs": host_inputs}).items():
        if isinstance(value, str):
            raise TypeError(f"{name}: {option} is the string {value!r}, expected a list of names")
    if jvp and not vjp:
        raise ValueError(f"{name}: jvp needs a vjp too")
    passthrough = dict(passthrough or {})
    declared = inspect.signature(forward).parameters
    pinned = [output for output in outputs if output in declared and declared[output].default is None]
    parameters = parameters_of(name, forward, skip=pinned)
    differentiable = [p.name for p in parameters if p.is_tensor] if differentiable is None else differentiable
    _check_names(name, parameters, [*outputs, *residuals, *passthrough], [*differentiable, *rows, *host_inputs])
    if passthrough and (len(passthrough) > 1 or not vjp or jvp or not set(passthrough.values()) <= set(differentiable)):
        raise ValueError(f"{name}: passthrough takes one differentiable input, of an op with a vjp and no jvp")

    names = [p.name for p in parameters]
    shape_rule = Rule(name, shapes, names)
    seeded = inspect.signature(vjp).parameters if vjp else {}
    varying = [output for output in outputs if f"d_{output}" in seeded]

    def output_specs(specs: dict[str, Any]) -> Specs:
        results = as_tuple(shape_rule(specs))
        if not all(spec is None or isinstance(spec, Spec) for spec in results):
            raise TypeError(f"the shape rule gave {results}, expected a hmops.Spec or None for each result")
        if vjp and any(spec and spec.dtype.is_complex for spec in (*results, *map(specs.get, differentiable))):
            raise TypeError("an input or output is complex, expected real tensors in an op with derivatives")
        if len(results) != len(outputs) + len(residuals):
            raise TypeError(f"the shape rule gave {len(results)} Specs, expected {[*outputs, *residuals]}")
        for output, spec in zip(outputs, results, strict=False):
            if vjp and spec and spec.dtype.is_floating_point and output not in varying:
                raise TypeError(f"the VJP rule must take the cotangent d_{output}")
        return tuple(spec and spec._replace(shape=tuple(spec.shape)) for spec in results)

    primitive = Primitive(
        name,
        parameters,
        (*outputs, *residuals),
        output_specs,
        forward,
        anchor=rows[0] if rows else next(p.name for p in parameters if p.type == "Tensor"),
        differentiable=tuple(differentiable) if vjp else (),
        row_ndim=row_ndim,
        row_inputs=frozenset(rows),
        row_outputs=frozenset([*outputs, *residuals] if rows else []),
        host_inputs=frozenset(host_inputs),
        check_values=check_values,
    )
    common: Any = primitive, differentiable, varying, broadcasts, pinned
    derivatives: Derivatives
    backward = None
    if vjp and jvp:
        vjp_rule = Rule(name, vjp, [*names, *(f"d_{output}" for output in outputs), "needs", "bind"])
        jvp_rule = Rule(name, jvp, [*names, *(f"d_{source}" for source in differentiable), "bind"])
        derivatives = FromOtherOps(*common, vjp_rule=vjp_rule, jvp_rule=jvp_rule)
    elif vjp:
        backward = backward_of(primitive, vjp, differentiable, residuals, passthrough)
        derivatives = FromBackwardPrimitive(*common, backward=backward)
        sources = [*backward.cotangents, *varying, *(set(differentiable) - backward.unsaved)]
        # An unwanted gradient is None under a plain Tensor, as in torch's own backward ops. With `Tensor?` there
        # would be no fallback for autograd's `is_grads_batched`.
        gradients = ["Tensor"] * len(differentiable)
        _register(backward, gradients, FromReference(backward, sources, backward.outputs, broadcasts))
    else:
        derivatives = FromReference(*common)
    returns = ["Tensor"] * len(outputs) + ["Tensor?"] * len(residuals)
    _register(primitive, returns, derivatives)

    source = next(iter(passthrough.values()), None)
    fused = (define_passthrough(primitive, source, returns, derivatives), names.index(source)) if source else None
    defaults = {key: p.default for key, p in declared.items() if key in names and p.default is not p.empty}
    return Op(primitive, backward, len(outputs), defaults, fused)


def define_mutating_op(
    name: str, forward: Callable[..., None], check: Callable[..., None], **options: Any
) -> OpOverload:
    """An op that writes into its first argument. It has kernels and a fake rule, but no transform applies to it."""
    target, *others = parameters_of(name, forward)
    parameters = target._replace(type="Tensor(a!)"), *others
    check_rule = Rule(name, check, [p.name for p in parameters])
    options["host_inputs"] = frozenset(options.get("host_inputs", ()))
    primitive = Primitive(name, parameters, (), lambda specs: check_rule(specs) or (), forward, target.name, **options)
    register(primitive, ())
    return primitive.op


def _register(primitive: Primitive, returns: Sequence[str], derivatives: Derivatives) -> None:
    register(primitive, returns)
    kernel = autograd_kernel(primitive.name, primitive.op.redispatch, derivatives)
    library(primitive.op.namespace).impl(primitive.op, kernel, "Autograd", with_keyset=True)


def _check_names(op: str, parameters: Sequence[Parameter], results: list[str], tensor_inputs: list[str]) -> None:
    names = [*(p.name for p in parameters), *results]
    for name in names:
        if name in _RESERVED or names.count(name) > 1 or (name.startswith("d_") and name[2:] in names):
            raise ValueError(f"{op}: the name {name} is reserved or used twice")
    if not any(p.type == "Tensor" for p in parameters):
        raise ValueError(f"{op}: the forward needs a parameter annotated Tensor")
    for name in tensor_inputs:
        if not any(p.name == name and p.is_tensor for p in parameters):
            raise ValueError(f"{op}: {name} is not a tensor parameter of the forward")
