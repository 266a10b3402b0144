"""What tiles are computed from: a chip's cores and on-chip memories."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from hmops.kernels.triton import schedules
from hmops.kernels.triton.schedules import Schedules

KIB = 1024
USUAL_TOKENS = 4096  # tiles are chosen for this count, whatever the real one, so that one binary serves them all


@dataclass(frozen=True)
class Chip:
    """Sizes are for one program. A GPU has registers for the first two, and shared memory for the last."""

    vector_programs: int
    matrix_programs: int
    vector_bytes: int  # Ascend's unified buffer
    accumulator_bytes: int  # L0C
    operand_bytes: int  # L1
    result_bytes: int  # of a product's tile that is stored at once
    narrow_depth: int  # the most terms that one product of 16-bit tiles should sum
    low_depth: int  # the same over tokens, into a tile of at most 64 rows
    wide_depth: int  # the most in float32
    wide_area: int  # the most results of one float32 product
    least_rows: int  # of a product that the fastest matrix instruction takes
    cores: int  # cube cores, or multiprocessors
    sorts_integers: bool  # Ascend sorts only floats on its cores, and integers on its slow AI CPU
    # In a kernel that also uses the cube, both of Ascend's vector cores would run an atomic on gathered rows.
    adds_beside_products: bool
    options: Mapping[str, int]  # for the compiler, unless a kernel's schedule has its own
    schedules: Schedules
    fused_dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)  # float32 heads would not fit

    def vector_elements(self, bytes_each: int) -> int:
        """The largest tile if an element needs `bytes_each`, with temporaries and double buffers."""
        return floor_power(self.vector_bytes // bytes_each)

    def depth(self, dtype: torch.dtype) -> int:
        return self.wide_depth if dtype == torch.float32 else self.narrow_depth

    def widest(self, is_wide: bool) -> int:
        """The most columns of a product's tile."""
        area = self.wide_area if is_wide else self.accumulator_bytes // 4
        return area // square_side(area)

    def needs_transposing(self, rows: int, columns: int) -> bool:
        """Whether only the transposed product is tall enough for the fastest matrix instruction."""
        return rows < self.least_rows <= columns

    def parts_to_fill(self, tiles: int) -> int:
        """How many parts to cut each tile's sum into, so that every core has work."""
        return max(1, 2 * self.cores // tiles)


def ascend(cube_cores: int) -> Chip:
    """A2 and A3 have the same memories. The 950's are no smaller."""
    return Chip(
        vector_programs=2 * cube_cores,
        matrix_programs=cube_cores,
        vector_bytes=192 * KIB,
        accumulator_bytes=128 * KIB,
        operand_bytes=512 * KIB,
        result_bytes=128 * KIB,
        narrow_depth=256,
        low_depth=256,
        wide_depth=256,
        wide_area=128 * 256,
        least_rows=16,
        cores=cube_cores,
        sorts_integers=False,
        adds_beside_products=False,
        # Double buffering stays on chip. Between the cube and vector cores it is the work of cv-pipelining, a pass that
        # reads freed memory in ascendnpu-ir 1.2.0. With less to do, it seldom crashes.
        options={"limit_auto_multi_buffer_only_for_local_buffer": True},
        schedules=schedules.ASCEND,
    )


def gpu(multiprocessors: int, shared_bytes: int, architecture: str = "sm_90") -> Chip:
    """Several programs on each multiprocessor to hide the latency of memory."""
    from_registers = architecture not in ("sm_90", "sm_100")  # where a product's operands come from, so deep ones spill
    return Chip(
        vector_programs=4 * multiprocessors,
        matrix_programs=2 * multiprocessors,
        vector_bytes=192 * KIB,
        accumulator_bytes=64 * KIB,
        operand_bytes=min(shared_bytes, (48 if from_registers else 96) * KIB),
        result_bytes=(32 if architecture == "sm_100" else 64) * KIB,  # more, out of tensor memory, spills registers
        narrow_depth=32 if from_registers else 64,
        low_depth=32,  # deeper, it spills registers
        # Exact float32 products do not use the tensor cores, and hold their operands' whole depth in registers.
        wide_depth=16,
        wide_area=64 * 64,
        least_rows=64 if architecture == "sm_90" else 16,  # wgmma
        cores=multiprocessors,
        sorts_integers=True,
        adds_beside_products=True,
        # Left to choose its own limit, ptxas spills a few registers to fit one more program.
        options={"num_warps": 8, "num_stages": 2, "enable_fp_fusion": True, "maxnreg": 255},
        schedules=schedules.of_gpu(architecture),
    )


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
    major, minor = torch.cuda.get_device_capability(device)
    return gpu(properties["multiprocessor_count"], properties["max_shared_mem"], f"sm_{major}{minor}")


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
