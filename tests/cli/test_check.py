import re

import pytest
import torch
from markdown_it import MarkdownIt

import hmops
from hmops.cli import check, info, main
from hmops.core.dispatch import backends
from hmops.demo import compiling
from tests.kernels.cann.calls import NAMED
from tests.kernels.cann.doubles import installed
from tests.repeats import repeats


@pytest.fixture
def run(capsys, monkeypatch):
    """`hmops check` on some backends and calls: its status, its table by (call, backend), and all that it printed."""

    def run(only_backends, *names):
        states = info.backend_states
        monkeypatch.setattr(
            info, "backend_states", lambda device: {name: states(device)[name] for name in only_backends}
        )
        monkeypatch.setattr(backends, "known_names", {"auto", "reference", *backends.BUILT_IN})  # not other tests' own
        monkeypatch.setattr(check, "example_records", tuple)
        status = main(["check", "--device", "cpu", *names])
        text = capsys.readouterr().out
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")]
        return status, {(call, backend): cells for call, backend, *cells in rows[2:]}, text

    return run


def replacing(target, replacement):
    return lambda name, op: replacement(op) if name == target else op


def test_every_call_is_checked_on_every_backend(run):
    with installed("A2", omni=True):
        status, table, text = run(["cann", "reference"], "--no-variants")
    assert status == 0
    assert set(table) == {(name, backend) for name in NAMED for backend in ("cann", "reference")}
    assert all(re.fullmatch(r"\d+% / \d+%", cell) for cell in table["grouped_matmul", "cann"])
    assert f"torch {torch.__version__}" in text
    number = re.fullmatch(r"declined \((\d+)\)", table["mhc_pre", "cann"][1])[1]
    assert f"\n{number}. `mhc_pre: cann needs n = 4, not 3 (for cann_ops_transformer), or needs n in 4, 6, 8" in text
    assert text.endswith("declined, 0 failed.\n")


@pytest.mark.parametrize(("op", "cell"), [("npu_swiglu", r"WRONG / \d+%"), ("npu_swiglu_backward", r"\d+% / WRONG")])
def test_a_wrong_kernel_fails_the_check(run, op, cell):
    with installed("A2", adapt=replacing(op, lambda right: lambda *args: right(*args) * 1.25)):
        status, table, text = run(["cann"], "swiglu-no-limit")
    assert status == 1
    assert all(re.fullmatch(cell, found) for found in table["swiglu-no-limit", "cann"])
    assert re.search(r"- `swiglu-no-limit in bfloat16: backend cann: .* expected", text)
    assert text.endswith("0 agreed, 0 declined, 3 failed.\n")


def test_a_kernel_that_is_wrong_only_for_an_expanded_cotangent_fails_the_check(run):
    def wrong_for_a_constant(right):
        return lambda d_y, *rest: right(d_y, *rest) * (2 if d_y.min() == d_y.max() else 1)

    with installed("A2", adapt=replacing("npu_swiglu_backward", wrong_for_a_constant)):
        assert run(["cann"], "swiglu-no-limit", "--no-variants")[0] == 0
        status, _, text = run(["cann"], "swiglu-no-limit")
    assert status == 1
    assert "backend cann with expanded cotangents" in text


def test_a_kernel_that_raises_does_not_end_the_check(run):
    def fault(*args):
        raise RuntimeError("aicore exception,\nerror code 507015")

    with installed("A2", adapt=replacing("npu_moe_token_permute", lambda _: fault)):
        status, table, text = run(["cann"], "moe_token_permute", "swiglu-no-limit")
    assert status == 1
    assert table["moe_token_permute", "cann"] == ["ERROR"] * 3
    assert "raised RuntimeError: aicore exception, error code 507015" in text
    assert text.endswith("3 agreed, 0 declined, 3 failed.\n")


def test_a_device_that_makes_no_operands_fails_the_check(run, monkeypatch):
    monkeypatch.setattr(check.Record, "args", lambda *args: torch.empty(-1))
    status, table, _ = run(["reference"], "swiglu")
    assert (status, table) == (1, {("swiglu", "reference"): ["ERROR"] * 3})


def test_it_would_show_a_sinkhorn_that_saves_what_the_manual_says(run):
    def with_eps(sinkhorn):
        def saving_eps(x, *, eps, num_iters, out_flag):
            y, norms, sums = sinkhorn(x, eps=eps, num_iters=num_iters, out_flag=1)
            norms.view(2 * num_iters, -1)[0] += eps
            return y, norms, sums

        return saving_eps

    with installed("950", adapt=replacing("npu_mhc_sinkhorn", with_eps)):
        _, table, _ = run(["cann"], "sinkhorn-vanishing-column")
    assert table["sinkhorn-vanishing-column", "cann"][0].endswith("/ WRONG")


@pytest.mark.filterwarnings("ignore:.*falls back to the slow reference")
def test_the_mixture_is_checked_where_a_device_has_several_backends(run, monkeypatch):
    monkeypatch.setitem(backends.ORDER, "cpu", ("cann", "triton"))
    monkeypatch.setattr(backends.load("triton"), "unavailable", lambda device: None)
    monkeypatch.setattr(backends.load("triton"), "kernels", dict, raising=False)
    with installed("A3"):
        status, table, _ = run(["cann", "triton"], "sinkhorn")
    assert status == 0
    assert [backend for (_, backend), cells in table.items() if "%" in cells[0]] == ["auto"]


def test_it_says_when_there_was_no_kernel_to_check(run):
    assert run(["reference"], "swiglu")[2].endswith("No kernel was checked: only the reference is available on cpu.\n")


def test_a_missing_device_is_a_one_line_error(capsys):
    with installed("A2"):
        assert main(["check", "--device", "npu"]) == 2
    assert capsys.readouterr() == ("", "hmops check: --device npu: torch_npu finds no NPU\n")


@pytest.mark.parametrize("text", ["a|b", "_a_ __b__ c_d", "*a* ~~b~~ [c](d) <e> &amp; \\|", "`a` ``b", "a\n```\n# b"])
def test_a_users_text_stays_text(text, capsys, monkeypatch):
    def doubled(x: torch.Tensor):
        return 2 * x

    def fails(x):
        raise RuntimeError(text)

    op = hmops.define_op("markdown::_op_", doubled, None, lambda x: x)
    monkeypatch.setattr(backends, "known_names", {"auto", "reference", *backends.BUILT_IN})
    op.register_kernel(text, declines=lambda x: text if x.dtype == torch.float16 else None)(fails)
    record = check.Record("_op_", lambda x: (op(x),), lambda draw, tokens: (draw(tokens),), 0)
    monkeypatch.setattr(check, "example_records", lambda: [record])
    monkeypatch.setenv("HMOPS_CPU_ISA", text)
    monkeypatch.setattr(info, "hardware", lambda device: ())
    monkeypatch.setattr(info, "backend_states", lambda device: {})
    assert main(["check", "--device", "cpu", "_op_"]) == 1

    blocks = MarkdownIt().enable(["table", "strikethrough"]).parse(capsys.readouterr().out)
    assert f"HMOPS_CPU_ISA={text}\n" in blocks[0].content
    inlines = [block.children for block in blocks if block.children]
    assert {piece.type for pieces in inlines for piece in pieces} == {"text", "code_inline"}
    shown, text = ["".join(piece.content for piece in pieces) for pieces in inlines], " ".join(text.split())
    assert shown[6:11] == ["_op_", text, "ERROR", "ERROR", "declined (1)"]
    assert f"_op_: {text} {text}" in shown
    assert f"_op_ in float32: backend {text} raised RuntimeError: {text}" in shown


@repeats("the same step under simulated graphs")
def test_the_step_agrees_under_inductor(run):
    status, _, text = run(["reference"], "swiglu", "--compile")
    assert status == 0
    assert len(re.findall(r'- mode="[a-z-]+": agrees, with 0 of its \d\d calls replayed', text)) == 2


def stale_groups(block, **options):
    return lambda streams, weights, ends: block(streams, weights, torch.tensor([8, 32]))


@pytest.mark.parametrize(
    ("compiler", "verdict", "detail"), [(stale_groups, "WRONG", "in step 2"), (None, "ERROR", "raised TypeError")]
)
def test_a_faulty_compiler_fails_the_check(run, monkeypatch, compiler, verdict, detail):
    monkeypatch.setattr(torch, "compile", compiler)
    status, _, text = run(["reference"], "swiglu", "--compile")
    assert status == 1
    assert f'- mode="reduce-overhead": {verdict}\n' in text
    assert detail in text


def test_an_accelerator_gets_inductor_if_it_has_triton(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(backends.load("triton"), "unavailable", lambda device: None)
    assert compiling.why_no_inductor(torch.device("cuda")) is None
    monkeypatch.setattr(backends.load("triton"), "unavailable", lambda device: "needs the package triton")
    assert compiling.why_no_inductor(torch.device("cuda")).endswith("needs the package triton")
