import pytest
import torch

import hmops
from tests.backends.harness import assert_values, assert_zero
from tests.backends.records import WIDTH, post_operands, projection_operands

both_widths = pytest.mark.parametrize("width", [3, WIDTH], ids=["odd", "vendor"])


def pre(x, phi, alpha, beta, gamma, n=4, iterations=3):
    return hmops.mhc_pre(x, phi, alpha, beta, n, iterations, gamma=gamma)


def head(x, phi, alpha, beta, gamma, n=4):
    return hmops.mhc_head(x, phi[:n], alpha[:1], beta[:n], n, gamma=gamma)


@both_widths
def test_the_mixing_matrix_acts_transposed(on, dtype, width):
    streams = torch.tensor([[1, 2, 3, 4]], dtype=dtype).repeat_interleave(width, -1)
    operands = torch.ones(1, width, dtype=dtype), streams, torch.zeros(1, 4), torch.eye(4).roll(1, -1)[None]
    (out,), (_, d_streams, _, d_res) = on.vjp(hmops.mhc_post, *operands, 4, cotangents=[streams * streams])
    assert_values(out.view(4, width), [[4], [1], [2], [3]], 0)
    assert_values(d_streams.view(4, width), [[4], [9], [16], [1]], 0)
    assert_values(d_res, width * torch.outer(torch.arange(1, 5), torch.arange(1, 5) ** 2), 0)


def test_a_vanishing_column_is_not_divided_by(on, dtype):
    logits = torch.zeros(1, 4, 4, dtype=dtype)
    logits[..., 2] = -200
    assert_values(on.forward(hmops.sinkhorn, logits), 0.25, 1e-4)
    on.check(hmops.sinkhorn, logits)


def test_huge_logits_do_not_overflow(on):
    on.check(hmops.sinkhorn, (1e4 * torch.eye(4).roll(1, 0) - 5e3)[None].to(on.dtype))


@pytest.mark.parametrize("iterations", [1, 2, 20])
def test_the_gradient_is_that_of_the_unrolled_loop(on, iterations):
    """A triangular support converges slowly, so a gradient that assumes the fixed point is far off."""
    logits = (torch.randn(3, 4, 4) - 12 * torch.ones(4, 4).tril(-1)).to(on.dtype)
    m = (exact := logits.double().requires_grad_()).softmax(-1) + 1e-6
    for axis in [-2] + [-1, -2] * (iterations - 1):
        m = m / (m.sum(axis, keepdim=True) + 1e-6)
    assert (m.sum(-1) - 1).abs().max() > 0.03
    d_m = torch.randn_like(logits)
    (out,), (gradient,) = on.vjp(hmops.sinkhorn, logits, iterations, cotangents=[d_m])
    assert_values(out, m.detach(), 5e-6)
    assert_values(gradient, torch.autograd.grad(m, exact, d_m.double())[0], 5e-6)


def test_sinkhorn_uses_its_eps(on):
    on.check(hmops.sinkhorn, on.draw()(2, 3, 6, 6), 4, 0.05)
    on.check(hmops.sinkhorn, on.draw()(2, 4, 4), 4, 0.0)


@pytest.mark.parametrize(("n", "width"), [(1, 5), (2, 1), (5, 33), (8, 64), (16, 3)])
def test_stream_counts(on, n, width):
    draw = on.draw()
    on.check(hmops.mhc_post, *post_operands(draw, 3, n, width), n)
    on.check(pre, *projection_operands(draw, 3, n, width), n)
    on.check(head, *projection_operands(draw, 3, n, width), n)


@both_widths
def test_a_zero_projection_leaves_only_the_biases(on, width):
    x, phi, alpha, beta, gamma = projection_operands(on.draw(), 2, 4, width)
    operands = torch.ones_like(x), torch.zeros_like(phi), alpha, torch.zeros_like(beta), 4
    y, h_post, h_res, _ = on.forward(hmops.mhc_pre, *operands, 20, 1e-6, 2.0**-5, gamma)
    assert_values(y, 4 * (0.5 + 2.0**-5))
    assert_values(h_post, 1.0)
    assert_values(h_res, (1 - 2.0**-5) / 4)


@both_widths
@pytest.mark.parametrize("scale", [0.0, 1e-3, 300.0])
def test_zero_small_and_large_tokens(on, width, scale):
    """The squares of the large ones overflow float16."""
    x, *parameters = projection_operands(on.draw(), 3, 4, width)
    on.check(pre, x * scale, *parameters)


@both_widths
def test_the_residual_is_x_itself_and_its_cotangent_is_added(on, width):
    x, *parameters = on.place(projection_operands(on.draw(), 3, 4, width))
    with on.forced():
        assert pre(x.requires_grad_(), *parameters)[3].data_ptr() == x.data_ptr()
    seed = torch.randn_like(x)
    _, (d_x, *others) = on.vjp(pre, x.detach(), *parameters, cotangents=[None, None, None, seed])
    assert torch.equal(d_x, seed.cpu())
    for gradient in others:
        assert_zero(gradient)


@both_widths
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0)], ids=str)
def test_any_leading_axes(on, width, leading):
    draw = on.draw()
    _, *parameters = projection_operands(draw, 1, 4, width)
    on.check(pre, draw(*leading, 4 * width), *parameters[:3], parameters[3].view(4, width))
    mixing = draw(*leading, 4, wide=True), draw(*leading, 4, 4, wide=True)
    on.check(hmops.mhc_post, draw(*leading, width), draw(*leading, 4 * width), *mixing, 4)


@both_widths
def test_parameters_in_a_narrow_dtype(on, width):
    narrow = on.target.dtypes[-1]
    x, *parameters = projection_operands(on.draw(), 3, 4, width)
    on.check(pre, x, *(parameter.to(narrow) for parameter in parameters))
    x, streams, h_post, h_res = post_operands(on.draw(), 3, 4, width)
    on.check(hmops.mhc_post, x, streams, h_post.to(narrow), h_res.to(narrow), 4)


@both_widths
def test_a_nan_token_touches_no_other(on, width):
    def layer(x, *parameters):
        y, h_post, h_res, residual = pre(x, *parameters)
        return hmops.mhc_post(y, residual, h_post, h_res, 4)

    clean, *parameters = projection_operands(on.draw(), 3, 4, width)
    dirty = clean.clone()
    dirty[1, 2] = torch.nan
    (expected,), (d_expected, *_) = on.vjp(layer, clean, *parameters)
    (out,), (d_x, *_) = on.vjp(layer, dirty, *parameters)
    assert out[1].isnan().all()
    assert torch.equal(out[::2], expected[::2])
    assert torch.equal(d_x[::2], d_expected[::2])


def tangent(on, function, operands, moved):
    """Of `function`'s outputs, when only the operand at `moved` has a tangent."""

    def along(*operands):
        def of_one(value):
            return function(*operands[:moved], value, *operands[moved + 1 :])

        with torch.enable_grad():
            return torch.func.jvp(of_one, (operands[moved],), (torch.ones_like(operands[moved]),))[1]

    return on.forward(along, *operands)


def with_inf(operands, position):
    operands = [operand.clone() for operand in operands]
    operands[position].view(-1)[0] = torch.inf
    return operands


PARTNERS = {0: 2, 1: 3, 2: 0, 3: 1}  # mhc_post multiplies x by h_post, and residual by h_res


@pytest.mark.parametrize("moved", PARTNERS)
def test_posts_tangent_ignores_an_inf_that_it_does_not_depend_on(on, moved):
    def post(*operands):
        return hmops.mhc_post(*operands, 4)

    operands = spoilt = post_operands(on.draw(), 2)
    for position in set(PARTNERS) - {PARTNERS[moved]}:
        spoilt = with_inf(spoilt, position)
    assert_values(tangent(on, post, spoilt, moved), tangent(on, post, operands, moved), 0)


@pytest.mark.parametrize("moved", PARTNERS)
def test_an_inf_cotangent_of_post_reaches_only_the_gradient_that_moves(on, moved):
    def gradients(*operands):
        return torch.func.vjp(lambda *inputs: hmops.mhc_post(*inputs, 4), *operands[:4])[1](operands[4])

    operands = post_operands(on.draw(), 2)
    for position, found in enumerate(tangent(on, gradients, with_inf((*operands, operands[1]), 4), moved)):
        assert bool(found.any()) == (position == PARTNERS[moved])


@pytest.mark.parametrize("position", [1, 2], ids=["phi", "alpha"])
def test_a_gate_that_an_inf_saturates_has_a_finite_tangent_along_beta(on, position):
    operands = with_inf(projection_operands(on.draw(), 2), position)
    assert tangent(on, head, operands, 3).isfinite().all()
