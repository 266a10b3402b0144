"""What tiles are computed from: a chip's cores and on-chip memories."""

import functools
from dataclasses import dataclass, replace

import torch

KIB = 1024


@dataclass(frozen=True)
class Chip:
    """The sizes are bytes for one program. On a GPU, registers stand for the first two and shared memory for the last."""

    vector_programs: int
    matrix_programs: int
    vector_bytes: int  # Ascend's unified buffer
    accumulator_bytes: int  # L0C
    operand_bytes: int  # L1

    def vector_elements(self, bytes_each: int) -> int:
        """The largest tile for a kernel that needs `bytes_each` for an element, temporaries and double buffers included."""
        return floor_power(self.vector_bytes // bytes_each)


def ascend(cube_cores: int) -> Chip:
    """A2 and A3 have the same memories. The 950's are no smaller."""
    return Chip(2 * cube_cores, cube_cores, 192 * KIB, 128 * KIB, 512 * KIB)


def gpu(multiprocessors: int, shared_bytes: int) -> Chip:
    """Four warps a program, and several programs on each multiprocessor to hide the latency of memory."""
    return Chip(8 * multiprocessors, 2 * multiprocessors, 192 * KIB, 64 * KIB, min(shared_bytes, 96 * KIB))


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


def cover(count: int, least: int = 8) -> int:
    """The power of two that holds `count`. Ascend pads a tile's last axis to 8 floats anyway."""
    return max(least, 1 << (count - 1).bit_length())


def fit(count: int, most: int) -> int:
    """A matrix tile's side for an axis of `count`. The matrix units work in sixteens."""
    return max(16, min(cover(count), most))


def tile_count(count: int, tile: int) -> int:
    return -(-count // tile)
