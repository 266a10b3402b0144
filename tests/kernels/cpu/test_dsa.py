"""The edges of the indexer loss's panels, blocks and tiles. tests/backends has the op's contract."""

import itertools

import pytest
import torch

import hmops
from hmops.kernels.cpu.extension import native
from hmops.ops.dsa.dense_primitives import attention_lse_op
from hmops.reference.dsa import dense_loss as reference
from hmops.testing import check_backends
from tests.backends.test_offsets import _buffer
from tests.kernels.cpu.products import each_dtype, isa, laid_out, threads, whole_numbers  # noqa: F401

# Queries and keys of each document. A panel has 8 to 32 queries, a block up to 128, and a tile 192 keys.
DOCUMENTS = {
    "short": [(1, 1), (0, 3), (8, 8), (15, 15), (4, 0), (16, 16), (17, 17), (33, 33), (0, 0), (20, 7)],
    "few_queries": [(2, 2), (3, 9), (4, 200), (5, 5), (34, 34), (36, 40)],
    "blocks": [(128, 128), (129, 129)],
    "tiles": [(193, 193), (40, 192)],
    "more_keys": [(1, 385), (35, 400)],
}


def draw(documents, dtype=torch.float32, index_heads=3, index_width=20, width=13, rope=6):
    """The tensors, followed by two rows of NaN padding, and the lengths. No dot is near the kink unless it is on it."""
    query_ends, key_ends = (list(itertools.accumulate(lengths)) for lengths in zip(*documents, strict=True))
    queries, keys = query_ends[-1] + 2, key_ends[-1] + 2
    tensors = [
        whole_numbers(queries, index_heads, index_width, dtype=dtype) / 4,
        whole_numbers(keys, 1, index_width, dtype=dtype) / 4,
        0.3 * torch.randn(queries, index_heads),
        *(
            torch.randn(s).to(dtype)
            for s in [(queries, 4, width), (keys, 2, width), (queries, 4, rope), (keys, 1, rope)]
        ),
    ]
    for tensor in tensors:
        tensor[-2:] = torch.nan
    return tensors, {"query_lengths": query_ends, "key_lengths": key_ends}


def loss(*tensors, **lengths):
    *operands, query_rope, key_rope = tensors
    return hmops.dsa_dense_indexer_kl_loss(
        *operands, None, None, None, scale=0.3, query_rope=query_rope, key_rope=key_rope, **lengths
    )


def step(tensors, lengths):
    indexer = [tensor.requires_grad_() for tensor in tensors[:3]]
    value = loss(*tensors, **lengths)
    return value, *torch.autograd.grad(value, indexer)


def check(tensors, lengths):
    for tensor in tensors[:3]:
        tensor.requires_grad_()
    check_backends(loss, tensors, lengths, backends=["cpu"], variants=False)


@pytest.mark.parametrize("name", DOCUMENTS)
def test_documents_around_the_edges(name):
    tensors, lengths = draw(DOCUMENTS[name])
    check_backends(hmops.dsa_dense_indexer_lse, tensors[:3], lengths, backends=["cpu"], variants=False)
    check_backends(
        attention_lse_op, [*tensors[3:], *map(torch.tensor, lengths.values()), 0.3], backends=["cpu"], variants=False
    )
    check(tensors, lengths)


@each_dtype
@pytest.mark.parametrize(("heads", "width"), [(1, 1), (2, 32), (9, 33), (65, 7)])
def test_heads_and_widths(dtype, heads, width):
    check(*draw([(37, 41), (1, 3)], dtype, heads, width, width, rope=width + 1))


@pytest.mark.parametrize("layout", ["rows", "transposed", "scattered"])
def test_strides_change_no_bit(layout):
    tensors, lengths = draw([(37, 41)], torch.bfloat16)
    strided = [laid_out(tensor.transpose(0, -2), layout).transpose(0, -2) for tensor in tensors]
    torch.testing.assert_close(step(strided, lengths), step(tensors, lengths), rtol=0, atol=0)


def test_tokens_that_lie_past_2_to_the_31():
    tensors, lengths = draw([(200, 200)], torch.bfloat16)
    tensors[2] = tensors[2].bfloat16()
    room = _buffer(torch.bfloat16, "cpu")
    far = [room[100 * i :].as_strided(t.shape, (3 * 2**22, *t.stride()[1:])).copy_(t) for i, t in enumerate(tensors)]
    torch.testing.assert_close(step([t.detach() for t in far], lengths), step(tensors, lengths), rtol=0, atol=0)


def test_the_indexer_and_the_attention_may_differ_in_dtype():
    tensors, lengths = draw([(20, 20)], torch.bfloat16)
    check([*tensors[:3], *(tensor.float() for tensor in tensors[3:])], lengths)


@pytest.mark.parametrize("count", [2, 5])
def test_threads_add_the_key_gradient_in_one_order(count):
    tensors, lengths = draw([(450, 450), (3, 3), (100, 300)])
    with threads(1):
        alone = step(tensors, lengths)
    with threads(count):
        first, *others = (step(tensors, lengths) for _ in range(4))
    torch.testing.assert_close(first, alone, rtol=1e-5, atol=1e-7)
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)


@pytest.mark.parametrize("spoiled", [0, 1, 2], ids=["index_query", "index_key", "head_weights"])
def test_a_nan_reaches_the_statistics_of_just_the_queries_that_meet_it(spoiled):
    tensors, lengths = draw([(200, 200), (9, 9)])
    tensors[spoiled][195] = torch.nan
    expected = reference.dsa_dense_indexer_lse(*tensors[:3], *map(torch.tensor, lengths.values()))
    torch.testing.assert_close(hmops.dsa_dense_indexer_lse(*tensors[:3], **lengths), expected, equal_nan=True)


@pytest.mark.parametrize("values", [[-5, 4, 2], [7, 2**63 - 1, 9]])
def test_bad_lengths_are_clamped_below_the_checks(values):
    operands = whole_numbers(1, 10, 2, 4), whole_numbers(1, 12, 1, 4), whole_numbers(1, 10, 2)
    ends, statistics = torch.tensor([values]), torch.full((2, 1, 1, 10), torch.nan).unbind()
    native.dsa_dense_indexer_lse(*operands, ends, ends, *statistics)
    torch.testing.assert_close(statistics, reference.dsa_dense_indexer_lse(*operands, ends, ends))
