"""`hmops bench`."""

import argparse
import dataclasses
import importlib.util
import json
import os
import platform
import sys
from pathlib import Path

import torch

import hmops
from hmops.bench import report
from hmops.bench.suites import Setting, select, suites
from hmops.cli import UsageError, add_import_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_import_argument(parser)
    known = ", ".join(suites())
    parser.add_argument("names", nargs="*", metavar="SUITE[.CASE]", help=f"all, or some of {known} (default: speed)")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or npu, with an optional :index (default: cpu)")
    parser.add_argument("--rounds", type=int, default=7, help="samples of each contender (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw them, as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    # Huge pages for every contender: without them page faults more than double some baselines' time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        selected = list(select(args.names or ["speed"]))
    except ValueError as error:
        raise UsageError(error) from None
    _check_options(args)
    setting = Setting(_device(args.device), args.rounds)
    machine = _describe(setting.device)
    print(machine)
    rows = []
    for number, (suite, case) in enumerate(selected, 1):
        print(f"[{number}/{len(selected)}] {suite}.{case}", file=sys.stderr, flush=True)
        result = suites()[suite].cases[case](setting)
        if result is None:
            print("  cannot be measured here", file=sys.stderr)
        else:
            verdict = suites()[suite].verdict(result)
            rows.append({"suite": suite, "case": case, "verdict": verdict, **dataclasses.asdict(result)})
    print(report.table(rows))
    if args.json:
        args.json.write_text(json.dumps({"machine": machine, "rounds": args.rounds, "results": rows}, indent=1) + "\n")
    if args.chart:
        report.chart(rows, machine, args.chart)
    return int(any(row["verdict"] == "WRONG" for row in rows))


def _check_options(args: argparse.Namespace) -> None:
    """Before the minutes of measuring, not after."""
    if args.rounds < 1:
        raise UsageError(f"--rounds is {args.rounds}, expected at least 1")
    for path in filter(None, (args.json, args.chart)):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise UsageError(f"cannot write {path}")
    if args.chart and args.chart.suffix not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--chart is {args.chart}, expected a .png, .svg or .pdf file")
    if args.chart and not importlib.util.find_spec("matplotlib"):
        raise UsageError("--chart needs matplotlib, which is the extra `plot`")


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise UsageError(f"torch {torch.__version__} finds no device {name!r}") from None


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        hardware = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    else:
        hardware = torch.get_device_module(device).get_device_name(device)
    return f"hmops {hmops.__version__}, torch {torch.__version__}, {hardware}"
