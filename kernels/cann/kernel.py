"""What all the vendor's kernels declare alike."""

from functools import partial

from hmops.kernels.interface import Kernel

A2_AND_A3 = ("A2", "A3")
CAUSAL_FROM_THE_END = 3  # the mask that lets a document's last query see all of its keys

# The vendor promises nothing about the precision of its intermediate results.
VendorKernel = partial(Kernel, rounds_inside=True)
