"""Marks for the combinations that only `make test-all` runs. Each says what covers its kind in `make test`."""

import inspect

import pytest
import torch

from hmops.kernels.cpu import current_isa
from hmops.testing._catalogue import VENDOR_SIZED
from tests.backends.target import Target

_OTHER_FORMS = ("mega_gate_route", "mega_gate-", "grouped_matmul-", "mhc_head")


def repeats(covered_by, when=lambda: True):
    """`when` asks for the test's parameters by name. It may also ask for the `target` among them, and for `item`."""
    return pytest.mark.repeats(covered_by=covered_by, when=when)


def is_another_layout(record):
    return "-bsnd" in record.name or "-mla" in record.name


def is_another_form(record):
    """Whether an earlier record has the same rules."""
    return record.name.startswith(_OTHER_FORMS) or is_another_layout(record)


on_one_isa = repeats("the best instruction set, for all share the threading", lambda isa: isa != current_isa())


def is_a_repeat(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    target = next((value for value in params.values() if isinstance(value, Target)), None)
    if target and target.slow and _is_sized_for_the_vendor(item, params):
        return True
    known = params | {"target": target, "item": item}
    conditions = [mark.kwargs["when"] for mark in item.iter_markers("repeats")]
    return any(when(*(known[name] for name in inspect.signature(when).parameters)) for when in conditions)


def _is_sized_for_the_vendor(item, params):
    """Those sizes are there for cann's limits, so an interpreter runs them in one test and one dtype."""
    is_kept = item.get_closest_marker("interprets_vendor_sizes") and params["dtype"] == torch.bfloat16
    return (params.get("vendor") or params.get("record") in VENDOR_SIZED) and not is_kept
