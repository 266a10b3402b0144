"""From one `define_op` call, a user's op is captured, replayed, counted, checked and timed. See also test_dtensor."""

import re

import pytest
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import hmops
from hmops import diagnostics
from hmops.cli import main
from tests.core import toy
from tests.core.test_define_op import fresh_name
from tests.diagnostics.helpers import captured, spoiled


def operands():
    """Five queries, and eight keys of which the last two are padding."""
    queries, keys = torch.randn(5, 2, 4), torch.randn(8, 2, 4)
    keys[6:] = torch.nan
    return queries.requires_grad_(), keys.requires_grad_(), torch.tensor([6])


def step(*args):
    toy.best_key(*args)[0].sum().backward()


def test_a_capture_knows_its_tokens_and_padding(tmp_path):
    forward, backward = captured(tmp_path, step, *operands()).calls
    assert [forward.inputs[name].row_axes for name in ("queries", "keys", "key_count")] == [(0,), (0,), ()]
    assert (forward.inputs["queries"].padding, forward.inputs["keys"].padding) == ((), ((6, 8),))
    assert backward.inputs["keys"].padding == backward.outputs["d_keys"].padding == ((6, 8),)
    assert diagnostics.first_nonfinite(tmp_path) is None


def test_padding_is_numbered_across_the_samples_of_a_vmap(tmp_path):
    queries, keys, _ = operands()
    (call,) = captured(
        tmp_path, torch.vmap(toy.best_key, (None, None, 0)), queries, keys, torch.tensor([[6], [3]])
    ).calls
    assert call.inputs["keys"].padding == ((6, 8), (11, 16))


def test_a_nan_is_traced_to_its_row_and_stage(tmp_path):
    queries, keys, count = operands()
    queries.data[3, 0, 1] = torch.nan
    finding = diagnostics.first_nonfinite(captured(tmp_path, step, queries, keys, count))
    assert (finding.cause, finding.stage, finding.rows.indices) == ("input", "Scores", (3,))
    assert [stage.name for stage in diagnostics.pipeline("toy::best_key").stages] == ["Scores", "Pick"]


def test_a_replay_excuses_a_tie_but_no_worse_choice(tmp_path):
    queries, keys, count = operands()
    queries.data[2] = 0
    forward, backward = map(diagnostics.replay, captured(tmp_path / "tie", step, queries, keys, count).calls)
    assert (forward.agrees, forward.ties.indices, backward.agrees) == (True, (2,), True)

    with hmops.backend("reference"):
        worse = (toy.best_key(queries, keys, count)[1][4] + 1) % 6
    with spoiled(toy.best_key, lambda _, index: index[4].copy_(worse)), hmops.backend("spoiled"):
        (call,) = captured(tmp_path / "worse", toy.best_key, queries, keys, count).calls
    assert [(found.name, found.rows.indices) for found in diagnostics.replay(call).differences] == [("index", (4,))]


def test_it_is_counted():
    with FlopCounterMode(display=False) as counter:
        step(*operands())
    assert counter.get_flop_counts()["Global"] == {torch.ops.toy.best_key: 640, torch.ops.toy.best_key_backward: 160}


def test_hmops_check_covers_it_and_finds_a_wrong_kernel(capsys):
    command = ["check", "--device", "cpu", "--import", "tests.core.toy", "toy::*"]
    assert main(command) == 0
    assert re.search(r"toy::best_key +\| last_wins( +\| \d+% / \d+%){3}", capsys.readouterr().out)
    with spoiled(toy.best_key, lambda score, _: score.mul_(1.1)):
        assert main(command) == 1
    assert re.search(r"toy::best_key +\| spoiled +\| WRONG", capsys.readouterr().out)


def test_hmops_bench_covers_it(capsys):
    assert main(["bench", "--import", "tests.core.toy", "--rounds", "1", "small.toy::best_key"]) == 0
    assert "toy::best_key" in capsys.readouterr().out


@pytest.mark.parametrize(("arguments", "complaint"), [(["--import", "no_such"], "no_such"), (["x*"], "matches none")])
def test_a_wrong_module_or_pattern_gets_one_line(arguments, complaint, capsys):
    assert main(["check", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line


def column_sums(x: Tensor) -> Tensor:
    return x.sum(0)


def define_sums(**facts):
    return hmops.define_op(fresh_name(), column_sums, None, lambda x: x._replace(shape=x.shape[1:]), **facts)


@pytest.mark.parametrize(
    ("facts", "complaint"),
    [
        ({"axes": {"z": "m n"}}, "z is in axes, masks or selects, but the op has no such tensor"),
        ({"axes": {"x": "m n"}, "tokens": "t"}, "tokens holds t, expected an axis that `axes` names"),
        ({"axes": {"x": "n n"}, "summed": "n"}, "one tensor has twice"),
        ({"axes": {"x": ["m", "n"]}}, "expected names with spaces between them"),
        ({"padding": lambda lengths: {}}, "asks for lengths"),
        ({"axes": {"x": "m"}}, r"x has shape \[2, 3\], expected the axes m"),
        ({"axes": {"x": "m n", "y": "m"}}, "y has 3 along m, expected 2 like x"),
        ({"axes": {"x": "m n", "y": "n"}, "independent": "m"}, "m is independent, so a float output must have it"),
    ],
)
def test_a_false_declaration_is_refused(facts, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        define_sums(**facts)(torch.ones(2, 3))
