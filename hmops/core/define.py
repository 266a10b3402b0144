"""`define_op`: from a forward, a VJP rule and a shape rule to an op that works under every transform."""

import importlib
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hmops.core.autodiff.backward_primitive import backward_of
from hmops.core.autodiff.bilinear import Bilinear
from hmops.core.autodiff.composite import FromOtherOps
from hmops.core.autodiff.first_order import FromBackwardPrimitive, WithJvp, of_derivative
from hmops.core.autodiff.reference import FromReference
from hmops.core.autodiff.second_order import BySymmetry
from hmops.core.autodiff.tangent_primitives import hvp_of, jvp_of
from hmops.core.facts import Facts, parse_axes
from hmops.core.install import check_op_name, check_value_names, install
from hmops.core.op import Op, installed_ops
from hmops.core.primitive import Primitive, Specs
from hmops.core.signature import REQUIRED, Parameter, Rule, as_tuple, parameters_of
from hmops.core.torch_glue.lazy import when_imported
from hmops.core.user_kernels import register_tangent_primitive
from hmops.kernels.interface import Spec

Function = Callable[..., Any]

# torch's module imports triton, so we wait for someone else to want it.
when_imported("torch.utils.flop_counter", lambda: importlib.import_module("hmops.core.torch_glue.flops"))


def define_op(
    name: str,
    forward: Function,
    vjp: Function | None,
    shapes: Function,
    *,
    outputs: Sequence[str] = ("y",),
    differentiable: Sequence[str] | None = None,
    residuals: Sequence[str] = (),
    detached: Sequence[str] = (),
    passthrough: Mapping[str, str] | None = None,
    rows: Sequence[str] = (),
    row_ndim: int = 1,
    broadcasts: bool = False,
    host_inputs: Sequence[str] = (),
    check_values: Callable[..., None] | None = None,
    jvp: Function | None = None,
    hvp: Function | None = None,
    bilinear: Sequence[tuple[str, str]] = (),
    saved_for: Mapping[str, Sequence[str]] | None = None,
    saved_on: Mapping[str, Sequence[str]] | None = None,
    axes: Mapping[str, str] | None = None,
    tokens: str = "",
    independent: str = "",
    summed: str | Callable[..., str] = "",
    gathered: str = "",
    on_shard: Function | None = None,
    constants: Sequence[str] = (),
    padding: Function | None = None,
    masks: Sequence[str] = (),
    selects: Mapping[str, Function] | None = None,
    flops: Function | None = None,
    vjp_flops: Function | None = None,
    stages: str = "",
    vjp_stages: str = "",
    part_of: str | None = None,
    example: Function | None = None,
    opt_in: Sequence[str] = (),
    former_names: Sequence[str] = (),
) -> Op:
    """Make an op that works under every transform from rules in plain torch. Kernels can then be registered for it.

    Every rule asks for the arguments that it needs by name, and must depend on them alone. For an existing pair of
    kernels that needs only first gradients, `custom_vjp` is shorter.

    Args:
        name: "namespace::op". Using a name again replaces that op.
        forward: The op in plain torch. Its annotations and defaults give the schema. A keyword parameter named after
            an integer output receives the kernel's choice when the forward is differentiated or replayed.
        vjp: The gradients of the `differentiable` inputs, in plain torch, or None for an op with no gradient. It
            takes `d_<output>` for each float output, and may ask for inputs and outputs; only those are saved. An
            absent cotangent is zeros, or None if annotated `Tensor | None`. `wanted.d_<input>` is the Spec of each
            gradient that is needed, else None.
        shapes: Checks the arguments, whose tensors are Specs, and returns a Spec or None for each output and residual.
        outputs: The names of the results.
        differentiable: The inputs that get gradients; by default every tensor.
        residuals: Further results of the forward, hidden from the caller, that only backward kernels may ask for.
        detached: Float outputs that have no gradient. As with residuals, only backward kernels may ask for them.
        passthrough: `{output: input}` returns that input, uncopied, as a last output. `vjp` adds its cotangent.
        rows: Inputs whose rows are independent and give the rows of every output. They may have any leading axes,
            which rules and kernels see as one. Mapping only these costs vmap a single kernel call.
        row_ndim: How many axes one row of `rows[0]` has.
        broadcasts: Whether `forward` and `vjp` also work with the same extra leading axes on every tensor. If not,
            forward-mode and higher derivatives of a vmapped call loop over the samples.
        host_inputs: Integer tensors that may be on another device than the rest.
        check_values: Raises ValueError for bad values. It runs when `host_inputs` are on the CPU, or
            HMOPS_CHECK_VALUES=1, but not if one of them that it annotates as `Tensor` is None.
        jvp: A tangent for each output, from the tangents `d_<input>`; by default `forward` is differentiated. It may
            call ops by `bind(op, *args)`, and this op's backward by `vjp(**changed)`. The VJP rule may then ask for
            `bind` too, and for `needs`, the names of the inputs to serve, but then has no kernels.
        hvp: The tangents of the gradients, from the cotangents and the tangents `t_<name>` of what `vjp` reads; then
            a result for each float output that `vjp` reads. With `jvp`, it gives every Hessian-vector product.
        bilinear: `[(a, b), ...]` says that the op is a sum of products a·b, each linear in both, and of any other
            differentiable inputs. That gives `jvp`, `hvp` and `saved_for`.
        saved_for: `{input: inputs}` saves the first only if one of the others needs a gradient. Else `vjp` gets zeros.
        saved_on: `{output: device types}` saves that output there for backward kernels, which elsewhere get None.
        axes: `{"tensor tensor": "axis axis"}` names each tensor's axes, after any row axes. `_` is an unnamed one.
        tokens: The axes that count tokens, by which diagnostics number rows.
        independent: Axes along which a shard of the inputs gives that shard of the outputs.
        summed: Axes whose shards give terms of a sum, in the outputs that lack them. It may be a rule.
        gathered: Axes that the op needs whole. If they come sharded, its float outputs are sharded along them again.
        on_shard: Runs the op on one rank's shards, as `call(**changed)`. `starts[axis]` is where the shard begins.
        constants: Tensors that may be plain beside DTensors, because every rank has the same.
        padding: Gives `{token axis: bool tensor}`, which marks the tokens that the op ignores.
        masks: The tensors and ports in which -inf is no fault, but rules an entry out.
        selects: `{output: rule}` for an output that lists the best of the scores that the rule gives, whole or a
            few rows at a time.
        flops: The FLOPs of the forward's matrix products. It sees Specs, but the `host_inputs` as tensors, or as None
            where their values are unknown.
        vjp_flops: Those of the backward; it may ask for `wanted`. By default twice the forward's.
        stages: A line `Stage read read -> written` for each value that `forward` marks with `diagnostics.stage`.
        vjp_stages: The same for `vjp`.
        part_of: The op whose name covers this one in `capture(ops=...)`.
        example: `example(draw, tokens)` gives the arguments of a call, for `hmops check` and `hmops bench`.
        opt_in: Options that were added later and change the result. A registered kernel gets a call that sets
            one only if it, or its `declines`, names that option, or if the rule that it replaces does not read it.
        former_names: Other names by which stored programs and captures may call the op.

    Returns:
        The op, which is also `torch.ops.<namespace>.<op>`.
    """
    check_op_name("define_op", name)
    passthrough, saved_for, selects = dict(passthrough or {}), dict(saved_for or {}), dict(selects or {})
    saved_on = dict(saved_on or {})
    lists = {"outputs": outputs, "differentiable": differentiable, "residuals": residuals, "rows": rows}
    lists |= {"host_inputs": host_inputs, "constants": constants, "masks": masks, "detached": detached}
    lists |= {"opt_in": opt_in, "former_names": former_names}
    lists |= {f"saved_for[{key!r}]": value for key, value in saved_for.items()}
    lists |= {f"saved_on[{key!r}]": value for key, value in saved_on.items()}
    _check_are_lists(name, lists)

    declared = inspect.signature(forward).parameters
    pinned = [output for output in outputs if output in declared and declared[output].default is None]
    parameters = parameters_of(name, forward, skip=pinned)
    names, results = [p.name for p in parameters], [*outputs, *residuals]
    differentiable = [p.name for p in parameters if p.is_tensor] if differentiable is None else differentiable
    check_value_names(name, parameters, [*results, *passthrough])
    readers = [reader for group in saved_for.values() for reader in group]
    _check_are_tensors(name, parameters, [*differentiable, *rows, *host_inputs, *constants, *saved_for, *readers])
    if unknown := [output for output in (*detached, *saved_on) if output not in outputs]:
        raise ValueError(f"{name}: {unknown[0]} is in detached or saved_on, but the op has no such output")
    if required := set(opt_in) - {p.name for p in parameters if p.default is not REQUIRED}:
        raise ValueError(f"{name}: {required.pop()} is in opt_in, expected a parameter with a default")

    splits = {"independent": independent, "gathered": gathered} | ({} if callable(summed) else {"summed": summed})
    named_axes = parse_axes(name, axes or {}, tokens=tokens, **splits)
    known = {*names, *results, *passthrough, *re.findall(r"\w+", f"{stages} {vjp_stages}")}
    if unknown := [*({*named_axes, *masks} - known), *(selects.keys() - set(outputs))]:
        raise ValueError(f"{name}: {unknown[0]} is in axes, masks or selects, but the op has no such tensor")
    facts = Facts(
        part_of or name,
        named_axes | {output: named_axes[source] for output, source in passthrough.items() if source in named_axes},
        tuple(tokens.split()),
        tuple(independent.split()),
        Rule(name, summed, names) if callable(summed) else tuple(summed.split()),
        tuple(gathered.split()),
        on_shard and Rule(name, on_shard, [*names, "call", "starts"]),
        frozenset(constants),
        padding and Rule(name, padding, names),
        frozenset(masks),
        {output: Rule(name, rule, [*names, *results]) for output, rule in selects.items()},
        example,
    )
    asked_by_vjp = inspect.signature(vjp).parameters if vjp else {}
    varying = [output for output in outputs if f"d_{output}" in asked_by_vjp and output not in detached]
    shape_rule = Rule(name, shapes, names)

    def output_specs(specs: dict[str, Any]) -> Specs:
        return _checked_specs(primitive, specs, shape_rule(specs), [*varying, *detached, *residuals] if vjp else None)

    primitive = Primitive(
        name,
        parameters,
        tuple(results),
        output_specs,
        forward,
        anchor=rows[0] if rows else next(p.name for p in parameters if p.type == "Tensor"),
        facts=facts,
        differentiable=tuple(differentiable) if vjp else (),
        row_ndim=row_ndim,
        row_inputs=frozenset(rows),
        row_outputs=frozenset(results if rows else []),
        host_inputs=frozenset(host_inputs),
        check_values=check_values,
        flops=flops and Rule(name, flops, names),
        stages=stages,
        saved_on=saved_on,
        opt_in=tuple(opt_in),
    )

    # A VJP rule that calls other ops needs no primitive of its own.
    is_composite = "bind" in asked_by_vjp or "needs" in asked_by_vjp
    if bilinear:
        product = Bilinear(primitive, bilinear)
        jvp, saved_for = jvp or product.jvp_rule(), product.saved_for() | saved_for
        hvp = hvp or (None if is_composite else product.hvp_rule())
    if jvp and not vjp:
        raise ValueError(f"{name}: jvp needs a vjp too")
    if hvp and (not jvp or is_composite):
        raise ValueError(f"{name}: hvp needs a jvp too, and a vjp that binds no op")
    has_backward = vjp is not None and not is_composite
    if passthrough and (len(passthrough) > 1 or not has_backward or not {*passthrough.values()} <= {*differentiable}):
        raise ValueError(f"{name}: passthrough takes one differentiable input, of an op with a vjp that binds no op")

    common: Any = primitive, differentiable, varying, broadcasts, pinned, saved_for
    derivatives, of_backward = FromReference(*common), None
    if vjp and jvp and is_composite:
        vjp_rule = Rule(name, vjp, [*names, *(f"d_{output}" for output in outputs), "needs", "bind"])
        jvp_rule = Rule(name, jvp, [*names, *(f"d_{source}" for source in differentiable), "bind"])
        derivatives = FromOtherOps(*common, vjp_rule=vjp_rule, jvp_rule=jvp_rule)
    elif vjp:
        backward = backward_of(primitive, vjp, (*detached, *residuals), passthrough, vjp_flops, vjp_stages)
        kernels_only = *detached, *residuals, *saved_on
        # In double backward, the JVP rule has only what the backward has saved.
        unsaved = backward.unsaved if hvp else frozenset()
        primitive.backward = backward
        primitive.jvp = jvp and jvp_of(primitive, backward, jvp, outputs, kernels_only, unsaved)
        primitive.hvp = hvp and hvp_of(primitive, backward, hvp, varying, kernels_only)
        derivatives = (WithJvp if jvp else FromBackwardPrimitive)(*common, backward=backward)
        fields = of_derivative(derivatives, backward)
        of_backward = BySymmetry(**fields, forward=derivatives) if hvp else FromReference(**fields)  # type: ignore[arg-type]
    source = next(iter(passthrough.values()), None)
    return install(primitive, len(outputs), derivatives, of_backward, source, former_names)


def define_accumulating_op(
    name: str, forward: Callable[..., None], check: Callable[..., None], adds: Op, stages: str
) -> Op:
    """An op that adds into its first argument what `adds` gives for the others. No transform applies to it."""
    target, *others = parameters_of(name, forward)
    parameters = target._replace(type="Tensor(a!)"), *others
    check_rule, term = Rule(name, check, [p.name for p in parameters]), adds._forward
    primitive = Primitive(
        name,
        parameters,
        (),
        lambda specs: check_rule(specs) or (),
        forward,
        target.name,
        term.facts,
        host_inputs=term.host_inputs,
        check_values=term.check_values,
        flops=term.flops,
        stages=stages,
        adds=term,
    )
    return install(primitive, 0, None)


def register_tangent_primitives(*ops: Op, rules: Sequence[str] = ("jvp", "hvp")) -> None:
    """Register these ops' `jvp` and `hvp` primitives, so that the built-in backends can list kernels for them."""
    for op in ops:
        for rule in rules:
            register_tangent_primitive(getattr(op._forward, rule), op._derivatives)


def ops_with_examples() -> list[Op]:
    return [op for op in installed_ops.values() if op._forward.facts.example]


def _checked_specs(
    primitive: Primitive, specs: dict[str, Any], found: Any, may_be_float: Sequence[str] | None
) -> Specs:
    """What a shape rule has returned. In an op with derivatives, only the results in `may_be_float` may be floats."""
    found, results = as_tuple(found), primitive.outputs
    if not all(spec is None or isinstance(spec, Spec) for spec in found):
        raise TypeError(f"the shape rule gave {found}, expected a hmops.Spec or None for each result")
    if len(found) != len(results):
        raise TypeError(f"the shape rule gave {len(found)} Specs, expected {list(results)}")
    if may_be_float is not None:
        if any(spec and spec.dtype.is_complex for spec in (*found, *map(specs.get, primitive.differentiable))):
            raise TypeError("an input or output is complex, expected real tensors in an op with derivatives")
        for output, spec in zip(results, found, strict=True):
            if spec and spec.dtype.is_floating_point and output not in may_be_float:
                raise TypeError(f"the VJP rule must take the cotangent d_{output}")
    found = tuple(spec and spec._replace(shape=tuple(spec.shape)) for spec in found)
    leading = dict.fromkeys(primitive.row_inputs | primitive.row_outputs, primitive.row_axes(specs) or 0)
    primitive.facts.check(specs, dict(zip(results, found, strict=True)), leading)
    return found


def _check_are_lists(op: str, options: Mapping[str, object]) -> None:
    for option, value in options.items():
        if isinstance(value, str):
            raise TypeError(f"{op}: {option} is the string {value!r}, expected a list of names")


def _check_are_tensors(op: str, parameters: Sequence[Parameter], names: Sequence[str]) -> None:
    for name in names:
        if not any(p.name == name and p.is_tensor for p in parameters):
            raise ValueError(f"{op}: {name} is not a tensor parameter of the forward")
