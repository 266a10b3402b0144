"""The code that runs on the chip. It imports triton alone, so a compiler can load it where torch is not installed.

Three habits keep it off Ascend's scalar unit: memory is touched only in rectangles with a unit inner stride, vectors
are compared only as floats, and an index selects only whole rows. Capitals are compile-time constants. Other parameters
have no annotations, because triton would read them as types to convert to.

Under vmap an array has an axis of samples in front. It is contiguous, unless it comes with a `sample_stride`.
"""
