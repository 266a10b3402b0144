"""Forward mode and Hessian-vector products by the explicit rules: where they run, their values and their memory."""

import itertools
from unittest import mock

import pytest
import torch
from torch.func import grad, jvp, vmap

import hmops
from hmops.core.autodiff import reference
from hmops.core.dispatch.observers import observe
from hmops.ops.gate.cases import gate
from hmops.ops.mhc.cases import projection_operands
from hmops.reference.dsa import chunks
from hmops.testing._records import Record
from tests.repeats import is_another_form, repeats
from tests.transforms.subject import Subject, pattern


def forward_mode(op, argnums):
    def program(*args):
        return jvp(lambda *xs: op.floats(*xs, *args[op.count :]), args[: op.count], directions(op, args))[1]

    return program


def forward_over_reverse(op, argnums):
    """Every input moves, also those whose gradients are not taken."""

    def program(*args):
        return jvp(lambda *xs: grad(op.loss, argnums)(*xs, *args[op.count :]), args[: op.count], directions(op, args))[
            1
        ]

    return program


def double_backward(op, argnums):
    def program(*args):
        args = [arg.detach().requires_grad_(i in argnums) for i, arg in enumerate(args)]
        leaves = [args[i] for i in argnums]
        gradients = torch.autograd.grad(op.loss(*args), leaves, create_graph=True)
        return torch.autograd.grad(gradients, leaves, [pattern(x, 1) for x in leaves])

    return program


def reverse_over_reverse(op, argnums):
    """Unlike `double_backward` it records a graph of the product itself, and differentiates by every input."""

    def along(*args):
        return sum((pattern(g, 1) * g).sum() for g in grad(op.loss, argnums)(*args))

    return grad(along, op.argnums)


def transposed_double_backward(op, argnums):
    def program(*args):
        def loss(*leaves):
            return op.loss(*[dict(zip(argnums, leaves, strict=True)).get(i, arg) for i, arg in enumerate(args)])

        leaves = tuple(args[i] for i in argnums)
        return torch.autograd.functional.hvp(loss, leaves, tuple(pattern(x, 1) for x in leaves))[1]

    return program


def reverse_over_forward(op, argnums):
    def along(*args):
        return jvp(lambda *xs: op.loss(*xs, *args[op.count :]), args[: op.count], directions(op, args))[1]

    return grad(along, argnums)


def directions(op, args):
    return tuple(pattern(x, 1) for x in args[: op.count])


PRODUCTS = [forward_over_reverse, double_backward, reverse_over_reverse]
TRANSPOSED = [transposed_double_backward, reverse_over_forward]
each_way = pytest.mark.parametrize("way", [forward_mode, *PRODUCTS])


def sublayer(x, phi, alpha, beta, gamma):
    y, h_post, h_res, residual = hmops.mhc_pre(x, phi, alpha, beta, 2, sinkhorn_iters=3, gamma=gamma)
    return (hmops.mhc_head(hmops.mhc_post(y, residual, h_post, h_res, 2), phi[:2], alpha[:1], beta[:2], 2),)


def expert_layer(hidden, router, gate_up, down, bias):
    _, weights, experts = hmops.mega_gate(hidden, router, bias, top_k=2, routed_scaling_factor=1.5)
    return (hmops.moe_experts(hidden, experts, weights, gate_up, down, limit=1.5),)


def expert_operands(draw, tokens):
    return draw(tokens, 6), draw(4, 6), draw(4, 6, 10, scale=0.4), draw(4, 5, 6, scale=0.4), draw(4, scale=0.1)


LAYERS = [
    gate("gate", 6, 5, 2),
    Record("mhc", sublayer, lambda draw, tokens: projection_operands(draw, tokens, 2, 5), 5),
    Record("experts", expert_layer, expert_operands, 4),
]


def references_called(program, args):
    """Those that are differentiated, and those that run as a backend. Then every primitive's call."""
    spy = mock.Mock(wraps=reference.run_reference)
    with mock.patch.object(reference, "run_reference", spy), observe((calls := []).append):
        program(*args)
    differentiated = {call.args[0].name for call in spy.call_args_list if not call.args[0].is_tangent}
    return differentiated | {call.primitive.name for call in calls if call.backend == "reference"}, calls


@pytest.mark.parametrize("way", [forward_mode, *PRODUCTS, *TRANSPOSED])
@pytest.mark.parametrize("layer", LAYERS, ids=lambda record: record.name)
def test_no_reference_is_called(layer, way):
    op = Subject(layer)
    op.check(way(op, op.argnums))
    references, calls = references_called(way(op, op.argnums), op.args())
    assert references == set()
    assert {call.backend for call in calls} == {"cpu"}


def test_a_reference_would_be_noticed():
    x = torch.randn(1, 4, 3)

    def pooled(kv):
        return hmops.dsa_compress(kv, x, x[0, :2], None)[0]

    assert references_called(lambda: jvp(pooled, (x,), (x,)), ())[0] == {"dsa_compress"}
    assert references_called(hmops.swiglu, [torch.ones(2, 2).double()])[0] == {"swiglu"}


@pytest.mark.parametrize("way", PRODUCTS)
@pytest.mark.hands_kernels_something_new
@repeats("the same rules on the C++ backend", lambda target: target.backend == "reference")
@repeats("sinkhorn, with its Triton tangents", lambda target, op: target.slow and op.name != "sinkhorn")
def test_products_stay_on_a_forced_backend(op, way):
    op.check(way(op, op.argnums), tolerance=2e-4)  # as for the other second derivatives


@pytest.mark.parametrize("way", PRODUCTS)
def test_products_with_one_input_trained(float64_op, way):
    """Less is saved then, and some tangents are absent."""
    for i in float64_op.argnums:
        float64_op.check(way(float64_op, (i,)), tolerance=2e-4)


@pytest.mark.parametrize("layer", LAYERS, ids=lambda record: record.name)
def test_products_are_mapped_and_compiled(layer):
    op = Subject(layer)
    product = forward_over_reverse(op, op.argnums)
    op.check(vmap(product), op.stacked(2))
    op.check(torch.compile(product, backend="aot_eager", fullgraph=True), plain=product)


@pytest.mark.parametrize("way", TRANSPOSED)
@repeats("the op's first form", lambda float64_op: is_another_form(float64_op))
def test_transposed_products(float64_op, way):
    for argnums in float64_op.argnums, float64_op.argnums[-1:]:
        float64_op.check(way(float64_op, argnums), tolerance=2e-4)


@pytest.mark.parametrize("layer", LAYERS, ids=lambda record: record.name)
def test_vectorised_hessians(layer):
    op = Subject(layer)
    first, *rest = op.args(tokens=2)
    found = [torch.autograd.functional.hessian(lambda x: op.loss(x, *rest), first, vectorize=v) for v in (True, False)]
    torch.testing.assert_close(*found)


@each_way
@pytest.mark.parametrize("scoring_func", ["sqrtsoftplus", "sigmoid", "softmax"])
def test_the_gate_far_from_zero(scoring_func, way):
    op = Subject(gate("route", None, 4, 3, scoring_func=scoring_func))
    logits = torch.tensor(
        [[-50.0, -51, -52, -60], [1, 0, -torch.inf, -torch.inf], [50, 45, 0, -45], [-38, -41, -39, -70]]
    )
    if scoring_func == "sigmoid":
        logits[2, 0] = 3  # or two scores of 1 would tie
    op.check(way(op, (0,)), (logits, torch.zeros(4)))


def indexer(draw, tokens, ratio=1):
    return draw(1, tokens, 2, 4), draw(1, tokens // ratio, 1, 4), draw(1, tokens, 2)


def dense_loss(*operands):
    return (hmops.dsa_dense_indexer_kl_loss(*operands, None, None, None, scale=0.5, layout="BSND"),)


def attention(query, entries):
    return hmops.dsa_sparse_attention(query, entries, None, None, None, 0.5, None, None, compress_ratio=2)[:1]


def sparse_loss(index_query, index_key, weights, query, key):
    statistics = hmops.dsa_sparse_attention(query, key, None, None, None, 0.5, None, None, compress_ratio=2)[1:]
    operands = index_query, index_key, weights, query, key, None, *statistics
    return (hmops.dsa_kl_loss(*operands, None, None, None, None, 0.5, 1.0, compress_ratio=2),)


# Each query sees every earlier key, so that any array of pairs is quadratic.
OVER_PAIRS = [
    Record("dense-loss", dense_loss, lambda draw, n: (*indexer(draw, n), *indexer(draw, n)[:2]), 3),
    Record("attention", attention, lambda draw, n: indexer(draw, n, 2)[:2], 2),
    Record("sparse-loss", sparse_loss, lambda draw, n: (*indexer(draw, n, 2), *indexer(draw, n, 2)[:2]), 3),
]


def test_the_tangent_of_a_loss_over_many_tokens_does_not_overflow_float16():
    def tangent_in(dtype):
        ones, first = torch.ones(1, 1024, 1, 4, dtype=dtype), torch.zeros(1, 1024, 1, 4, dtype=dtype)
        first[0, 0] = 1
        queries, weights = 20 * ones.expand(-1, -1, 4, -1), torch.ones(1, 1024, 4)
        return jvp(lambda keys: dense_loss(queries, keys, weights, ones, 10 * first), (ones / 128,), (first,))[1][0]

    torch.testing.assert_close(tangent_in(torch.float16), tangent_in(torch.float32))


def peak_bytes(program, args):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        program(*args)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize("way", [forward_mode, *PRODUCTS, *TRANSPOSED])
@pytest.mark.parametrize("record", OVER_PAIRS, ids=lambda record: record.name)
def test_memory_is_linear_in_the_sequence(record, way, monkeypatch):
    op = Subject(record)
    program = way(op, op.argnums)
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 1 << 15)
    op.check(program, op.args(tokens=200), tolerance=2e-4)  # in a few pieces
    short, long = (peak_bytes(program, op.args(tokens=tokens)) for tokens in (256, 1024))
    assert long < 5 * short
