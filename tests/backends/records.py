"""The catalogue, and calls inside the limits of the vendor's kernels, which decline most of the catalogue."""

import pytest
import torch

import hmops
from hmops.testing._catalogue import RECORDS, Record

STREAMS, WIDTH = 4, 128


def projection_operands(draw, tokens, n=STREAMS, width=WIDTH):
    """x, phi, alpha, beta and gamma."""
    rows, features = n * n + 2 * n, n * width
    parameters = draw(rows, features, scale=features**-0.5, wide=True), draw(3, wide=True), draw(rows, wide=True)
    return draw(tokens, features), *parameters, 1 + draw(features, scale=0.2, wide=True)


def post_operands(draw, tokens, n=STREAMS, width=WIDTH):
    return draw(tokens, width), draw(tokens, n * width), draw(tokens, n, wide=True), draw(tokens, n, n, wide=True)


def dsa_operands(draw, queries, keys, vendor, key_heads=2):
    """The indexer's q, k and w, then the teacher's q, k and ropes. `queries` and `keys` are the token axes."""
    index_heads, index_width, heads, key_heads, width, rope = (
        (8, 128, 32, 32, 128, 64) if vendor else (3, 6, 4, key_heads, 5, 2)
    )
    small = index_width**-0.5  # the vendor's value is exact only while no probability is below 1e-8
    indexer = draw(*queries, index_heads, index_width, scale=small), draw(*keys, 1, index_width)
    teacher = draw(*queries, heads, width, scale=small), draw(*keys, key_heads, width)
    ropes = draw(*queries, heads, rope, scale=small), draw(*keys, 1, rope)
    return *indexer, draw(*queries, index_heads, scale=0.5), *teacher, *ropes


def dsa_loss(q, k, w, query, key, query_rope, key_rope, query_lengths=None, key_lengths=None, **options):
    """The loss as attention kernels feed it, with the teacher's statistics given."""
    teacher = query, key, query_rope, key_rope
    ends = [None if ends is None else torch.as_tensor(ends) for ends in (query_lengths, key_lengths)]
    if options.get("layout") == "BSND":
        ends = [None if lengths is None else lengths.unsqueeze(-1) for lengths in ends]
    statistics = torch.ops.hmops.dsa_dense_attention_lse(*teacher, *ends, 0.7, backend="reference")
    options |= {"query_rope": query_rope, "key_rope": key_rope}
    options |= {"query_lengths": query_lengths, "key_lengths": key_lengths}
    return hmops.dsa_dense_indexer_kl_loss(q, k, w, query, key, *statistics, None, scale=0.7, **options)


def _packed(draw, tokens):
    ends = torch.tensor([2, tokens]), torch.tensor([3, tokens + 2])
    return *dsa_operands(draw, (tokens,), (tokens + 2,), vendor=True), *ends


VENDOR_SIZED = (
    Record(
        "vendor_mhc_pre",
        lambda x, phi, alpha, beta, gamma: hmops.mhc_pre(x, phi, alpha, beta, STREAMS, gamma=gamma),
        projection_operands,
        5,
    ),
    Record(
        "vendor_mhc_pre-no_gamma",
        lambda *tensors: hmops.mhc_pre(*tensors, 6, 3, 1e-2, 1e-3),
        lambda draw, tokens: projection_operands(draw, tokens, 6, 16)[:4],
        4,
    ),
    Record("vendor_mhc_post", lambda *tensors: (hmops.mhc_post(*tensors, STREAMS),), post_operands, 4),
    Record(
        "vendor_dsa_lse",
        lambda q, k, w, *ends: hmops.dsa_dense_indexer_lse(q, k, w, query_lengths=ends[0], key_lengths=ends[1]),
        lambda draw, tokens: (*_packed(draw, tokens)[:3], *_packed(draw, tokens)[-2:]),
        0,
    ),
    Record("vendor_dsa_loss", lambda *tensors: (dsa_loss(*tensors, loss_coefficient=0.3),), _packed, 3),
    Record(
        "vendor_dsa_loss-bsnd",
        lambda *tensors: (dsa_loss(*tensors, layout="BSND"),),
        lambda draw, tokens: dsa_operands(draw, (2, tokens // 2), (2, tokens // 2 + 1), vendor=True),
        3,
    ),
)


def each_of(records):
    return pytest.mark.parametrize("record", records, ids=lambda record: record.name)


each_record = each_of((*RECORDS, *VENDOR_SIZED))
both_sizes = pytest.mark.parametrize("vendor", [False, True], ids=["odd", "vendor"])
