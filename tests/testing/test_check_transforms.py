import pytest
import torch

import hmops
from hmops.testing import check_transforms
from hmops.testing._catalogue import RECORDS
from tests.testing import planted


def test_a_right_op_passes():
    check_transforms(planted.defined(kernel=planted.forward), planted.operands())


def test_a_right_function_passes():
    check_transforms(planted.function(), planted.operands(), transforms=("fake", "vmap", "adjoint"))


@pytest.mark.parametrize("name", ["mega_gate", "dsa_dense_indexer_lse"])
def test_integer_outputs_and_an_op_with_no_gradient(name):
    record = next(record for record in RECORDS if record.name == name)
    check_transforms(record.call, record.args(torch.bfloat16))


@pytest.mark.parametrize(("rows", "message"), [(3, "vmap: mapped over axis 0 of argument 0"), (4, "vmap raised")])
def test_a_wrong_batch_axis(rows, message):
    with pytest.raises(AssertionError, match=message):
        check_transforms(planted.function(batch_axis=1), planted.operands(rows=rows), transforms=("vmap",))


def test_rows_that_are_not_independent():
    op = planted.defined(kernel=lambda x, w: planted.forward(x, w) + x.mean(0))
    with pytest.raises(AssertionError, match="vmap: mapped over axis 1 of x, output 0"):
        check_transforms(op, planted.operands(), transforms=("vmap",))


@pytest.mark.parametrize(
    ("fake", "message"),
    [
        (lambda x, w: x.new_empty(1, 5), r"torch.float32 \[1, 5\]"),
        (lambda x, w: x.double(), "torch.float64"),
        (lambda x, w: x.new_empty(5, 3).T, r".* strides \[1, 3\]"),
    ],
    ids=["shape", "dtype", "strides"],
)
def test_a_wrong_fake(fake, message):
    check_transforms(planted.raw(), planted.operands(), transforms=("fake",))
    with pytest.raises(AssertionError, match=f"fake: output 0 is {message}"):
        check_transforms(planted.raw(fake), planted.operands(), transforms=("fake",))


def test_a_wrong_shape_rule():
    op = planted.defined(shapes=lambda x: hmops.Spec((*x.shape[:-1], 1), x.dtype))
    with pytest.raises(AssertionError, match=r"the shape rule says torch.float32 \[3, 1\]"):
        check_transforms(op, planted.operands())


def test_a_jvp_that_is_not_the_adjoint():
    with pytest.raises(AssertionError, match="adjoint: along argument 0"):
        check_transforms(planted.function(jvp_factor=1.001), planted.operands(), transforms=("adjoint",))


@pytest.mark.parametrize(
    ("compiled", "result"),
    [(lambda x: x * 1.001, "output 0"), (lambda x: x + (x - x.detach()) / 1000, "the gradient of x")],
)
def test_compiled_code_that_differs(compiled, result):
    with pytest.raises(AssertionError, match=f"compile: {result}"):
        check_transforms(lambda x: compiled(x) if torch.compiler.is_compiling() else x + 0, planted.operands()[:1])


def test_a_custom_jvp_that_the_compiler_drops():
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda x: x.round())
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = jvp = staticmethod(lambda ctx, d: d * 1)

    with pytest.raises(AssertionError, match="compile"):
        check_transforms(lambda x: StraightThrough.apply(x), planted.operands()[:1], transforms=("compile",))


def test_a_jvp_that_fails_to_compile_leaves_forward_mode_usable():
    def compiler(graph, inputs):
        if "make_dual" in graph.code:
            torch.autograd.forward_ad.enter_dual_level()  # where tracing the graph would have stopped
            raise RuntimeError("no forward mode")
        return graph

    with pytest.raises(AssertionError, match="no forward mode"):
        check_transforms(torch.sin, (torch.ones(2),), transforms=("compile",), compiler=compiler)
    check_transforms(torch.sin, (torch.ones(2),), transforms=("adjoint",))


def test_many_checks_meet_no_limit_on_recompiles():
    for size in range(1, 7):
        check_transforms(torch.sin, (torch.ones(size),), transforms=("compile",), compiler="eager")
        check_transforms(torch.cos, (torch.ones(size),), transforms=("compile",), compiler="eager")


@pytest.mark.parametrize("transforms", [(), "vmap", ("jit",)], ids=str)
def test_unknown_transforms_are_refused(transforms):
    with pytest.raises(ValueError, match="expected a tuple of some of"):
        check_transforms(torch.sin, (torch.ones(2),), transforms=transforms)
