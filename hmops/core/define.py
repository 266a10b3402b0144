"""`define_op`: from a forward, a VJP rule and a shape rule to an op that works under every transform."""

import importlib
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hmops.core.autodiff.backward import backward_of
from hmops.core.autodiff.derivatives import FromBackwardPrimitive, FromOtherOps, FromReference
from hmops.core.autodiff.explicit import BySymmetry, WithJvp, of_derivative
from hmops.core.autodiff.passthrough import define_passthrough
from hmops.core.autodiff.tangents import hvp_of, jvp_of
from hmops.core.facts import Facts, parse_axes
from hmops.core.op import Op
from hmops.core.primitive import Primitive, Specs, registry
from hmops.core.signature import Parameter, Rule, as_tuple, parameters_of
from hmops.core.torch_glue.lazy import when_imported
from hmops.core.torch_glue.registration import Entry, entries, is_taken
from hmops.kernels.interface import Spec

Function = Callable[..., Any]

_RESERVED = {"backend", "batch_dims", "bind", "needs", "out", "wanted"}

_defined: dict[str, Op] = {}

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
) -> Op:
    """Register `torch.ops.<namespace>.<op>` and its backward, with fake, vmap and autograd rules.

    Every rule asks for the arguments that it needs by name. Defining a name again replaces the op.
    docs/guides/defining-ops.md has examples.

    Args:
        name: "namespace::op".
        forward: The op in plain torch. Its annotations give the schema. A keyword parameter named after an integer
            output receives the kernel's choice when the forward is differentiated or replayed.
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
            HMOPS_CHECK_VALUES=1.
        jvp: A tangent for each output, from the tangents `d_<input>`; by default `forward` is differentiated. It may
            call ops by `bind(op, *args)`, and this op's backward by `vjp(**changed)`. The VJP rule may then ask for
            `bind` too, and for `needs`, the names of the inputs to serve, but then has no kernels.
        hvp: The tangents of the gradients, from the cotangents and the tangents `t_<name>` of what `vjp` reads; then
            a result for each float output that `vjp` reads. With `jvp`, it gives every Hessian-vector product.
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
    """
    _check_name(name)
    passthrough, saved_for, selects = dict(passthrough or {}), dict(saved_for or {}), dict(selects or {})
    lists = {"outputs": outputs, "differentiable": differentiable, "residuals": residuals, "rows": rows}
    lists |= {"host_inputs": host_inputs, "constants": constants, "masks": masks, "detached": detached}
    for option, value in [*lists.items(), *(("a value of saved_for", readers) for readers in saved_for.values())]:
        if isinstance(value, str):
            raise TypeError(f"{name}: {option} is the string {value!r}, expected a list of names")
    if jvp and not vjp:
        raise ValueError(f"{name}: jvp needs a vjp too")
    seeded = inspect.signature(vjp).parameters if vjp else {}
    binds = jvp and bool({"bind", "needs"} & seeded.keys())
    if hvp and (not jvp or binds):
        raise ValueError(f"{name}: hvp needs a jvp too, and a vjp that binds no op")
    if strays := set(detached) - set(outputs):
        raise ValueError(f"{name}: {strays.pop()} is in detached, but the op has no such output")
    declared = inspect.signature(forward).parameters
    pinned = [output for output in outputs if output in declared and declared[output].default is None]
    parameters = parameters_of(name, forward, skip=pinned)
    names, results = [p.name for p in parameters], [*outputs, *residuals]
    differentiable = [p.name for p in parameters if p.is_tensor] if differentiable is None else differentiable
    readers = [reader for group in saved_for.values() for reader in group]
    inputs = [*differentiable, *rows, *host_inputs, *constants, *saved_for, *readers]
    _check_names(name, parameters, [*results, *passthrough], inputs)
    if passthrough and (
        len(passthrough) > 1 or not vjp or binds or not set(passthrough.values()) <= set(differentiable)
    ):
        raise ValueError(f"{name}: passthrough takes one differentiable input, of an op with a vjp that binds no op")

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
    shape_rule = Rule(name, shapes, names)
    varying = [output for output in outputs if f"d_{output}" in seeded and output not in detached]

    def output_specs(specs: dict[str, Any]) -> Specs:
        found = as_tuple(shape_rule(specs))
        if not all(spec is None or isinstance(spec, Spec) for spec in found):
            raise TypeError(f"the shape rule gave {found}, expected a hmops.Spec or None for each result")
        if vjp and any(spec and spec.dtype.is_complex for spec in (*found, *map(specs.get, differentiable))):
            raise TypeError("an input or output is complex, expected real tensors in an op with derivatives")
        if len(found) != len(results):
            raise TypeError(f"the shape rule gave {len(found)} Specs, expected {results}")
        for output, spec in zip(outputs, found, strict=False):
            if vjp and spec and spec.dtype.is_floating_point and output not in (*varying, *detached):
                raise TypeError(f"the VJP rule must take the cotangent d_{output}")
        found = tuple(spec and spec._replace(shape=tuple(spec.shape)) for spec in found)
        leading = dict.fromkeys(primitive.row_inputs | primitive.row_outputs, primitive.row_axes(specs) or 0)
        facts.check(specs, dict(zip(results, found, strict=True)), leading)
        return found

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
        saved_on=dict(saved_on or {}),
    )
    common: Any = primitive, differentiable, varying, broadcasts, pinned, saved_for
    defaults = {key: p.default for key, p in declared.items() if key in names and p.default is not p.empty}
    if vjp is None:
        return _install(primitive, FromReference(*common), len(outputs), defaults, None)

    def install_with_backward() -> Op:
        hidden = *detached, *residuals, *primitive.saved_on
        backward = backward_of(primitive, vjp, (*detached, *residuals), passthrough, vjp_flops, vjp_stages)
        derivatives = (WithJvp if jvp else FromBackwardPrimitive)(*common, backward=backward)
        # In double backward, the JVP rule has only what the backward has saved.
        unsaved = backward.unsaved if hvp else frozenset()
        pushes = jvp and jvp_of(primitive, backward, jvp, outputs, hidden, unsaved)
        curves = hvp and hvp_of(primitive, backward, hvp, varying, hidden)
        _check_free(name, backward.qualname)
        primitive.backward, primitive.jvp, primitive.hvp = backward, pushes, curves
        return _install(primitive, derivatives, len(outputs), defaults, next(iter(passthrough.values()), None))

    asked = {*seeded, *(inspect.signature(jvp).parameters if jvp else ())}
    if not jvp or hvp or passthrough or saved_on or (not binds and asked & {"vjp", "wanted", *outputs}):
        return install_with_backward()
    # With nothing for a backward primitive to do yet, both rules run in the open.
    vjp_rule = Rule(name, vjp, [*names, *(f"d_{output}" for output in outputs), "needs", "bind"])
    jvp_rule = Rule(name, jvp, [*names, *(f"d_{source}" for source in differentiable), "bind"])
    op = _install(primitive, FromOtherOps(*common, vjp_rule=vjp_rule, jvp_rule=jvp_rule), len(outputs), defaults, None)
    op._add_backward = None if binds else install_with_backward
    return op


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
    entries[name] = Entry(name)
    entries[name].register(primitive, ())
    return _defined.setdefault(name, Op(primitive, None, 0, {}, None))


def open_to_kernels(*ops: Op, rules: Sequence[str] = ("jvp", "hvp")) -> None:
    """Make primitives of these ops' rules, for kernels that the built-in backends list."""
    for op in ops:
        for rule in rules:
            op._open_to_kernels(getattr(op._forward, rule))


def ops_with_examples() -> list[Op]:
    return [op for op in _defined.values() if op._forward.facts.example]


def _install(
    primitive: Primitive, derivatives: FromReference, output_count: int, defaults: dict[str, Any], source: str | None
) -> Op:
    """A faulty definition has been refused by now, so it cannot cost the op that it would replace."""
    name, backward = primitive.qualname, primitive.backward
    _check_free(name, name, *[f"{name}_passthrough"] * (source is not None))
    if name in entries:
        entries.pop(name).remove()
    entry = entries[name] = Entry(name)
    if backward is not None:
        fields = of_derivative(derivatives, backward)
        second = BySymmetry(**fields, forward=derivatives) if primitive.hvp else FromReference(**fields)  # type: ignore[arg-type]
        entry.register_derivative(backward, second)
    returns = ["Tensor"] * output_count + ["Tensor?"] * (len(primitive.outputs) - output_count)
    entry.register(primitive, returns, derivatives)
    fused = None
    if source is not None:
        fused = define_passthrough(entry, primitive, source, returns, derivatives), primitive.names.index(source)
    edition = _defined[name]._edition + 1 if name in _defined else 1
    op = Op(primitive, derivatives, output_count, defaults, fused, edition)
    vars(_defined.setdefault(name, op)).update(vars(op))  # whoever holds the old op now holds the new one
    return _defined[name]


def _check_free(name: str, *qualnames: str) -> None:
    own = [op.name() for op in entries[name].ops] if name in entries else []
    for qualname in qualnames:
        if qualname not in own and is_taken(qualname):
            raise ValueError(f"define_op: {name} needs the name {qualname}, which another op has")


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name):
        raise ValueError(f"define_op: name is {name!r}, expected 'namespace::op'")
    if name in registry and registry[name].is_built_in:
        raise ValueError(f"define_op: {name} is already defined, and is built in. Give it a kernel by register_kernel.")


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
