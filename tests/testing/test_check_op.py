import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from torch import Tensor

import hmops
from hmops.testing import Call, check_grads, check_op, strategies
from tests.core.test_define_op import fresh_name
from tests.diagnostics.helpers import spoiled
from tests.repeats import repeats
from tests.testing import planted

QUICK = settings(max_examples=20, derandomize=True, database=None)


def test_a_right_op_passes():
    check_op(
        planted.defined(kernel=planted.forward, vjp_kernel=planted.vjp),
        planted.arguments(),
        settings=settings(QUICK, max_examples=8),
    )


def test_inputs_that_get_no_gradient_are_not_varied():
    def vjp(d_y: Tensor, x: Tensor, w: Tensor):
        return planted.vjp(d_y, x, w)[0]

    op = hmops.define_op(planted.fresh_name(), planted.forward, vjp, lambda x: x, differentiable=["x"])
    check_op(op, planted.arguments(), settings=settings(QUICK, max_examples=5))


def test_a_wrong_vjp_shrinks_to_code_that_reproduces_it():
    op = planted.defined(lambda d_y, x, w: planted.vjp(1.001 * d_y, x, w))
    with pytest.raises(AssertionError, match="order 1, mode rev") as failure:
        check_op(op, planted.arguments(), settings=QUICK)
    note = "\n".join(failure.value.__notes__)
    assert "Explanation" not in note  # which would blame a line of the kit
    call = eval(note[note.index("Call(") : note.rindex(",\n)")], {"torch": torch, "Call": Call, op.__name__: op})
    assert [tensor.shape for tensor in call.args] == [(1, 1), (1,)]
    with pytest.raises(AssertionError, match="order 1, mode rev"):
        check_grads(call)


def test_an_uninitialised_tail_is_found_past_a_tile():
    def kernel(x, w, out):
        out.y[:, :16] = planted.forward(x, w)[:, :16]

    with pytest.raises(AssertionError, match=r"backend planted: output 0 at \[0, 16\] is nan"):
        check_op(planted.defined(kernel=kernel), planted.arguments(), order=1, settings=QUICK)


def test_a_plain_function_is_refused():
    with pytest.raises(TypeError, match="expected the result of define_op"):
        check_op(torch.sin, strategies.sizes())


BRIEFLY = settings(max_examples=10, derandomize=True, database=None, phases=[Phase.generate])


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_a_kernel_plugged_into_a_built_in_op_is_used_and_checked(backward):
    op, calls = hmops.primitives.sinkhorn, strategies.mhc_pre(max_size=5)
    with spoiled(op, lambda result: result.mul_(1.01), backward):
        explanation = hmops.explain(hmops.sinkhorn, torch.ones(2, 2))
        assert (explanation.backward if backward else explanation.forward)[0].backend == "spoiled"
        with pytest.raises(AssertionError, match=r"sinkhorn: backend (spoiled|auto)"):
            check_op(op, calls, settings=BRIEFLY)


@pytest.mark.parametrize("name", ["mhc_pre", "grouped_matmul", "dsa_dense_indexer_kl_loss"])
@repeats("test_properties, which checks every op", lambda name: name != "mhc_pre")
def test_built_in_ops_pass(name):
    """One with a pass-through, one whose derivatives are other ops, and one with cached statistics."""
    check_op(
        getattr(hmops.primitives, name),
        getattr(strategies, name)(max_size=4),
        settings=settings(BRIEFLY, max_examples=2),
    )


def test_a_false_saved_for_is_found():
    def product(a: Tensor, b: Tensor) -> Tensor:
        return a * b

    op = hmops.define_op(
        fresh_name(), product, lambda d_y, a, b: (d_y * b, d_y * a), lambda a: a, saved_for={"a": ["a"]}
    )
    with pytest.raises(AssertionError, match="with a frozen: the gradient of b"):
        check_op(op, st.just((torch.ones(2), torch.ones(2))))
