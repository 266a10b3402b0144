"""NumPy scalars as options under torch.compile.

Dynamo traces one as a tensor, whose value a schema's `int` or `float` cannot take. So we read the value while tracing,
and guard on whatever it was computed from, as Dynamo does for a Python number.
"""

from typing import Any

import torch


def python_number(value: Any) -> Any:
    """While Dynamo traces, the Python number that a NumPy scalar holds. Any other value comes back as it is."""
    if not torch.compiler.is_dynamo_compiling():
        return value
    if type(value) in (list, tuple):
        return type(value)([python_number(item) for item in value])
    if type(value).__module__ != "numpy" or value.ndim:
        return value
    from torch._dynamo.comptime import comptime

    comptime(_specialize)
    return value


def _specialize(context: Any) -> None:
    """Runs inside Dynamo, and rebinds the local `value`. It leaves one that is random, or made from whole tensors."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import CallMethodItemSource
    from torch._dynamo.utils import get_real_value
    from torch._dynamo.variables import ConstantVariable

    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    proxy = frame.symbolic_locals["value"].as_proxy()
    inputs: list[Any] = [node.meta.get("grapharg") for node in _inputs_behind(proxy.node)]
    if not all(given is not None and not getattr(given.example, "ndim", 0) for given in inputs):
        return
    for given in inputs:
        source = CallMethodItemSource(given.source) if hasattr(given.example, "ndim") else given.source
        install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
    random_state = torch.get_rng_state()
    number = get_real_value(proxy.node, proxy.tracer).item()
    if torch.equal(random_state, torch.get_rng_state()):
        frame.symbolic_locals["value"] = ConstantVariable.create(number)


def _inputs_behind(node: torch.fx.Node) -> list[torch.fx.Node]:
    seen, pending = {node}, [node]
    while pending:
        earlier = set(pending.pop().all_input_nodes) - seen
        seen |= earlier
        pending += earlier
    return [found for found in seen if found.op in ("placeholder", "get_attr")]
