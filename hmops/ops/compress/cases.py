"""Example calls of the compressor, for `hmops check`, the compile checks and the shared suites."""

from torch import Tensor

import hmops
from hmops.testing._records import Draw, Record


def compress(name: str, ratio: int, width: int, overlap: bool) -> Record:
    channels = width * (1 + overlap)

    def operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
        bias = draw(ratio, channels, wide=True)
        return draw(1, tokens, channels), draw(1, tokens, channels), bias, draw.ends(3, tokens)

    return Record(
        name, lambda kv, gate, bias, ends: hmops.dsa_compress(kv, gate, bias, ends, overlap=overlap), operands, 3
    )


ODD = (compress("dsa_compress", 2, 5, overlap=True),)
MODEL = compress("dsa_compress-4x512", 4, 512, overlap=True), compress("dsa_compress-128x512", 128, 512, overlap=False)
