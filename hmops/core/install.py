"""Putting a finished definition to use, in place of any earlier one of its name."""

import re
from collections.abc import Sequence

from hmops.core.autodiff.passthrough import define_passthrough
from hmops.core.autodiff.reference import FromReference
from hmops.core.op import Op, installed_ops
from hmops.core.primitive import Primitive, aliases, registry
from hmops.core.signature import Parameter
from hmops.core.torch_glue.registration import Entry

_RESERVED = {"backend", "batch_dims", "bind", "needs", "out", "wanted"}


def check_op_name(caller: str, name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"{caller}: name is {name!r}, expected 'namespace::op' in ASCII")
    if name in registry and registry[name].is_built_in:
        raise ValueError(f"{caller}: {name} is already defined, and is built in. Give it a kernel by register_kernel.")


def check_value_names(op: str, parameters: Sequence[Parameter], results: Sequence[str]) -> None:
    names = [*(p.name for p in parameters), *results]
    for name in names:
        if not name.isascii():
            raise ValueError(f"{op}: the name {name} is not ASCII, as torch's schemas must be")
        if name in _RESERVED or names.count(name) > 1 or (name.startswith("d_") and name[2:] in names):
            raise ValueError(f"{op}: the name {name} is reserved or used twice, so give it another")
    if not any(p.type == "Tensor" for p in parameters):
        raise ValueError(f"{op}: the forward needs a parameter annotated Tensor")


def install(
    primitive: Primitive,
    output_count: int,
    derivatives: FromReference | None,
    of_backward: FromReference | None = None,
    passthrough: str | None = None,
    former_names: Sequence[str] = (),
) -> Op:
    """`derivatives` are the primitive's, and `of_backward` its backward's. `passthrough` names an input.

    The old definition is untouched until the new one is whole, so a failure costs nothing.
    """
    name, entry = primitive.qualname, Entry(primitive.qualname)
    always_given = 1 if primitive.is_opaque else output_count
    returns = ["Tensor"] * always_given + ["Tensor?"] * (len(primitive.outputs) - always_given)
    if primitive.backward is not None and of_backward is not None:
        entry.register_derivative(primitive.backward, of_backward)
    entry.register(primitive, returns, derivatives)
    fused = None
    if passthrough is not None and derivatives is not None:
        op = define_passthrough(entry, primitive, passthrough, returns, derivatives)
        fused = op, primitive.names.index(passthrough)
    for former in former_names:
        entry.register_alias(former, primitive, returns)
    new = Op(
        primitive,
        derivatives,
        output_count,
        fused,
        edition=installed_ops[name]._edition + 1 if name in installed_ops else 1,
    )

    entry.publish()
    aliases.update(dict.fromkeys(former_names, name))
    vars(installed_ops.setdefault(name, new)).update(vars(new))  # whoever holds the old op now holds the new one
    return installed_ops[name]
