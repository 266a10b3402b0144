"""What tiles are computed from: a chip's cores and on-chip memories."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

KIB = 1024


@dataclass(frozen=True)
class Chip:
    """Sizes are for one program. A GPU has registers for the first two, and shared memory for the last."""

    vector_programs: int
    matrix_programs: int
    vector_bytes: int  # Ascend's unified buffer
    accumulator_bytes: int  # L0C
    operand_bytes: int  # L1
    wide_depth: int  # the most terms that one float32 matrix product should sum
    options: Mapping[str, int]  # for the compiler

    def vector_elements(self, bytes_each: int) -> int:
        """The largest tile if an element needs `bytes_each`, with temporaries and double buffers."""
        return floor_power(self.vector_bytes // bytes_each)


def ascend(cube_cores: int) -> Chip:
    """A2 and A3 have the same memories. The 950's are no smaller."""
    # Double buffering stays on chip. Between the cube and vector cores it is the work of cv-pipelining, a pass that
    # reads freed memory in ascendnpu-ir 1.2.0. With less to do, it seldom crashes.
    options = {"limit_auto_multi_buffer_only_for_local_buffer": True}
    return Chip(2 * cube_cores, cube_cores, 192 * KIB, 128 * KIB, 512 * KIB, 256, options)


def gpu(multiprocessors: int, shared_bytes: int) -> Chip:
    """Several programs on each multiprocessor to hide the latency of memory."""
    options = {"num_warps": 8, "num_stages": 2, "enable_fp_fusion": True}
    # Exact float32 products do not use the tensor cores, and hold their operands' whole depth in registers.
    return Chip(4 * multiprocessors, 2 * multiprocessors, 192 * KIB, 64 * KIB, min(shared_bytes, 96 * KIB), 16, options)


# Ascend's tiles, and just enough programs that they have to share the work.
INTERPRETER = replace(ascend(1), matrix_programs=2)


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if device.type == "cpu":
        return INTERPRETER
    from triton.runtime import driver

    properties = driver.active.utils.get_device_properties(device.index)
    if device.type == "npu":
        return ascend(properties["num_aicore"])
    return gpu(properties["multiprocessor_count"], properties["max_shared_mem"])


def floor_power(count: int) -> int:
    return 1 << max(count, 1).bit_length() - 1


def square_side(area: int) -> int:
    return floor_power(math.isqrt(area))


def cover(count: int, least: int = 8) -> int:
    """The power of two that holds `count`. Ascend pads a tile's last axis to 8 floats anyway."""
    return max(least, 1 << (count - 1).bit_length())


def fit(count: int, most: int) -> int:
    """A matrix tile's side for an axis of `count`. The matrix units work in sixteens."""
    return max(16, min(cover(count), most))


def tile_count(count: int, tile: int) -> int:
    return -(-count // tile)
