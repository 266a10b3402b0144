"""The catalogue as parameters, and short forms of the families' operand builders."""

import pytest

from hmops.ops.dsa import cases as dsa
from hmops.ops.mhc import cases as mhc
from hmops.testing._catalogue import RECORDS, VENDOR_SIZED

STREAMS, WIDTH = 4, 128


def projection_operands(draw, tokens, n=STREAMS, width=WIDTH):
    return mhc.projection_operands(draw, tokens, n, width)


def post_operands(draw, tokens, n=STREAMS, width=WIDTH):
    return mhc.post_operands(draw, tokens, n, width)


def dsa_operands(draw, queries, keys, vendor, key_heads=2):
    """Unlike the catalogue's, the head weights have the queries' dtype."""
    heads = dsa.VENDOR_HEADS if vendor else dsa.ODD_HEADS._replace(key_heads=key_heads)
    q, k, w, *teacher = dsa.dense_operands(draw, queries, keys, heads)
    return q, k, w.to(q.dtype), *teacher


def dsa_loss(*tensors, **options):
    """Seven operands, then perhaps the lengths."""
    return dsa.dense_loss(
        *tensors[:7], **dict(zip(("query_lengths", "key_lengths"), tensors[7:], strict=False)), **options
    )


def each_of(records):
    return pytest.mark.parametrize("record", records, ids=lambda record: record.name)


each_record = each_of((*RECORDS, *VENDOR_SIZED))
both_sizes = pytest.mark.parametrize("vendor", [False, True], ids=["odd", "vendor"])
