"""One rank's files. A call's tensors are written before its manifest line, so a kill leaves no line without them."""

import json
import operator
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hmops._version import __version__
from hmops.diagnostics import _extras
from hmops.diagnostics._format import FORMAT, MANIFEST, VERSION, compact, tensor_file

_LAST_LINE_BYTES = 32


class Writer:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder
        self._room = max_bytes - _LAST_LINE_BYTES
        self._manifest_bytes = 0

    def begin(self, rank: int, settings: dict[str, Any]) -> None:
        versions = {"hmops": __version__, "torch": str(torch.__version__)}
        self._append(_line({"format": FORMAT, "version": VERSION, "rank": rank, **versions, "settings": settings}))

    def add(self, entry: dict[str, Any], tensors: Mapping[str, Tensor]) -> bool:
        """False, with nothing written, if the budget has no room for the call."""
        tensors = {key: compact(tensor) for key, tensor in tensors.items()}
        if sum(tensor.nbytes for tensor in tensors.values()) > self._room:  # known before anything is copied
            return False
        copies = {key: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, t in tensors.items()}
        data = _extras.safetensors().save(copies)
        line = _line(entry | {"crc32": zlib.crc32(data)})
        if len(data) + len(line) > self._room:
            return False
        path = self._folder / tensor_file(entry["index"])
        try:
            path.write_bytes(data)
            self._append(line)
        except OSError:
            with suppress(OSError):  # give a full disk its space back
                path.unlink()
            raise
        self._room -= len(data)
        return True

    def end(self, ending: str) -> None:
        if self._manifest_bytes:
            self._append(_line({"end": ending}))

    def _append(self, line: bytes) -> None:
        with open(self._folder / MANIFEST, "ab") as manifest:
            manifest.truncate(self._manifest_bytes)  # a failed write may have left half a line
            manifest.write(line)
        self._manifest_bytes += len(line)
        self._room -= len(line)


def _line(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry, allow_nan=False, default=operator.index).encode() + b"\n"  # NumPy's integers too
