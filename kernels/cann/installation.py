"""The versions that go together on an Ascend host, and what is wrong with this one. See docs/guides/ascend.md."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from hmops.kernels.cann import vendor
from hmops.kernels.cann.vendor import OPS_TRANSFORMER


class Release(NamedTuple):
    """One of Huawei's sets of versions. The first torch_npu is the one that we advise."""

    cann: str
    torch_npu: tuple[str, ...]
    triton_ascend: str
    newest_python: tuple[int, int]
    has_950: bool  # whether its triton-ascend compiles for that chip
    has_all_kernels: bool  # whether its torch_npu has every op of it that we bind


RELEASES = (
    Release(
        "9.2",
        ("2.10.0.post7", "2.9.0.post9", "2.11.0.post3", "2.12.0.post3", "2.13.0", "2.14.0"),
        "3.6.0",
        (3, 14),
        has_950=True,
        has_all_kernels=True,
    ),
    Release("9.1", ("2.10.0.post4", "2.9.0.post6", "2.11.0", "2.12.0"), "3.2.2", (3, 13), True, True),
    Release("9.0", ("2.9.0.post2", "2.10.0.post2"), "3.2.1", (3, 13), True, False),
    Release("8.5", ("2.9.0",), "3.2.0", (3, 11), False, False),
)


@dataclass(frozen=True)
class Stack:
    """What is installed. What is absent or cannot be read is None."""

    packages: Mapping[str, str | None]
    python: tuple[int, int]
    torch_has_cuda: bool = False
    cann: str | None = None
    chip: str | None = None
    triton_beneath: str | None = None  # from 3.2.1, triton-ascend asks for one triton, and writes over it
    interpreting: bool = False
    has_ops_transformer: bool = True
    has_ninja: bool = True


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def installed() -> Stack:
    packages = {name: version_of(name) for name in ("torch_npu", "triton", "triton-ascend", "pybind11", "numpy")}
    torch_npu = vendor.load(vendor.TORCH_NPU) if packages["torch_npu"] else "is absent"
    npu = None if isinstance(torch_npu, str) else torch_npu.npu
    requirements = importlib.metadata.requires("triton-ascend") if packages["triton-ascend"] else None
    beneath = re.search(r"\btriton *== *([\d.]+)", " ".join(requirements or ()))
    return Stack(
        packages | {"torch": torch.__version__},
        sys.version_info[:2],
        torch_has_cuda=torch.version.cuda is not None,
        cann=npu.utils.get_cann_version() or None if npu else None,
        chip=vendor.chip() if npu and npu.is_available() else None,
        triton_beneath=beneath[1] if beneath else None,
        interpreting=os.environ.get("TRITON_INTERPRET") == "1",
        has_ops_transformer=OPS_TRANSFORMER in sys.modules or bool(importlib.util.find_spec(OPS_TRANSFORMER)),
        has_ninja=bool(shutil.which("ninja")),
    )


def problems(stack: Stack) -> Iterator[str]:
    """Each says what to install. A machine with neither of Huawei's packages has none."""
    if torch_npu := stack.packages["torch_npu"]:
        yield from _of_torch(stack, torch_npu)
    if triton_ascend := stack.packages["triton-ascend"]:
        yield from _of_triton_ascend(stack, triton_ascend)
    if torch_npu:
        yield from _of_pairing(stack, torch_npu, triton_ascend)
    if _numbers(stack.cann) >= (9, 1):
        yield from _of_ops_transformer(stack)


def _of_torch(stack: Stack, torch_npu: str) -> Iterator[str]:
    found, needed = _numbers(stack.packages["torch"]), _numbers(torch_npu)
    remedy = f"install the CPU build of torch {_dotted(needed)}"
    if stack.torch_has_cuda:
        yield f"torch is a CUDA build, which torch_npu refuses: {remedy}"
    elif found != needed:
        yield f"torch_npu {torch_npu} is not built for torch {_dotted(found)}: {remedy}"


def _of_triton_ascend(stack: Stack, version: str) -> Iterator[str]:
    release = next((release for release in RELEASES if _numbers(release.triton_ascend) == _numbers(version)), None)
    if (triton := stack.packages["triton"]) not in (None, stack.triton_beneath):
        yield (
            f"triton {triton} and triton-ascend write over each other's files: "
            f"uninstall both, then install triton-ascend {version} with --no-deps"
        )
    if not stack.packages["pybind11"]:
        yield "triton-ascend cannot be imported without pybind11: install pybind11"
    if stack.interpreting and _numbers(version) < (3, 3) and _numbers(stack.packages["numpy"]) >= (2, 4):
        yield f"triton-ascend's interpreter fails on numpy {stack.packages['numpy']}: install 'numpy<2.4'"
    if release and stack.python > release.newest_python:
        yield f"triton-ascend {version} is not built for this Python: install Python {_dotted(release.newest_python)}"
    if release and stack.chip == "950" and not release.has_950:
        yield f"triton-ascend {version} cannot compile for the 950: install {_whole(RELEASES[0])}"


def _of_pairing(stack: Stack, torch_npu: str, triton_ascend: str | None) -> Iterator[str]:
    """CANN is the hardest part to change, so the rest should follow it. Where it cannot be read, torch_npu leads."""
    if stack.cann:
        leader = f"CANN {stack.cann}"
        matches = (release for release in RELEASES if _numbers(release.cann) == _numbers(stack.cann)[:2])
    else:
        leader = f"torch_npu {torch_npu}"
        matches = (release for release in RELEASES if _public(torch_npu) in release.torch_npu)
    if (release := next(matches, None)) is None:
        yield f"{leader} is in no set of versions that hmops knows: if a backend fails, install {_whole(RELEASES[0])}"
        return
    # Huawei lets a torch_npu run on another row's CANN. That costs nothing if it still has every op.
    if not any(_public(torch_npu) in row.torch_npu for row in RELEASES if row is release or row.has_all_kernels):
        yield f"torch_npu {torch_npu} is not known to go with {leader}: install {_torch_of(release)}"
    remedy = f"install triton-ascend {release.triton_ascend} with --no-deps"
    if triton_ascend is None:
        first = "uninstall triton, then " if stack.packages["triton"] else ""
        yield f"without triton-ascend some ops run on the slow reference: {first}{remedy}"
    elif _numbers(triton_ascend) != _numbers(release.triton_ascend):
        yield f"triton-ascend {triton_ascend} is not known to go with {leader}: {remedy}"


def _of_ops_transformer(stack: Stack) -> Iterator[str]:
    loss = "so mHC and the sparse stage miss Huawei's kernels"
    if not stack.has_ops_transformer:
        yield f"{OPS_TRANSFORMER} is not found, {loss}: install CANN's kernel package, and source its set_env.sh"
    elif not stack.has_ninja:
        yield f"{OPS_TRANSFORMER} cannot build without ninja, {loss}: install ninja, and put it on the PATH"


def _torch_of(release: Release) -> str:
    return f"torch_npu {release.torch_npu[0]} on the CPU build of torch {_dotted(_numbers(release.torch_npu[0]))}"


def _whole(release: Release) -> str:
    return f"CANN {release.cann}, triton-ascend {release.triton_ascend} and {_torch_of(release)}"


def _public(version: str) -> str:
    return version.partition("+")[0]


def _numbers(version: str | None) -> tuple[int, ...]:
    """(2, 9, 0) for 2.9.0.post2 and 2.9.0+cpu, and (8, 3) for 8.3.RC1."""
    leading = re.search(r"\d+(\.\d+){0,2}", version or "")
    return tuple(map(int, leading[0].split("."))) if leading else ()


def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))
