"""Count launches and memory traffic at model sizes, and fail where a count is higher than counts.json has it."""

import argparse
import json
import re
import sys
from pathlib import Path

from tests.kernels.triton.compilation.check import CHIPS
from tests.kernels.triton.traffic.cases import cases
from tests.kernels.triton.traffic.meter import Counts, count

RECORD = Path(__file__).with_name("counts.json")
COUNTED = {"H100": CHIPS["sm_90"], "A2": CHIPS["Ascend910B2"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression to find in 'chip/case'")
    parser.add_argument("--write", action="store_true", help="record these counts as the ones to hold")
    arguments = parser.parse_args()
    recorded = {name: Counts(*counts) for name, counts in json.loads(RECORD.read_text()).items()}
    calls = {f"{key}/{name}": (call, chip) for key, chip in COUNTED.items() for name, call in cases()}
    found = {name: count(*call) for name, call in calls.items() if re.search(arguments.only, name)}
    print(f"{'counted, not timed':28} launches  bytes over the least")
    faults = [] if found else [f"nothing matches {arguments.only!r}"]
    for name, counts in found.items():
        print(f"{name:28} {counts.launches:8}  {counts.bytes:20.2f}")
        held = counts if arguments.write else recorded.get(name)
        if held is None or counts.launches > held.launches or counts.bytes > held.bytes:
            faults.append(f"{name} has {counts}, and {RECORD.name} has {held}")
    if arguments.write:
        lines = (f'  "{name}": {list(counts)}' for name, counts in (recorded | found).items() if name in calls)
        RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(*(f"FAILED {fault}" for fault in faults), f"{len(found)} cases, {len(faults)} faults", sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
