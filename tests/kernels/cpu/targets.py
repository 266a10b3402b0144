from functools import partial

from hmops.kernels.cpu import extension
from tests.backends.target import Target

# With no build the one target fails rather than skips, since every checkout can compile these kernels.
TARGETS = [
    Target(f"cpu-{isa}", "cpu", setup=partial(extension.using, isa)) for isa in extension.supported_isas()
] or [Target("cpu", "cpu")]
