import os
from functools import partial

from hmops.kernels.cpu import extension
from tests.backends.target import Target
from tests.kernels.cpu.emulated import served_by

TARGETS = [Target(f"cpu-{isa}", "cpu", setup=partial(extension.using, isa)) for isa in extension.supported_isas()]
if not TARGETS:
    TARGETS.append(Target("cpu", "cpu"))  # it fails rather than skips, since every checkout can compile these kernels
if command := os.environ.get("HMOPS_TEST_KERNEL_SERVER"):
    TARGETS.append(Target("cpu-emulated", "cpu", setup=partial(served_by, command)))
