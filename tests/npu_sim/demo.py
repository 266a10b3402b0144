"""`make demo-npu-sim`: the demo in bfloat16 on a simulated A2, whose losses must follow those of the CPU's kernels."""

import io
import os
import re
from contextlib import redirect_stdout
from unittest import mock

from hmops.cli import main
from hmops.demo import training
from tests.npu_sim.stack import simulated

STEPS = 4
# A wrong sign in one backward kernel moves the language loss by 0.0035 in one step, so these must be tight.
TOLERANCES = {"language loss": 0.002, "indexer loss": 0.0005, "gradient norm": 0.025}
# Rounding also flips selections: on the CPU, noise below bfloat16's last place spreads this loss over 0.0007.
TOLERANCES["sparse stage's indexer loss"] = 0.0015
TRANSFERS = ("hmops/nn/_base.py", "hmops/demo/training.py")  # the model and each batch go up, and each loss comes down


def run_demo(device, steps):
    """What it prints. Inductor is left out on the CPU too, so that only the device differs."""
    with (
        redirect_stdout(printed := io.StringIO()),
        mock.patch.dict(os.environ, CXX="no-such-compiler"),
        mock.patch.object(training, "BATCH", 4),  # the interpreter takes the sparse ops a query at a time
    ):
        assert main(["demo", "--device", device, "--dtype", "bfloat16", "--steps", str(steps)]) == 0
    return printed.getvalue()


def figures(printed):
    """Each step's language loss, the indexer's losses, and the per-sample gradient norms."""
    rows = re.findall(r"^ *\d+/\d+ +(\S+) +(\S+) +\S+ +(\S+)", printed, re.MULTILINE)
    return {
        "language loss": [float(loss) for loss, _, _ in rows],
        "indexer loss": [float(loss) for _, loss, stage in rows if stage == "warm-up"],
        "sparse stage's indexer loss": [float(loss) for _, loss, stage in rows if stage == "sparse"],
        "gradient norm": [float(norm) for norm in re.findall(r"^ +(\S+)  ['\"]", printed, re.MULTILINE)],
    }


def assert_follows(on_npu, on_cpu):
    for (name, found), expected in zip(figures(on_npu).items(), figures(on_cpu).values(), strict=True):
        gaps = [abs(a - b) for a, b in zip(found, expected, strict=True)]
        assert all(gap <= TOLERANCES[name] for gap in gaps), f"the {name} is {found}, but {expected} on the CPU"
        print(f"The {name} is within {max(gaps):.4f} of the CPU's.")


if __name__ == "__main__":
    print(f"Training for {STEPS} steps on a simulated NPU, and then on the CPU ...", flush=True)
    with simulated("A2", may_sync=TRANSFERS):
        print(on_npu := run_demo("npu", STEPS))
    served = dict(re.findall(r"^  (\w+) +([a-z, ]+)$", on_npu, re.MULTILINE))
    assert set(", ".join(served.values()).split(", ")) == {"cann", "triton"}, served
    assert_follows(on_npu, run_demo("cpu", STEPS))
