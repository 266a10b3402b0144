import torch

HALVES = (torch.float16, torch.bfloat16)
POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64, 128)
FLOATS = (*HALVES, torch.float32)


class Refused(RuntimeError):
    """Stands for CANN's ACLNN_ERR_PARAM_INVALID."""


def require(condition, what):
    if not condition:
        raise Refused(f"the vendor requires {what}")


def expect(name, tensor, shape, *dtypes):
    """None is an optional operand that was left out."""
    if tensor is not None:
        require(tensor.shape == tuple(shape), f"{name} of shape {list(shape)}, not {list(tensor.shape)}")
        require(tensor.dtype in dtypes, f"{name} in {dtypes}, not {tensor.dtype}")
        require(tensor.numel() > 0 and tensor.is_contiguous(), f"{name} contiguous and not empty")


def unwritten(shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype)


class Family:
    """Its methods named npu_* stand for torch_npu's ops, and those in OPS for cann_ops_transformer's."""

    OPS = ()

    def __init__(self, chip):
        self.chip = chip
