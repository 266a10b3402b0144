"""Defining a name again replaces the op, and leaves nothing stale."""

import threading
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import hmops
from tests.conftest import PROCESSES
from tests.core.test_define_op import fresh_name, like_x


def square(x: Tensor) -> Tensor:
    return x * x


def scaled_square(x: Tensor, scale: float = 1.0) -> Tensor:
    return scale * x * x


def gradient(function):
    x = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    return torch.autograd.grad(function(x).sum(), x)[0].tolist()


def test_every_holder_of_the_op_gets_the_new_one():
    name = fresh_name()
    old = hmops.define_op(name, square, lambda d_y: d_y, like_x)
    old.register_kernel("cpu")(lambda x: -x)
    compiled = torch.compile(lambda x: old(x), backend="aot_eager", fullgraph=True)
    assert gradient(compiled) == [1, 1, 1]
    new = hmops.define_op(name, scaled_square, lambda d_y, x, y: 2 * d_y * y / x, like_x, flops=lambda: 7)
    assert [gradient(function) for function in (old, new, compiled)] == [[2, 4, 6]] * 3
    with FlopCounterMode(display=False) as counter:
        assert getattr(torch.ops.test_define, new.__name__)(torch.tensor([3.0]), 2.0).tolist() == [18]
    assert counter.get_total_flops() == 7


def test_what_the_old_definition_left_behind_raises():
    name = fresh_name()
    op = hmops.define_op(name, square, lambda d_y: d_y, like_x)
    x = torch.ones(2, requires_grad=True)
    y, (_, saved) = op(x), op.fwd(x)
    hmops.define_op(name, square, lambda d_y, x: 2 * x * d_y, like_x)
    with pytest.raises(RuntimeError, match="has been defined again"):
        y.sum().backward()
    with pytest.raises(TypeError, match=r"expected what fwd returns for .* \(definition 2\)"):
        op.bwd(saved, x)


def test_an_old_backward_that_is_made_of_ops_raises_too():
    def define(factor):
        def scaled(x: Tensor) -> Tensor:
            return factor * x

        return hmops.define_op(
            name, scaled, lambda bind, d_y: bind(op, d_y), like_x, jvp=lambda bind, d_x: bind(op, d_x)
        )

    name = fresh_name()
    op = define(2)
    y = op(torch.ones((), requires_grad=True))
    define(5)
    with pytest.raises(RuntimeError, match="has been defined again"):
        y.backward()


def test_a_refused_definition_keeps_the_old_op():
    name = fresh_name()
    op = hmops.define_op(name, square, lambda d_y, x: 2 * x * d_y, like_x)
    with pytest.raises(TypeError, match="asks for dy"):
        hmops.define_op(name, square, lambda dy: dy, like_x)
    with pytest.raises(ValueError, match="which another op has"):
        hmops.define_op(f"{name}_backward", square, None, like_x)
    with pytest.raises(ValueError, match="is built in"):
        hmops.define_op("hmops::swiglu", square, None, like_x)
    assert gradient(op) == [2, 4, 6]


@pytest.mark.parametrize("fault", ["name", "schema"])
def test_a_definition_that_fails_late_keeps_the_old_op(fault):
    def greek(x: Tensor, α: float = 1.0) -> Tensor:
        return α * x

    def unparsable(x: Tensor, NoneType: float = 1.0) -> Tensor:  # a word of torch's schema grammar
        return NoneType * x

    name = fresh_name()
    op = hmops.define_op(name, square, lambda d_y, x: 2 * x * d_y, like_x)
    op.register_kernel("mine")(square)
    pending = op(torch.ones(2, requires_grad=True))
    with pytest.raises((ValueError, RuntimeError), match=r"α|NoneType"):
        hmops.define_op(name, {"name": greek, "schema": unparsable}[fault], lambda d_y: d_y, like_x)
    pending.sum().backward()
    assert gradient(op) == gradient(getattr(torch.ops.test_define, op.__name__)) == [2, 4, 6]
    assert hmops.explain(op, torch.ones(2)).backend == "mine"


def results_across_a_redefinition():
    entered, redefined = threading.Event(), threading.Event()

    def cube(x: Tensor) -> Tensor:
        return x**3

    def waiting_square(x):
        entered.set()
        redefined.wait(30)
        return x * x

    op, x = hmops.define_op("edited::busy", square, lambda d_y, x: 2 * x * d_y, like_x), torch.tensor([3.0])
    traced = torch.jit.trace(lambda x: op(x), x, check_trace=False), make_fx(lambda x: op(x))(x)
    op.register_kernel("waiting")(waiting_square)
    with ThreadPoolExecutor(1) as pool:
        under_way = pool.submit(op, x)
        entered.wait(30)
        for _ in range(3):
            hmops.define_op("edited::busy", cube, lambda d_y: d_y, like_x)
        redefined.set()
    return [result.item() for result in (under_way.result(), *(trace(x) for trace in traced), op(x))]


def test_a_call_under_way_and_an_earlier_trace_survive():
    with ProcessPoolExecutor(1, PROCESSES) as pool:  # for the failure is a segfault
        assert pool.submit(results_across_a_redefinition).result() == [9, 9, 27, 27]


def compiled_gradient(tag, is_mended):
    vjp = (lambda d_y, x: 2 * x * d_y) if is_mended else (lambda d_y: d_y)
    op = hmops.define_op("edited::square", square, vjp, like_x)
    torch.compiler.config.cache_key_tag = tag
    return gradient(torch.compile(lambda x: op(x), fullgraph=True))


def test_an_edited_rule_gives_no_stale_gradient_in_the_next_process():
    tag = uuid.uuid4().hex  # the two processes share the cache with each other alone
    for is_mended, expected in ((False, [1, 1, 1]), (True, [2, 4, 6])):
        with ProcessPoolExecutor(1, PROCESSES) as pool:
            assert pool.submit(compiled_gradient, tag, is_mended).result() == expected
