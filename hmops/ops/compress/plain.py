"""The benchmark's baseline: plain PyTorch as a user would write it, for whole groups and no overlap."""

from torch import Tensor

from hmops.reference.precision import wide


def dsa_compress(kv: Tensor, gate: Tensor, position_bias: Tensor, _: None) -> tuple[Tensor]:
    values, gates = (wide(tensor).unflatten(1, (-1, len(position_bias))) for tensor in (kv, gate))
    return (((gates + position_bias).softmax(2) * values).sum(2).to(kv.dtype),)
