import re

import pytest

from hmops.cli import main
from tests.kernels.cann.doubles import package


def test_both_losses_fall_on_the_compiled_kernels(capsys, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")  # `make install-test` runs it with Inductor
    assert main(["demo", "--steps", "96"]) == 0
    out = capsys.readouterr().out
    rows = re.findall(r"^ *\d+/96 +(\S+) +(\S+)", out, re.MULTILINE)
    language = [float(loss) for loss, _ in rows]
    indexer = [float(loss) for loss in re.findall(r"(\S+) +\S+  warm-up", out)]
    assert language[-1] < 0.6 * language[0]
    assert indexer[-1] < 0.9 * indexer[0]
    served = dict(line.split() for line in out.partition("ran on:\n")[2].splitlines())
    assert set(served.values()) == {"cpu"}
    assert {"mega_gate", "grouped_matmul", "mhc_pre_backward", "dsa_indexer", "dsa_kl_loss"} <= set(served)


@pytest.mark.parametrize(("content", "complaint"), [(None, "No such file"), ("", "0 bytes"), ("short", "5 bytes")])
def test_an_unusable_text_gets_one_line(tmp_path, capsys, content, complaint):
    path = tmp_path / "text"
    if content is not None:
        path.write_text(content)
    assert main(["demo", "--text", str(path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line
    assert str(path) in line


def test_a_missing_device_gets_one_line(capsys):
    with package("torch_npu", present=False):
        assert main(["demo", "--device", "npu"]) == 2
    assert capsys.readouterr() == ("", "hmops demo: --device npu: needs torch_npu, which is not installed\n")
