"""`hmops check`: every available backend against the float64 reference, as a Markdown table for a bug report."""

import argparse
from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch

from hmops.cli import UsageError, add_import_argument, info, markdown
from hmops.core.dispatch import backends
from hmops.core.dispatch.choice import NO_KERNEL
from hmops.demo.compiling import compare_with_eager, why_no_inductor
from hmops.testing import Comparison, compare_backends
from hmops.testing._catalogue import RECORDS, VENDOR_SIZED, Record, example_records

TOKENS = 19
_OWN_BACKENDS = {*backends.BUILT_IN, backends.REFERENCE, backends.AUTO}
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("patterns", nargs="*", metavar="CALL", help="names or patterns with a * (default: every call)")
    add_import_argument(parser)
    parser.add_argument("--device", choices=info.DEVICE_TYPES, help="by default the first of these that is present")
    summary = "also compile a small step, with and without graphs (default: on an NPU or GPU, if no CALL is given)"
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help=summary)
    summary = "skip the repeats with strided cotangents and frozen inputs, which take most of the time"
    parser.add_argument("--no-variants", dest="variants", action="store_false", help=summary)


def run(args: argparse.Namespace) -> int:
    device_type = args.device or next(name for name in info.DEVICE_TYPES if not info.absence(name))
    if reason := info.absence(device_type):
        raise UsageError(f"--device {device_type}: {reason.splitlines()[0]}")
    device, records = torch.device(device_type), _records(args.patterns or ["*"])
    print(markdown.code_block(*info.software(), *info.hardware(device)), end="\n\n")

    names = _backends_to_check(device)
    report = _Report(max(len(record.name) for record in records))
    report.begin()
    for record in records:
        columns = [_compare(record, dtype, device, names, variants=False) for dtype in _DTYPES.values()]
        for row in zip(*columns, strict=True):
            comparisons = _with_variants(record, device, row) if args.variants else row
            is_users = comparisons[0].backend not in _OWN_BACKENDS
            if not (
                is_users and all(NO_KERNEL in (found.declined or "") and not found.deviations for found in comparisons)
            ):
                report.add(record, comparisons)
    is_whole_device_check = device_type != "cpu" and not args.patterns
    if is_whole_device_check if args.compile is None else args.compile:
        _check_compiling(device, report)
    report.end()
    if names == [backends.REFERENCE]:
        print(f"No kernel was checked: only the reference is available on {device_type}.")
    return 1 if report.failures else 0


def _records(patterns: Sequence[str]) -> list[Record]:
    records = sorted((*RECORDS, *VENDOR_SIZED, *example_records()), key=lambda record: record.name)
    for pattern in patterns:
        if not any(fnmatchcase(record.name, pattern) for record in records):
            raise UsageError(f"{pattern!r} matches none of {', '.join(record.name for record in records)}")
    return [record for record in records if any(fnmatchcase(record.name, pattern) for pattern in patterns)]


def _backends_to_check(device: torch.device) -> list[str]:
    available = [name for name, reason in info.backend_states(device).items() if reason is None]
    added = sorted(backends.known_names - _OWN_BACKENDS)
    mixes_backends = added or len(set(available) & set(backends.ORDER[device.type])) > 1
    return [*added, *available, *[backends.AUTO] * bool(mixes_backends)]


def _with_variants(record: Record, device: torch.device, row: Sequence[Comparison]) -> Sequence[Comparison]:
    """What the variants find seldom depends on the dtype, so a backend meets them in the first that agrees."""
    for column, (dtype, found) in enumerate(zip(_DTYPES.values(), row, strict=True)):
        if found.backend not in (backends.REFERENCE, backends.AUTO) and found.declined is None and not found.failed:
            return *row[:column], *_compare(record, dtype, device, [found.backend], variants=True), *row[column + 1 :]
    return row


def _compare(
    record: Record, dtype: torch.dtype, device: torch.device, names: Sequence[str], variants: bool
) -> list[Comparison]:
    try:
        operands = record.args(dtype, device, TOKENS)
        for operand in operands[: record.differentiable]:
            operand.requires_grad_()
        return compare_backends(record.call, operands, backends=names, variants=variants)
    except Exception as error:  # after a kernel's fault, a device may refuse even to make the operands
        return [Comparison(name, exception=error) for name in names]


def _check_compiling(device: torch.device, report: "_Report") -> None:
    print("\nA small training step under torch.compile, against eager code:\n", flush=True)
    obstacle = why_no_inductor(device)
    for mode in ("default", "reduce-overhead"):
        label = f'mode="{mode}"'
        if obstacle:
            report.declined += 1
            print(f"- {label}: declined, {markdown.code(obstacle)}")
            continue
        try:
            fault, replayed, calls = compare_with_eager(device, mode)
            verdict = "WRONG" if fault else f"agrees, with {replayed} of its {calls} calls replayed from graphs"
        except Exception as error:  # a compiler, its tools and the driver each have types of their own
            fault, verdict = f"raised {type(error).__name__}: {error}", "ERROR"
        if fault:
            report.failures.append(f"the step with {label}: {fault}")
        else:
            report.agreed += 1
        print(f"- {label}: {verdict}", flush=True)


class _Report:
    """Rows are printed as they come, so that a kernel that ends the process leaves the earlier ones."""

    def __init__(self, name_width: int) -> None:
        self.widths = name_width, 9, *[22] * len(_DTYPES)
        self.failures: list[str] = []
        self.reasons: dict[str, int] = {}
        self.agreed = self.declined = 0

    def begin(self) -> None:
        print("Each cell is the share of the tolerance that is used, forward / backward.\n")
        self._print_row("call", "backend", *_DTYPES)
        self._print_row(*("-" * width for width in self.widths))

    def add(self, record: Record, comparisons: Sequence[Comparison]) -> None:
        for dtype, comparison in zip(_DTYPES, comparisons, strict=True):
            if comparison.failed:
                self.failures.append(f"{record.name} in {dtype}: {comparison}")
            elif comparison.declined is not None:
                self.declined += 1
            else:
                self.agreed += 1
        self._print_row(record.name, comparisons[0].backend, *(self._cell(record, found) for found in comparisons))

    def end(self) -> None:
        if self.reasons:
            lines = (f"{number}. {markdown.code(reason)}" for reason, number in self.reasons.items())
            print("\nDeclined:\n", *lines, sep="\n")
        if self.failures:
            print("\nFailed:\n", *(f"- {markdown.code(failure)}" for failure in self.failures), sep="\n")
        print(f"\n{self.agreed} agreed, {self.declined} declined, {len(self.failures)} failed.")

    def _cell(self, record: Record, comparison: Comparison) -> str:
        if comparison.exception is not None:
            return "ERROR"
        parts = []
        for backward in (False, True) if record.differentiable else (False,):
            if ratios := [found.ratio for found in comparison.deviations if found.is_gradient == backward]:
                parts.append(f"{max(ratios):.0%}" if max(ratios) <= 1 else "WRONG")
        if comparison.declined is not None:
            reason = comparison.declined.replace(f"the forced backend {comparison.backend!r}", comparison.backend)
            parts.append(f"declined ({self.reasons.setdefault(reason, len(self.reasons) + 1)})")
        return " / ".join(parts)

    def _print_row(self, *cells: str) -> None:
        print("|", " | ".join(map(str.ljust, map(markdown.cell, cells), self.widths)), "|", flush=True)
