"""`jvp` and `hvp` rules beside a backward primitive, and their kernels."""

import io
import subprocess
import sys

import pytest
import torch
from hypothesis import Phase, settings
from torch import Tensor
from torch.func import grad, hessian, jvp, vmap
from torch.testing import assert_close

import hmops
from hmops import diagnostics
from hmops.core.dispatch.observers import observe
from hmops.testing import check_backends, check_grads, check_op
from tests.testing import planted

BRIEFLY = settings(max_examples=4, derandomize=True, database=None, phases=[Phase.generate])


def tangent_rule(d_x, d_w, x, w):
    return (w * x).exp() * (d_x * (1 + w * x) + d_w * x * x)


def hessian_rule(t_x, t_w, d_y, x, w):
    scaled = d_y * (w * x).exp()
    return scaled * (2 + w * x) * (w * t_x + x * t_w), (scaled * x * ((2 + w * x) * t_x + x * x * t_w)).sum(0)


def defined(jvp=tangent_rule, hvp=hessian_rule):
    return hmops.define_op(
        planted.fresh_name(), planted.forward, planted.vjp, lambda x: x, rows=["x"], jvp=jvp, hvp=hvp
    )


def with_kernels(jvp=tangent_rule, hvp=hessian_rule):
    op = defined()
    op.register_jvp_kernel("planted")(jvp)
    op.register_hvp_kernel("planted")(hvp)
    return op


def product(op, x, w):
    return jvp(lambda x: grad(lambda x: op(x, w).sin().sum())(x), (x,), (x.cos(),))[1]


@pytest.mark.parametrize("make", [defined, with_kernels])
def test_right_rules_pass(make):
    op = make()
    check_op(op, planted.arguments(), settings=BRIEFLY)
    check_grads(op, planted.operands(), order=3)
    x, w = planted.operands()
    assert_close(vmap(product, (None, None, 0))(op, x, torch.stack([w, -w]))[1], product(planted.forward, x, -w))


@pytest.mark.parametrize("kind", ["jvp", "hvp"])
def test_a_wrong_kernel_is_caught(kind):
    wrong = {
        "jvp": lambda d_x, d_w, x, w: tangent_rule(d_x, 1.001 * d_w, x, w),
        "hvp": lambda t_x, t_w, d_y, x, w: hessian_rule(t_x, 1.001 * t_w, d_y, x, w),
    }
    op = with_kernels(**{kind: wrong[kind]})
    message = rf"backend (auto|planted): \w+ of {op.__name__}_{kind} at"
    with pytest.raises(AssertionError, match=message):
        check_backends(op, planted.operands())
    with pytest.raises(AssertionError, match=message):
        check_op(op, planted.arguments(), settings=settings(BRIEFLY, max_examples=20))


def test_a_wrong_kernel_of_a_built_in_op_is_caught(monkeypatch):
    kernels = hmops.core.dispatch.backends.load("cpu").kernels()
    wrong = kernels["sinkhorn_jvp"][0]._replace(run=lambda d_h_res, out: out.d_y.zero_())
    monkeypatch.setitem(kernels, "sinkhorn_jvp", [wrong])
    with pytest.raises(AssertionError, match="backend cpu: d_y of sinkhorn_jvp at"):
        check_backends(hmops.sinkhorn, (torch.randn(3, 2, 2), 11))  # a call that no other test has planned


@pytest.mark.parametrize(
    ("rules", "order"),
    [
        ({"jvp": lambda d_x, x, w: tangent_rule(d_x, 0, x, w)}, 1),
        ({"hvp": lambda t_x, d_y, x, w: hessian_rule(t_x, 0, d_y, x, w)}, 2),
    ],
)
def test_a_wrong_rule_is_caught(rules, order):
    with pytest.raises(AssertionError, match=f"order {order}"):
        check_grads(defined(**rules), planted.operands())


def test_a_wrong_kernel_is_caught_behind_a_right_one():
    op = with_kernels()
    op.register_jvp_kernel("second")(lambda d_x, d_w, x, w: 2 * tangent_rule(d_x, d_w, x, w))
    with pytest.raises(AssertionError, match="backend second: d_y"):
        check_backends(op, planted.operands())


def test_a_kernel_that_is_wrong_without_a_tangent_is_caught():
    def kernel(d_x: Tensor | None, d_w: Tensor | None, x, w):
        return tangent_rule(0 if d_x is None else d_x, 1 if d_w is None else d_w, x, w)

    with pytest.raises(AssertionError, match="d_y of"):
        check_backends(with_kernels(jvp=kernel), planted.operands())


@pytest.mark.parametrize(
    ("rule", "message"), [(lambda vjp, d_x: vjp(dy=d_x), "gives vjp dy"), (lambda d_x: (d_x, d_x), "gave 2 results")]
)
def test_a_slip_in_a_rule_is_reported(rule, message):
    with pytest.raises(TypeError, match=message):
        defined(jvp=rule).jvp(planted.operands(), planted.operands())


@pytest.mark.parametrize("kind", ["vjp", "jvp"])
def test_registering_a_kernel_keeps_the_op_and_its_pending_backward(kind):
    op, (x, w) = defined(hvp=None), planted.operands()
    primitive, (y, saved), recorded = op.primitive, op.fwd(x, w), op(x.requires_grad_(), w)
    getattr(op, f"register_{kind}_kernel")("planted")({"vjp": planted.vjp, "jvp": tangent_rule}[kind])
    assert op.primitive is primitive
    expected = planted.vjp(y, x, w)[0]
    assert_close((op.bwd(saved, y)[0], *torch.autograd.grad(recorded, x, y)), (expected, expected))


def test_a_jvp_rule_goes_with_a_backward_kernel():
    op, (x, w) = defined(hvp=None), planted.operands()
    op.register_kernel("planted")(planted.forward)
    op.register_vjp_kernel("planted")(planted.vjp)
    with observe((calls := []).append):
        grad(lambda x: op(x, w).sum())(x)
    assert [call.backend for call in calls] == ["planted", "planted"]
    check_grads(op, (x, w))


def test_a_kernel_must_take_every_tangent():
    with pytest.raises(TypeError, match="the planted kernel does not take d_w"):
        with_kernels(jvp=lambda d_x: d_x).jvp(planted.operands(), planted.operands())


def test_compiled_code_moves_to_a_new_kernel():
    op, (x, w) = defined(), planted.operands()
    compiled = torch.compile(op.jvp, backend="aot_eager", fullgraph=True)
    expected = compiled((x, w), (x, None))
    op.register_jvp_kernel("planted")(tangent_rule)
    with observe((calls := []).append):
        assert_close(compiled((x, w), (x, None)), expected)
    assert [call.backend for call in calls] == ["reference", "planted"]


def exp(x: Tensor) -> Tensor:
    return x.exp()


def test_an_output_may_be_read_in_place_of_the_input():
    def define(hvp, jvp=lambda d_x, y: d_x * y):
        return hmops.define_op(planted.fresh_name(), exp, lambda d_y, y: d_y * y, lambda x: x, jvp=jvp, hvp=hvp)

    x = torch.randn(3)
    check_grads(define(lambda t_y, d_y, y: (None, d_y * t_y / y)), (x,), order=3)
    check_grads(define(None, lambda d_x, x: d_x * x.exp()), (x,))
    # Double backward has no x, neither to read nor to send a gradient to.
    with pytest.raises(TypeError, match="asks for x"):
        define(lambda: (None, None), lambda d_x, x: d_x * x.exp())
    with pytest.raises(TypeError, match="must give None for x"):
        grad(grad(define(lambda t_y, d_y: (d_y * t_y, None))))(x[0])


def test_a_surrogate_gradient_keeps_its_own_tangent():
    def rounded(x: Tensor) -> Tensor:
        return x.round()

    op = hmops.define_op(planted.fresh_name(), rounded, lambda d_y: d_y, lambda x: x, jvp=lambda d_x: d_x)
    x, tangent = torch.tensor([0.3, 1.7]), torch.ones(2)
    assert jvp(lambda x: op(x).mul_(3) + x, (x,), (tangent,))[1].tolist() == [4, 4]
    assert_close(hessian(lambda x: op(x).square().sum())(x), 2 * torch.eye(2))


def test_op_jvp():
    op, logits = hmops.primitives.mega_gate_route, torch.randn(3, 5)
    args = logits, torch.zeros(5), None, None, 2, 1.5, "sigmoid", True
    outputs, (d_weights, d_indices, d_kept) = op.jvp(args, (logits.cos(),))
    assert_close(outputs, op(*args))
    assert d_indices is None
    assert_close((d_weights, d_kept), jvp(lambda z: op(z, *args[1:])[::2], (logits,), (logits.cos(),))[1])
    assert_close(vmap(lambda t: op.jvp(args, (t,))[1][0])(logits.cos()[None])[0], d_weights)
    with pytest.raises(ValueError, match=r"a tangent or None for each of \('logits',\)"):
        op.jvp(args, (logits, logits))
    with pytest.raises(ValueError, match="probs is None"):
        hmops.primitives.moe_token_unpermute.jvp((logits, torch.arange(3).int(), None), (logits, logits))


def test_rules_that_are_missing_are_reported():
    with pytest.raises(TypeError, match="has no jvp rule"):
        planted.defined().register_jvp_kernel("planted")
    with pytest.raises(ValueError, match="hvp needs a jvp"):
        defined(jvp=None)


def test_explain_tells_where_tangents_run():
    def places(*call):
        explanation = hmops.explain(*call)
        return [choice.backend for choice in (*explanation.jvp, *explanation.hvp)]

    x, w = planted.operands()
    assert places(hmops.sinkhorn, torch.ones(2, 2)) == ["cpu", "cpu"]
    assert places(hmops.sinkhorn, torch.ones(2, 2).double()) == ["rule", "rule"]
    assert places(hmops.grouped_matmul, x, torch.ones(1, x.shape[1], 2), None, [1]) == ["rule", "rule"]
    assert places(defined(lambda wanted, **call: None, None), x, w) == ["rule", "reference"]
    assert places(with_kernels(), x, w) == ["planted", "planted"]
    assert "hmops::sinkhorn_hvp runs on cpu" in str(hmops.explain(hmops.sinkhorn, torch.ones(2, 2)))


def mixed(x, w):
    y, h_post, h_res, residual = hmops.mhc_pre(x, w, torch.ones(3), torch.zeros(8), 2)
    return hmops.mhc_post(y, residual, h_post, h_res, 2)


def test_tangents_are_captured_and_replayed(tmp_path):
    with diagnostics.capture(tmp_path):
        product(mixed, torch.randn(5, 6), torch.randn(8, 6))
    calls = [call for call in diagnostics.load(tmp_path).calls if call.op.endswith(("jvp", "hvp"))]
    assert [(call.op[-3:], call.direction) for call in calls] == [("jvp", "forward")] * 3 + [("hvp", "backward")] * 3
    assert all(diagnostics.replay(call).agrees for call in calls)


def test_a_tangent_is_exported():
    class Module(torch.nn.Module):
        def forward(self, x, tangent):
            return hmops.primitives.sinkhorn.jvp((x, 3, 1e-6), (tangent,))[1]

    operands = torch.randn(3, 2, 2), torch.randn(3, 2, 2)
    torch.export.save(torch.export.export(Module(), operands).run_decompositions({}), stored := io.BytesIO())
    stored.seek(0)
    assert_close(torch.export.load(stored).module()(*operands[::-1]), Module()(*operands[::-1]))


def test_importing_hmops_discards_no_compiled_code():
    program = "import torch._dynamo; torch.compiler.reset = None; import hmops"
    subprocess.run([sys.executable, "-c", program], check=True)
