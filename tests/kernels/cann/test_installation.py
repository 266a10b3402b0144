import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from hmops.cli import main
from hmops.kernels.cann import installation
from hmops.kernels.cann.installation import RELEASES, Stack, problems
from tests.kernels.cann.doubles import installed

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs" / "guides" / "ascend.md").read_text()
PACKAGES = {"torch": "2.10.0+cpu", "torch_npu": "2.10.0.post4", "triton-ascend": "3.2.2", "triton": None}
GOOD = Stack(PACKAGES | {"pybind11": "3.0.1", "numpy": "2.4.0"}, (3, 11), cann="9.1.0", chip="A3")
OLDEST = {"torch": "2.9.0+cpu", "torch_npu": "2.9.0", "triton-ascend": "3.2.0"}


def found(packages, **fields):
    return list(problems(replace(GOOD, packages=GOOD.packages | packages, **fields)))


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.cann)
def test_each_row_has_no_problem(release):
    for version in release.torch_npu:
        packages = {"torch": version.partition(".post")[0], "torch_npu": version}
        for cann in (f"{release.cann}.0", f"{release.cann}.0-beta.1", None):
            assert found(packages | {"triton-ascend": release.triton_ascend}, cann=cann) == []


def test_the_triton_that_triton_ascend_asks_for_is_no_problem():
    assert found({"triton": "3.2.0"}, triton_beneath="3.2.0") == []


def test_a_newer_cann_under_the_recipes_torch_npu_is_no_problem():
    assert found({"triton-ascend": "3.6.0.post2"}, cann="9.2.1") == []


def test_a_cuda_machine_has_no_problem():
    assert found({"torch_npu": None, "triton-ascend": None, "triton": "3.9.0"}, torch_has_cuda=True, cann=None) == []


@pytest.mark.parametrize(
    ("packages", "fields", "expected"),
    [
        ({"triton": "3.9.0"}, {"triton_beneath": "3.2.0"}, "triton 3.9.0 and .*uninstall both"),
        ({"triton": "3.9.0", "triton-ascend": None}, {}, "uninstall triton, then install triton-ascend 3.2.2"),
        ({}, {"torch_has_cuda": True}, "a CUDA build.*install the CPU build of torch 2.10.0"),
        ({"torch": "2.13.0+cpu"}, {}, "not built for torch 2.13.0: install the CPU build of torch 2.10.0"),
        ({"torch": "2.9.0", "torch_npu": "2.9.0"}, {}, "with CANN 9.1.0: install torch_npu 2.10.0.post4"),
        ({"triton-ascend": "3.2.0"}, {}, "with CANN 9.1.0: install triton-ascend 3.2.2"),
        ({"triton-ascend": "3.2.0"}, {"cann": None}, "with torch_npu 2.10.0.post4: install triton-ascend 3.2.2"),
        ({}, {"cann": "8.3.RC1"}, "CANN 8.3.RC1 is in no set.*install CANN 9.2"),
        ({}, {"has_ninja": False}, "cann_ops_transformer cannot build.*install ninja"),
        ({}, {"has_ops_transformer": False, "has_ninja": False}, "cann_ops_transformer is not found.*set_env.sh"),
        ({"pybind11": None}, {}, "install pybind11"),
        ({}, {"interpreting": True}, "install 'numpy<2.4'"),
        (OLDEST, {"cann": "8.5.0", "python": (3, 12)}, "install Python 3.11"),
        (OLDEST, {"cann": "8.5.0", "chip": "950"}, "cannot compile for the 950: install CANN 9.2, triton-ascend 3.6.0"),
    ],
)
def test_each_fault_is_named_alone_with_its_remedy(packages, fields, expected):
    (problem,) = found(packages, **fields)
    assert re.search(expected, problem), problem


def test_info_reads_the_installed_packages_cann_and_chip(tmp_path, monkeypatch, capsys):
    for name, version, more in ("torch_npu", "2.9.0", ""), ("triton_ascend", "3.2.0", "Requires-Dist: triton==0.1\n"):
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n{more}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("hmops.cli.info.DEVICE_TYPES", ())
    with installed("950", device="npu"):
        sys.modules["torch_npu"].npu.utils = SimpleNamespace(get_cann_version=lambda: "9.1.0")
        assert installation.installed().triton_beneath == "0.1"
        assert main(["info"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith("problem: triton-ascend 3.2.0 cannot compile for the 950") for line in lines)
    assert re.search(r"```text\n(.*)\n", PAGE)[1] in lines


def test_the_manual_and_the_extra_agree_with_the_code():
    rows = [
        f"| {cann} | {', '.join(torch_npu)} | {triton} | 3.10 to 3.{python[1]} | {'yes' if has_950 else 'no'} |"
        for cann, torch_npu, triton, python, has_950, _ in RELEASES
    ]
    assert re.findall(r"(?m)^\| \d(?:[^|]*\|){5}", PAGE) == rows
    _, (torch_npu, *_), triton_ascend, *_ = next(release for release in RELEASES if f"[CANN {release.cann}]" in PAGE)
    torch = torch_npu.partition(".post")[0]
    for step in f"torch=={torch} ", f"torch_npu=={torch_npu}\n", f"triton_ascend-{triton_ascend}-":
        assert step in PAGE
    extra = Requirement(
        re.search(r'"(torch_npu[^"]*)"', (ROOT / "pyproject.toml").read_text().partition("npu = ")[2])[1]
    )
    assert all(version in extra.specifier for release in RELEASES for version in release.torch_npu)
