"""cann may decline a call only if the vendor would refuse it. The doubles, with their own limits, are the judge."""

import re
from contextlib import contextmanager
from unittest import mock

import torch

from hmops.core.primitive import registry
from hmops.kernels import cann
from hmops.kernels.interface import Spec
from tests.kernels.cann.doubles.refusals import Refused

UNBOUND = ("mega_gate", "dsa_compress", "mhc_head", "dsa_dense_attention_lse")
# The vendor's op has no argument for these, so it cannot be asked to refuse them.
_INEXPRESSIBLE = re.compile(
    r"has no |needs (a window$|from_indexer|topk_indices|the forward's output|its lengths on the host|K |up to \d+ e)"
)
# Lengths of zero, or a loss's kept gradients, would leave a binding nothing to ask the vendor.
_SPARES_THE_VENDOR = re.compile("lengths$|^actual_seq|^kept_")
_confirmed = set()


def is_expected(primitive, reason):
    """`reason` has that of each kernel."""
    reasons = [re.sub(r" \(for [\w ]+\)$", "", part) for part in re.split(r"(?<=\)), or ", reason)]
    return primitive.startswith(UNBOUND) or all((primitive, part) in _confirmed for part in reasons)


@contextmanager
def confirmed_declines():
    """Each call that a binding declines is run on zeros anyway, and must be refused."""
    kernels = {
        name: [kernel._replace(declines=_confirming(name, kernel)) for kernel in listed]
        for name, listed in cann.kernels().items()
    }
    with mock.patch.object(cann, "kernels", return_value=kernels):
        yield
    _confirmed.clear()


def _confirming(name, kernel):
    primitive = registry[f"hmops::{name}"]

    def declines(wanted, **call):
        if reason := kernel.declines and primitive.rule(kernel.declines)(call):
            is_right = (
                _INEXPRESSIBLE.match(reason) or _is_absent(reason) or _is_refused(primitive, kernel, wanted, call)
            )
            assert is_right, f"{name} {reason}, but the vendor would take the call"
            _confirmed.add((name, reason))
        return reason

    return declines


def _is_absent(reason):
    return reason.endswith(("which is not installed", f"which the installed CANN lacks for the {cann.chip()}"))


def _is_refused(primitive, kernel, wanted, call):
    if call.get("limit") is not None:  # the binding's own limit: it clamps in x's dtype
        return torch.tensor(call["limit"], dtype=call["x"].dtype).item() != torch.tensor(call["limit"]).item()
    if kernel.name.startswith("sparse_flash_mla") and call["window_kv"] is None:  # it cannot even be called
        return True
    if call.get("temperature", 1) != 1:  # the vendor has no such argument
        return True
    if kernel.name.endswith("with no mask") and call["compressed_kv"] and call["topk_indices"] is None:  # nor can this
        return True
    if (slots := call.get("topk_indices")) is not None:  # enough of them that the binding can choose a K to pass
        entries = call.get("compressed_kv") or call["key"]
        call = call | {
            "topk_indices": slots._replace(shape=(*slots.shape[:-1], max(slots.shape[-1], entries.shape[1])))
        }
    run, device = primitive.rule(kernel.run), call[primitive.anchor].device

    def zeros(spec):
        return torch.zeros(spec.shape, dtype=spec.dtype, device=device) if isinstance(spec, Spec) else spec

    if any(call[name] is None for name in primitive.vectors):
        call = call | primitive.absent_vectors(run, call)
    values = {name: None if _SPARES_THE_VENDOR.search(name) else zeros(spec) for name, spec in call.items()}
    try:
        run(values | {"wanted": wanted, "out": primitive.Outputs(*map(zeros, wanted))})
    except Refused:
        return True
    return False
