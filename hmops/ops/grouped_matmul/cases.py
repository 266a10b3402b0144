"""Example calls of the grouped matmul, for `hmops check`, the compile checks and the shared suites."""

from dataclasses import replace

import torch
from torch import Tensor

import hmops
from hmops.reference.packed import FP4_BLOCK
from hmops.testing._records import Draw, Record


def experts(name: str, groups: int, depth: int, columns: int, bias: bool = False, transposed: bool = False) -> Record:
    """One group is empty, and the last row in none. Models keep their weights `transposed`."""

    def operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
        x = draw(tokens, depth)
        weight = draw(groups, columns, depth, scale=0.1).mT if transposed else draw(groups, depth, columns)
        return x, weight, *([draw(groups, columns, wide=True)] if bias else []), draw.ends(groups, tokens)

    def call(x: Tensor, weight: Tensor, *others: Tensor) -> tuple[Tensor]:
        return (hmops.grouped_matmul(x, weight, others[0] if bias else None, others[-1]),)

    return Record(name, call, operands, 2 + bias, follows_autocast=True)


def packed_bits(draw: Draw, shape: tuple[int, int, int], block: tuple[int, int], e8m0: bool) -> tuple[Tensor, Tensor]:
    """The codes and scales of a [G, N, K] weight, in FP4 if the block is that format's. No check casts integers."""
    groups, outputs, inputs = shape
    if block == FP4_BLOCK:
        codes = draw.integers(256, groups, outputs, inputs // 2)
    else:  # from 0 to 7.5, of either sign
        codes = draw.integers(0x50, *shape) + 0x80 * draw.integers(2, *shape)
    blocks = groups, -(-outputs // block[0]), -(-inputs // block[1])
    exponents = 121 + draw.integers(3, *blocks)
    return codes.byte(), exponents.byte() if e8m0 else (exponents * 2**23 + draw.integers(2**23, *blocks)).int()


def packed_experts(
    name: str, groups: int, depth: int, columns: int, block: tuple[int, int], bias: bool = False, e8m0: bool = True
) -> Record:
    def operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
        bits = packed_bits(draw, (groups, columns, depth), block, e8m0)
        shifts = [draw(groups, columns, wide=True)] if bias else []
        return draw(tokens, depth), *shifts, *bits, draw.ends(groups, tokens)

    def call(x: Tensor, *others: Tensor) -> tuple[Tensor]:
        codes, scales, ends = others[-3:]
        codes = codes if block == FP4_BLOCK else codes.view(torch.float8_e4m3fn)
        weight = hmops.PackedWeight(codes, scales.view(torch.float8_e8m0fnu if e8m0 else torch.float32), block)
        return (hmops.grouped_matmul(x, weight, others[0] if bias else None, ends),)

    return Record(name, call, operands, 1 + bias, follows_autocast=True)


def _transposed_fp4(x: Tensor, codes: Tensor, scales: Tensor, ends: Tensor) -> tuple[Tensor]:
    return (hmops.primitives.grouped_matmul_packed_transposed(x, codes, scales, "e2m1", FP4_BLOCK, ends, 0),)


def with_int32_sizes(record: Record) -> Record:
    """The other kind of list, in the other dtype, for a record with a bias."""

    def call(x: Tensor, weight: Tensor, bias: Tensor, ends: Tensor) -> tuple[Tensor]:
        return (hmops.grouped_matmul(x, weight, bias, ends.diff(prepend=ends.new_zeros(1)).int(), 0, 1),)

    return replace(record, call=call)


def into_main_grad(name: str, groups: int, rows: int, columns: int) -> Record:
    def operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
        ends = draw.ends(groups, tokens)
        sizes = ends.diff(prepend=ends.new_zeros(1))
        return draw(groups, rows, columns, wide=True), draw(tokens, rows), draw(tokens, columns), sizes

    def call(main_grad: Tensor, x: Tensor, d_y: Tensor, sizes: Tensor) -> tuple[Tensor]:
        total = main_grad.detach().clone()
        hmops.primitives.grouped_matmul_accumulate_(total, x.detach().mT, d_y.detach(), sizes, 1)
        return (total,)

    return Record(name, call, operands, 0)


ODD = (
    experts("grouped_matmul", 4, 6, 5, bias=True),
    Record(
        "grouped_matmul-type2",
        lambda x, weight, sizes: (hmops.grouped_matmul(x, weight, None, sizes, 2, 1),),
        lambda draw, tokens: (draw(6, tokens), draw(tokens, 5), draw.ends(5, tokens).diff()),
        2,
        follows_autocast=True,
    ),
    packed_experts("grouped_matmul-fp8", 4, 40, 5, (2, 32), bias=True, e8m0=False),
    Record(
        "grouped_matmul-fp4-transposed",
        _transposed_fp4,
        lambda draw, tokens: (draw(tokens, 5), *packed_bits(draw, (4, 5, 96), FP4_BLOCK, True), draw.ends(4, tokens)),
        1,
    ),
)
VENDOR = (
    experts("grouped_matmul-transposed", 4, 256, 128, transposed=True),
    into_main_grad("grouped_matmul-main_grad", 4, 64, 32),
)
MODEL = (
    experts("grouped_matmul-4096x2048", 32, 4096, 2048),
    experts("grouped_matmul-4096x2048-transposed", 32, 4096, 2048, transposed=True),
    with_int32_sizes(experts("grouped_matmul-4096x2048-bias", 32, 4096, 2048, bias=True)),
    into_main_grad("grouped_matmul-4096x2048-main_grad", 32, 2048, 4096),
    packed_experts("grouped_matmul-7168x4096-fp8", 32, 7168, 4096, (128, 128), e8m0=False),
    packed_experts("grouped_matmul-4096x4096-fp8-32x32", 32, 4096, 4096, (32, 32)),
    packed_experts("grouped_matmul-4096x4160-fp8-32x128", 32, 4096, 4160, (32, 128), e8m0=False),
    packed_experts("grouped_matmul-4096x4096-fp4", 32, 4096, 4096, FP4_BLOCK),
    packed_experts("grouped_matmul-2048x4096-fp4-bias", 32, 2048, 4096, FP4_BLOCK, bias=True, e8m0=False),
)
