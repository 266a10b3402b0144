"""One Autograd-key kernel that serves plain autograd, forward mode and every level of torch.func.

`custom_op`'s autograd raises under `torch.func.grad` and drops tangents, and an `autograd.Function` is lost in an
export. A single-level Function at the Autograd key is what torch's own ops have, and behaves as they do.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from hmops.core.dispatch.backends import AUTO
from hmops.core.primitive import Primitive, unwrap
from hmops.core.signature import as_tuple
from hmops.core.torch_glue import torch_internals as internals

Tensors = Sequence[Tensor | None]


class Options(NamedTuple):
    """The keywords of every primitive. Derivatives inherit them, and so stay on a forced backend."""

    backend: str
    batch_dims: int

    def bind(self, op: Callable[..., Any], *args: Any) -> Any:
        return op(*args, backend=self.backend, batch_dims=self.batch_dims)

    def bind_op(self, op: Any, *args: Any) -> Any:
        """The `bind` that rules ask for. It gives an op's residuals too."""
        return self.bind(op.primitive, *args)


class Derivatives(Protocol):
    """How one primitive is differentiated. `needed` tells, for each argument, whether it needs a gradient."""

    def is_differentiable(self, outputs: Tensors) -> Sequence[bool]: ...

    def save(
        self, args: Sequence[Any], outputs: Tensors, needed: Sequence[bool], options: Options
    ) -> Sequence[Any]: ...

    def vjp(self, saved: Sequence[Any], cotangents: Tensors, needed: Sequence[bool], options: Options) -> Tensors: ...

    def jvp(self, args: Sequence[Any], outputs: Tensors, tangents: Tensors, options: Options) -> Tensors: ...


def _may_have_tangent(tensor: Tensor) -> bool:
    """Asks the tensor, since a compiled graph can enter a dual level unknown to `torch.autograd.forward_ad`.

    Asking makes a view, which sparse and nested tensors refuse.
    """
    return tensor.layout is not torch.strided or tensor.is_nested or internals.unpack_dual(tensor, 0)[1] is not None


def _has_no_derivative(keyset: Any, args: Sequence[Any], grad_on: bool) -> bool:
    """Only in plain eager calls: a trace would record the search for tangents."""
    if (grad_on and internals.any_requires_grad(*args)) or not internals.is_plain_eager(keyset):
        return False
    return not any(_may_have_tangent(arg) for arg in args if isinstance(arg, Tensor))


def _save(values: Sequence[Any], save_tensors: Callable[..., None]) -> list[Any]:
    """Gives the layout for `_with_tensors`."""
    layout, tensors = list(values), []
    for i, value in enumerate(values):
        if isinstance(value, Tensor):
            layout[i] = Tensor
            tensors.append(value)
    save_tensors(*tensors)
    return layout


def _with_tensors(layout: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
    remaining = iter(tensors)
    return [next(remaining) if value is Tensor else value for value in layout]


def _asked_for(ctx: Any, needed: Sequence[bool]) -> list[bool]:
    """`needs_input_grad` is fixed in forward, but `autograd.grad(y, x)` leaves the other inputs out."""
    edges = _with_tensors(ctx.forward_layout[: len(needed)], ctx.next_functions)
    return [is_needed and internals.will_backward_reach(edge[0]) for is_needed, edge in zip(needed, edges, strict=True)]


def autograd_kernel(primitive: Primitive, run: Callable[..., Any], derivatives: Derivatives) -> Callable[..., Any]:
    """`run(keyset, *args, **options)` computes the outputs below autograd."""

    def forward(ctx: Any, state: tuple[Any, ...], *args: Any) -> Tensors:
        keyset, ctx.options, grad_on, forward_ad_on = state
        # apply() turns both AD modes off until this returns, and the outer levels of torch.func need the caller's.
        internals.set_grad_mode(grad_on)
        internals.set_forward_ad_mode(forward_ad_on)
        with internals.below_autograd():
            outputs = as_tuple(ctx.options.bind(run, keyset & internals.after_autograd_keyset, *args))
            needed = ctx.needs_input_grad[1:]
            saved = derivatives.save(args, outputs, needed, ctx.options) if grad_on and any(needed) else ()
        ctx.differentiable = derivatives.is_differentiable(outputs)
        pairs = zip(outputs, ctx.differentiable, strict=True)
        ctx.mark_non_differentiable(*[out for out, varies in pairs if not varies and out is not None])
        ctx.set_materialize_grads(False)
        ctx.backward_layout = _save(saved, ctx.save_for_backward)
        ctx.forward_layout = _save((*args, *outputs), ctx.save_for_forward)
        return outputs

    def backward(ctx: Any, *cotangents: Tensor | None) -> Tensors:
        if primitive.is_replaced:
            raise primitive.replaced_error()
        needed = ctx.needs_input_grad[1:]
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * (1 + len(needed))
        if sum(needed) > 1 and not (torch.compiler.is_compiling() or internals.under_torch_func()):
            needed = _asked_for(ctx, needed)
        saved = _with_tensors(ctx.backward_layout, ctx.saved_tensors)
        return None, *derivatives.vjp(saved, cotangents, needed, ctx.options)

    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensors:
        saved = _with_tensors(ctx.forward_layout, ctx.saved_tensors)
        args, outputs = saved[: len(tangents)], saved[len(tangents) :]
        if not any(ctx.differentiable):
            return (None,) * len(outputs)
        # The saved inputs still carry their tangents. With forward mode off, jvp(jvp) would be silently zero.
        with internals.set_forward_ad_enabled(True):
            results = derivatives.jvp(args, outputs, tangents, ctx.options)
        return tuple(
            (torch.zeros_like(out) if result is None else result) if varies else None
            for result, out, varies in itertools.zip_longest(results, outputs, ctx.differentiable)
        )

    rules: Any = forward, backward, jvp, internals.compiled_autograd_key
    methods = {rule.__name__: staticmethod(rule) for rule in rules}
    function: Any = type(primitive.name, (internals.SingleLevelFunction,), methods)

    def kernel(keyset: Any, *args: Any, backend: str = AUTO, batch_dims: int = 0) -> Any:
        grad_on = torch.is_grad_enabled()
        if _has_no_derivative(keyset, args, grad_on):  # as in every first-order backward
            try:
                with internals.below_autograd():
                    return run(keyset & internals.after_autograd_keyset, *args, backend=backend, batch_dims=batch_dims)
            finally:
                internals.set_grad_mode(grad_on)  # as apply() does, whatever a user's kernel has set
        args += primitive.default_args[len(args) :]
        state = keyset, Options(backend, batch_dims), grad_on, internals.is_forward_ad_enabled()
        if not internals.under_torch_func():
            return unwrap(function.apply(state, *args))
        with internals.single_level_functions_allowed():
            return unwrap(function.apply(state, *args))

    return internals.hidden_from_dynamo(kernel)
