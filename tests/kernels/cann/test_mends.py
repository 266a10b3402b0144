"""The vendor's traps that the shared backend suite does not reach, and what is left unmended."""

import itertools

import pytest
import torch

import hmops
from hmops.core.dispatch import backends
from hmops.kernels import cann
from hmops.testing import check_backends
from hmops.testing._catalogue import Draw
from tests.backends.records import dsa_loss, dsa_operands, projection_operands
from tests.kernels.cann.calls import NAMED, primitive_calls
from tests.kernels.cann.doubles import installed
from tests.repeats import repeats


@pytest.fixture
def vendor_calls():
    with installed("A2", omni=True) as calls:
        yield calls


@pytest.fixture
def draw():
    return Draw(torch.float16, "cpu", 0)


def check(op, *args, **kwargs):
    check_backends(op, args, kwargs, backends=["cann"], variants=False)


@pytest.mark.parametrize(("rows", "inner", "columns"), list(itertools.product((1, 3), repeat=3)))
def test_axes_of_size_one_do_not_look_transposed(vendor_calls, draw, rows, inner, columns):
    for x in (draw(rows, inner), draw(inner, rows).T):
        check(hmops.grouped_matmul, x, draw(2, columns, inner).mT, None, [0, rows])
        check(hmops.grouped_matmul, x, draw(columns, inner).T, None, [inner], 2, 1)


@pytest.mark.parametrize(
    "name",
    [
        "grouped_matmul",
        "grouped_matmul-main_grad",
        "mhc_pre-4x256",
        "mhc_post-4x256",
        "sinkhorn",
        "swiglu-limit-10",
        "dsa_dense_indexer_lse-8x128",
        "moe_token_permute",
        "moe_token_unpermute",
    ],
)
def test_the_bindings_add_no_rounding_of_their_own(name, monkeypatch):
    """These doubles round once, so here cann can be held to the other backends' tolerance.

    The fused mhc_pre is left out: it rounds d_x before the residual's gradient can be added.
    """
    exact = {op: [kernel._replace(rounds_inside=False) for kernel in listed] for op, listed in cann.kernels().items()}
    monkeypatch.setattr(cann, "kernels", lambda: exact)
    with installed("A2", omni=True, ops_transformer=name != "mhc_pre-4x256"):
        check(NAMED[name].call, *NAMED[name].args(torch.bfloat16))


def test_a_transposed_weight_is_not_copied(draw):
    weight, addresses = draw(2, 5, 6).mT, []

    def spy(name, op):
        return lambda x, weight, **options: addresses.append(weight[0].data_ptr()) or op(x, weight, **options)

    with installed("A2", adapt=spy), hmops.backend("cann"):
        hmops.grouped_matmul(draw(3, 6), weight, None, [1, 3])
    assert addresses == [weight.data_ptr()]


def test_a_strided_main_grad_gets_the_sum(vendor_calls):
    weight = torch.ones(2, 3, 4, dtype=torch.bfloat16, requires_grad=True)
    weight.main_grad = torch.ones(4, 3, 2).permute(2, 1, 0)
    with hmops.backend("cann"):
        hmops.grouped_matmul(weight.new_ones(7, 3), weight, None, [2, 5], 0, 1, gemm_fusion=True).sum().backward()
    assert weight.main_grad.flatten(1).tolist() == [[3] * 12, [6] * 12]


def test_parameters_in_the_other_narrow_dtype(vendor_calls, draw):
    q, k, w, *teacher = dsa_operands(draw, (3,), (3,), vendor=True)
    check(dsa_loss, q, k, w.bfloat16(), *teacher, [3], [3])
    streams, mixing = draw(3, 64), draw(3, 4, 4).bfloat16()
    check(hmops.mhc_post, streams[:, :16], streams, mixing[:, 0], mixing, 4)


@pytest.mark.parametrize(
    ("query_ends", "key_ends", "launches"),
    [
        ([1, 1, 4, 6], [2, 2, 5, 8], 1),  # an empty document leaves no gap
        ([2, 2, 5], [2, 4, 8], 2),  # keys with no query
        ([2, 4, 6], [3, 3, 8], 2),  # queries with no key
        ([1, 5, 6], [1, 3, 7], 2),  # more queries than keys
        (range(1, 257), range(1, 257), 1),
        (range(2, 516, 2), range(2, 516, 2), 2),
    ],
)
def test_documents_share_a_launch_where_they_adjoin(vendor_calls, draw, query_ends, key_ends, launches):
    q, k, w = draw(query_ends[-1], 8, 128), draw(key_ends[-1], 1, 128), draw(query_ends[-1], 8, scale=0.03)
    check(hmops.dsa_dense_indexer_lse, q, k, w, query_lengths=query_ends, key_lengths=key_ends)
    assert len(vendor_calls) == launches


def test_the_loss_sums_every_launch(vendor_calls, draw):
    check(dsa_loss, *dsa_operands(draw, (6,), (8,), vendor=True), [2, 2, 6], [3, 4, 8])


@pytest.mark.parametrize("lengths", ["query_lengths", "key_lengths"])
def test_bsnd_with_one_list_of_lengths(vendor_calls, draw, lengths):
    check(dsa_loss, *dsa_operands(draw, (2, 3), (2, 4), vendor=True), layout="BSND", **{lengths: [2, 3]})


def test_no_ropes(vendor_calls, draw):
    check(dsa_loss, *dsa_operands(draw, (3,), (4,), vendor=True)[:5], None, None, [3], [4])


def test_a_sharp_indexer_lowers_the_loss_but_not_its_gradient(vendor_calls):
    """One query, a teacher of [½, ½], and scores [0, 32]. The vendor takes log y = -32 as log 1e-8."""
    q, k, teacher = torch.zeros(1, 8, 128).half(), torch.zeros(2, 1, 128).half(), torch.zeros(2, 32, 128).half()
    q[0, 0, 0], k[1, 0, 0] = 1, 32
    results = {}
    for name in ("reference", "cann"):
        w = torch.ones(1, 8, requires_grad=True)
        with hmops.backend(name):
            loss = dsa_loss(q, k, w, teacher[:1], teacher, None, None, [1], [2])
        results[name] = loss.item(), torch.autograd.grad(loss, w)[0][0, 0].item()
    assert results["reference"] == pytest.approx((15.306853, 16))
    assert results["cann"] == pytest.approx((8.517193, 16))


@pytest.mark.parametrize("name", ["mhc_pre-4x256", "dsa_dense_indexer_kl_loss-32x128", "moe_token_permute"])
@pytest.mark.parametrize("other", ["reference", "triton"])
@pytest.mark.parametrize("cann_first", [True, False])
@repeats("the reference's residuals", lambda other, name: other == "triton" and name.startswith("dsa_dense"))
def test_a_backward_takes_another_backends_residuals(vendor_calls, name, other, cann_first):
    if other == "triton" and (reason := backends.load(other).unavailable(torch.device("cpu"))):
        pytest.skip(f"triton {reason}")
    forward, backward = ("cann", other) if cann_first else (other, "cann")
    calls = [call for call in primitive_calls(NAMED[name], forward) if call.primitive.name.endswith("_backward")]
    assert calls
    for call in calls:
        results = call.primitive.op(*call.args, backend=backward)
        for result, expected in zip(results if len(call.outputs) > 1 else [results], call.outputs, strict=True):
            torch.testing.assert_close(result, expected, rtol=0, atol=2**-9 * float(expected.abs().max()))


@pytest.mark.filterwarnings("ignore:.*falls back to the slow reference")
def test_a_declined_backward_goes_to_the_next_backend(draw, monkeypatch):
    monkeypatch.setitem(backends.ORDER, "cpu", ("cann",))
    x, *parameters, _ = projection_operands(draw, 3, width=48)
    with installed("950") as calls:
        check_backends(hmops.mhc_pre, (x, *parameters, 4), backends=["auto"], variants=False)
    assert "npu_mhc_pre" in calls
    assert "npu_mhc_pre_backward" not in calls


def test_swiglus_limit_does_not_hide_a_nan_in_the_gradient(vendor_calls):
    check(hmops.swiglu, torch.tensor([[torch.nan, 1, 9, 1, torch.nan, 1]]), limit=7.0)


def test_unchecked_rows_are_clamped_before_the_vendors_permute_backward():
    d_permuted, rows = torch.arange(3.0).view(3, 1), torch.tensor([9, -4, 1], dtype=torch.int32)
    with installed("A2"):
        d_tokens = torch.ops.hmops.moe_token_permute_backward(
            d_permuted, rows, d_permuted, rows.view(3, 1), [True], backend="cann"
        )
    assert d_tokens.flatten().tolist() == [2, 0, 1]
