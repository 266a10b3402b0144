"""Sends the cpu backend's native calls to kernel_server.cpp, which an emulator of another processor can run.

A message is a length and that many bytes. A call is its name and then its arguments: None is an empty message, a number
is an int64 and a double, and a tensor is its layout and then its memory. The answer is each tensor's memory, and the
text of any ValueError.
"""

import ctypes
import functools
import shlex
import struct
import subprocess
from unittest import mock

import torch

from hmops.kernels.cpu import extension

DTYPES = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.int32,
    torch.int64,
    torch.bool,
    torch.uint8,
)  # as in DType
MAX_DIMS = 5


def served_by(command):
    """A context in which the program that `command` starts runs every kernel."""
    assert extension.load() is None
    names = [name for name, member in vars(extension.native).items() if callable(member)]
    return mock.patch.multiple(extension.native, **{name: functools.partial(_call, command, name) for name in names})


@functools.cache
def _server(command):
    return subprocess.Popen(shlex.split(command), stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _call(command, name, *args):
    server = _server(command)
    for arg in (name, *args):
        for message in _encode(arg):
            server.stdin.write(struct.pack("q", len(message)) + message)
    server.stdin.flush()
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    sent = [_memory(tensor) for tensor in tensors]
    for tensor, before in zip(tensors, sent, strict=True):
        if (after := _receive(server)) != before:
            ctypes.memmove(tensor.data_ptr(), after, len(after))
    if refusal := _receive(server):
        raise ValueError(refusal.decode())


def _receive(server):
    header = server.stdout.read(8)
    assert header, f"the kernel server ended with status {server.wait()}"
    return server.stdout.read(*struct.unpack("q", header))


def _encode(arg):
    if arg is None:
        return [b""]
    if isinstance(arg, str):
        return [arg.encode()]
    if not isinstance(arg, torch.Tensor):
        return [struct.pack("qd", 0 if isinstance(arg, float) else arg, arg)]
    unused = [0] * (MAX_DIMS - arg.ndim)
    layout = DTYPES.index(arg.dtype), arg.ndim, *arg.shape, *unused, *arg.stride(), *unused
    return [struct.pack(f"{len(layout)}q", *layout), _memory(arg)]


def _memory(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return ctypes.string_at(tensor.data_ptr(), (last + 1) * tensor.itemsize) if tensor.numel() else b""
