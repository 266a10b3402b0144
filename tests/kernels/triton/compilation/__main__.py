"""Compile every Triton kernel for the named chips, with the launch configurations that the library would choose."""

import argparse
import itertools
import json
import re
import sys
from collections import defaultdict
from pathlib import Path

import torch

from hmops.kernels.triton.chips import USUAL_TOKENS
from hmops.testing._catalogue import MODEL_SIZED, RECORDS
from tests.kernels.triton.compilation.check import CHIPS, compile_all, fault, for_other_chips, idleness, library_kernels
from tests.kernels.triton.compilation.record import describe, on_every_path

COUNTS = ("retries", "scalar_loads", "scalar_loops", "crashes", "spilled", "slow_products", "without_wgmma")
# bfloat16 comes first, so that a launch which it shares with another dtype is judged as its own.
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
CASES = [*((record, USUAL_TOKENS) for record in MODEL_SIZED), *((record, 7) for record in RECORDS)]


def survey(chip, only):
    """Each distinct launch with the first label that leads to it, and the faults of the grids."""
    launches, faults = {}, {}
    for dtype, (record, tokens) in itertools.product(DTYPES, CASES):
        for submission in on_every_path(record, DTYPES[dtype], CHIPS[chip], tokens):
            launch = describe(submission.kernel, submission.arguments)
            label = f"{json.loads(launch)['kernel']} {record.name} {dtype}"
            if re.search(only, label):
                launches.setdefault(launch, label)
                if reason := idleness(submission, chip):
                    faults[label] = f"{label}: {reason}"
    return launches, list(faults.values())


def first_of_each_kernel(launches):
    """The launches of the first case that reaches each kernel, in bfloat16 and in float32."""
    first = {}
    for label in launches.values():
        kernel, _, dtype = label.split()
        if dtype != "float16":
            first.setdefault((kernel, dtype), label)
    return {launch: label for launch, label in launches.items() if label in first.values()}


def figures(report):
    return report.get("peak", {}) | {name: report[name] for name in COUNTS if name in report}


def print_table(chip, rows):
    """`rows` maps a label to its reports. Each figure is the largest among them."""
    names = {name for reports in rows.values() for report in reports for name in figures(report)}
    names = sorted(names, key=lambda name: (name in COUNTS, name))
    width = max(map(len, [chip, *rows]))
    print(f"\n{chip:{width}}  launches", *(f"{name:>12}" for name in names))
    for label, reports in sorted(rows.items()):
        largest = (max(figures(report).get(name, 0) for report in reports) for name in names)
        print(f"{label:{width}}  {len(reports):8}", *(f"{value:12}" for value in largest), flush=True)


def judge(launches, chip, triton, arguments):
    """Compiles the launches, prints their figures, and gives their faults."""
    rows, faults, title = defaultdict(list), [], f"{chip} {Path(triton).name}" if triton else chip
    for launch, report in compile_all(launches, chip, arguments.jobs, triton).items():
        label = launches[launch]
        rows[label if arguments.each else label.split()[0]].append(report)
        is_a_sum = json.loads(launch)["constants"].get("RUN")  # a product with one row is bound by memory
        if reason := fault(report, chip, None if is_a_sum else DTYPES[label.split()[2]]):
            tiles = {name: value for name, value in json.loads(launch)["constants"].items() if name.isupper()}
            faults.append(f"{title} {label} {tiles}: {reason}")
    print_table(title, rows)
    return faults


def check(chip, arguments):
    launches, faults = survey(chip, arguments.only)
    if arguments.quick:
        launches = first_of_each_kernel(launches)
    if not launches:
        faults.append(f"nothing matches {arguments.only!r}")
    for triton in arguments.triton or [None]:
        faults += judge(launches, chip, triton, arguments)
    if not arguments.only:
        reached = {label.split()[0] for label in launches.values()} | for_other_chips(chip)
        faults += [f"{kernel}: no case launches it" for kernel in sorted(library_kernels() - reached)]
    print(*(f"FAILED {fault}" for fault in faults), f"{len(launches)} launches, {len(faults)} faults", sep="\n")
    return not faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chips", nargs="+", choices=CHIPS)
    parser.add_argument("--only", default="", help="a regular expression to find in 'module.kernel case dtype'")
    parser.add_argument("--quick", action="store_true", help="only the first case that reaches each kernel")
    parser.add_argument("--each", action="store_true", help="a row for each case and dtype, not one for each kernel")
    parser.add_argument("--triton", action="append", help="a folder with a triton for CUDA, in place of the installed")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    passed = [check(chip, arguments) for chip in arguments.chips]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
