"""Example calls of the grouped matmul, for `hmops check`, the compile checks and the shared suites."""

from dataclasses import replace

from torch import Tensor

import hmops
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
)
