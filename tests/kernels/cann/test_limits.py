"""Each limit from both sides. Meta tensors make the large sizes free."""

import re
from functools import partial

import pytest
import torch

import hmops
from tests.kernels.cann.doubles import installed

BF16, F32 = torch.bfloat16, torch.float32


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def matmul(groups=2, rows=3, inner=4, columns=5):
    return hmops.grouped_matmul(
        empty(rows, inner), empty(groups, inner, columns), None, empty(groups, dtype=torch.int32)
    )


def outer(groups=2, rows=3, inner=4, columns=5):
    return hmops.grouped_matmul(empty(rows, inner), empty(inner, columns), None, empty(groups, dtype=torch.int32), 2)


def pre(n=4, width=64, dtype=BF16):
    rows = n * n + 2 * n
    return hmops.mhc_pre(empty(2, n * width, dtype=dtype), empty(rows, n * width), empty(3), empty(rows), n)


def post(n=4, width=64, dtype=BF16):
    return hmops.mhc_post(
        empty(2, width, dtype=dtype), empty(2, n * width, dtype=dtype), empty(2, n), empty(2, n, n), n
    )


def sinkhorn(n=4, iterations=20, tokens=2):
    return hmops.sinkhorn(empty(tokens, n, n), iterations)


def lse(heads=8, width=128, keys=4, dtype=BF16):
    q, k = empty(1, 4, heads, width, dtype=dtype), empty(1, keys, 1, width, dtype=dtype)
    return hmops.dsa_dense_indexer_lse(q, k, empty(1, 4, heads), layout="BSND")


def loss(heads=32, group=1, width=128, rope=64, dtype=BF16):
    indexer = empty(1, 4, 8, 128), empty(1, 4, 1, 128), empty(1, 4, 8)
    teacher = empty(1, 4, heads, width, dtype=dtype), empty(1, 4, heads // group, width, dtype=dtype)
    attention, own = [empty(1, heads // group, 4, group, dtype=F32)] * 2, [empty(1, 1, 4, dtype=F32)] * 2
    ropes = dict.fromkeys(("query_rope", "key_rope"), rope and empty(1, 4, 1, rope, dtype=dtype))
    return hmops.dsa_dense_indexer_kl_loss(*indexer, *teacher, *attention, own, scale=1.0, layout="BSND", **ropes)


def attention(
    heads=2, width=512, rope=None, dtype=BF16, queries=4, entries=4, ratio=1, slots=3, window=None, **options
):
    def operands(width):
        return empty(1, queries, heads, width, dtype=dtype), empty(1, entries, 1, width, dtype=dtype)

    ropes = operands(rope) if rope else (None, None)
    indices, ends = slots and empty(queries, 1, slots, dtype=torch.int32), empty(1, dtype=torch.int32)
    options |= {"compress_ratio": ratio, "sliding_window": window, "window_kv": window and empty(1, 4096, 1, width)}
    return hmops.dsa_sparse_attention(*operands(width), *ropes, indices, 1.0, ends, ends, **options)


v32 = partial(attention, entries=2**14, slots=2048, from_indexer=True)
v4 = partial(attention, entries=2**14, ratio=4, slots=512, window=128, from_indexer=True)


def top_k(heads=64, width=128, ratio=1, slots=2048):
    operands = empty(1, 4, heads, width), empty(1, 2**14, 1, width), empty(1, 4, heads)
    ends = empty(1, dtype=torch.int32)
    return hmops.dsa_indexer(*operands, ends, ends, slots, compress_ratio=ratio)


def sparse_loss(heads=64, slots=512, entries=2**14):
    indexer = empty(1, 4, heads, 128), empty(1, entries, 1, 128), empty(1, 4, heads)
    teacher = empty(1, 4, 2, 512), empty(1, entries, 1, 512), empty(4, 1, slots, dtype=torch.int32)
    statistics, ends = [empty(1, 4, 2, dtype=F32)] * 2, [empty(1, dtype=torch.int32)] * 2
    return hmops.dsa_kl_loss(
        *indexer, *teacher, *statistics, None, None, *ends, 1.0, 1.0, compress_ratio=4, from_indexer=True
    )


def permute(tokens=2, top_k=1):
    return hmops.moe_token_permute(empty(tokens, 8), empty(tokens, top_k, dtype=torch.int64))


def unpermute(top_k=1):
    return hmops.moe_token_unpermute(empty(top_k, 8), empty(top_k, dtype=torch.int32), empty(1, top_k))


def swiglu(limit):
    return hmops.swiglu(empty(2, 8), limit=limit)


LIMITS = [
    ("A2", matmul, "groups", 1024, 1025, "needs G up to 1024, not 1025"),
    ("A2", matmul, "inner", 65535, 65536, "needs K up to 65535, not 65536"),
    ("950", matmul, "columns", 65535, 65536, "needs N up to 65535, not 65536"),
    ("A2", outer, "groups", 1024, 1025, "needs G up to 1024, not 1025"),
    ("A2", outer, "rows", 65535, 65536, "needs M up to 65535, not 65536"),
    ("A2", outer, "columns", 65535, 65536, "needs N up to 65535, not 65536"),
    ("950", pre, "n", 8, 5, "needs n in 4, 6, 8, not 5"),
    ("950", pre, "width", 16, 24, "needs D a multiple of 16, not 24"),
    ("950", pre, "width", 16384, 16448, "needs D up to 16384, not 16448"),
    ("950", pre, "dtype", torch.float16, F32, "needs x in bfloat16, float16, not float32"),
    ("950", post, "n", 6, 2, "needs n in 4, 6, 8, not 2"),
    ("950", post, "dtype", torch.float16, F32, "needs x in bfloat16, float16, not float32"),
    ("A3", pre, "width", 16, 24, "needs D a multiple of 16, not 24"),
    ("A3", pre, "width", 16368, 16400, "needs n·D up to 65535, not 65600"),
    ("A3", post, "width", 16368, 16400, "needs n·D up to 65535, not 65600"),
    ("A3", sinkhorn, "n", 6, 16, "needs n in 4, 6, 8, not 16"),
    ("950", sinkhorn, "iterations", 100, 101, "needs sinkhorn_iters up to 100, not 101"),
    ("950", sinkhorn, "tokens", 65536, 65537, "needs tokens up to 65536, not 65537"),
    ("A2", lse, "heads", 64, 4, "needs Hi in 8, 16, 32, 64, not 4"),
    ("A2", lse, "width", 128, 64, "needs Di = 128, not 64"),
    ("A2", lse, "keys", 131072, 131073, "needs keys up to 131072, not 131073"),
    ("A2", lse, "dtype", torch.float16, F32, "needs index_query in bfloat16, float16, not float32"),
    ("A3", loss, "heads", 128, 16, "needs N in 32, 64, 128, not 16"),
    ("A3", loss, "group", 1, 2, "needs Nkv = N = 32, not 16"),
    ("A3", loss, "width", 128, 192, "needs D = 128, not 192"),
    ("A3", loss, "rope", None, 32, "needs Dr = 64, not 32"),
    ("A3", loss, "dtype", BF16, torch.float16, "needs query's dtype = bfloat16, not float16"),
    ("A2", attention, "heads", 128, 48, "needs N in 1, 2, 4, 8, 16, 32, 64, 128, not 48"),
    ("A3", attention, "width", 512, 576, "needs D = 512, not 576"),
    ("A2", attention, "rope", 64, 32, "needs Dr = 64, not 32"),
    ("A2", attention, "dtype", torch.float16, F32, "needs the queries in bfloat16, float16, not float32"),
    ("A2", partial(attention, entries=8193), "slots", 8193, None, "needs topk_indices for compressed_kv"),
    ("950", v32, "from_indexer", True, False, "needs from_indexer=True"),
    ("950", v32, "slots", 8192, 8193, "needs K up to 8192, not 8193"),
    ("950", v4, "ratio", 128, 129, "needs r up to 128, not 129"),
    ("A2", top_k, "heads", 64, 65, "needs Hi up to 64, not 65"),
    ("A2", top_k, "width", 128, 64, "needs Di = 128, not 64"),
    ("A2", top_k, "slots", 8192, 8193, "needs K up to 8192, not 8193"),
    ("A3", partial(top_k, ratio=4), "slots", 2048, 2049, "needs K up to 2048, not 2049"),
    ("A3", partial(top_k, ratio=4), "heads", 64, 32, "needs Hi = 64, not 32"),
    ("A3", top_k, "ratio", 128, 3, "needs r in 1, 2, 4, 8, 16, 32, 64, 128, not 3"),
    ("A2", sparse_loss, "heads", 8, 4, "needs Hi in 8, 16, 32, 64, not 4"),
    ("A2", sparse_loss, "slots", 8192, 256, "needs K in 512, 1024, 2048, 4096, 8192, not 256"),
    ("A2", sparse_loss, "entries", 2**19, 2**19 + 1, "needs entries up to 524288, not 524289"),
    ("950", sparse_loss, "slots", 2048, 4096, "needs K up to 2048, not 4096"),
    ("A2", attention, "window", 2048, 2049, "needs a window up to 2048, not 2049"),
    ("A2", attention, "queries", 2**24, 2**24 + 1, "needs tokens up to 16777216, not 16777217"),
    ("A2", partial(attention, ratio=4), "entries", 2**22, 2**22 + 1, "needs tokens up to 16777216, not 16777220"),
    ("A2", permute, "top_k", 512, 513, "needs K up to 512, not 513"),
    ("950", permute, "tokens", 2**24 - 2, 2**24 - 1, "needs T·K up to 16777214, not 16777215"),
    ("A3", unpermute, "top_k", 512, 513, "needs K up to 512, not 513"),
    ("A2", swiglu, "limit", 7.0, 1.1, "needs a limit that x's dtype holds exactly, not 1.1"),
]


def reasons(chip, call, omni=True, **options):
    """Why cann would decline the first primitive and, if there is one, its backward."""
    with installed(chip, omni, device="meta"), hmops.backend("cann"):
        explanation = hmops.explain(call, **options)
    return [choice.declined.get("cann") for choice in (explanation.forward[0], *explanation.backward[:1])]


@pytest.mark.parametrize(("chip", "call", "option", "inside", "outside", "reason"), LIMITS)
def test_limit(chip, call, option, inside, outside, reason):
    assert reasons(chip, call, **{option: inside})[0] is None
    forward, *backward = reasons(chip, call, **{option: outside})
    assert reason in re.split(r" \(for [\w ]+\)(?:, or )?", forward)
    assert all(backward)


@pytest.mark.parametrize(
    ("call", "option", "inside", "outside", "reason"),
    [
        (v32, "slots", 3072, 1536, "needs K in 1024, 2048, 3072, 4096, 5120, 6144, 7168, 8192, not 1536"),
        (v32, "entries", 2**17, 2**17 + 1, "needs keys up to 131072, not 131073"),
        (v4, "slots", 1024, 2048, "needs K in 512, 1024, not 2048"),
        (v4, "window", 128, 64, "needs a window of 128, not 64"),
        (v4, "ratio", 4, 8, "needs r = 4, not 8"),
        (v4, "from_indexer", True, False, "needs from_indexer=True"),
    ],
)
def test_the_attentions_backward_has_narrower_limits_than_its_forward(call, option, inside, outside, reason):
    assert reasons("A2", call, **{option: inside}) == [None, None]
    forward, backward = reasons("A2", call, **{option: outside})
    assert forward is None
    assert reason in backward


def test_the_950s_backward_needs_a_coarser_width_than_its_forward():
    assert reasons("950", pre, width=48) == [None, "needs D a multiple of 64, not 48"]
    assert reasons("A2", pre, width=48) == [None, None]


def test_what_is_not_limited():
    assert reasons("A2", matmul, rows=2**20) == reasons("A2", outer, inner=2**20) == [None]
    assert reasons("950", post, width=20001) == reasons("950", permute, top_k=513) == [None, None]


@pytest.mark.parametrize("call", [pre, post])
def test_mhc_on_a2_and_a3_without_omni(call):
    assert reasons("A2", call, False, width=128) == reasons("A3", call, False, width=99968) == [None, None]
    for options, reason in [
        ({"width": 128, "n": 6}, "needs n = 4, not 6"),
        ({"width": 192}, "needs D a multiple of 128, not 192"),
        ({"width": 100096}, "needs D up to 100000, not 100096"),
    ]:
        assert [found.startswith(reason) for found in reasons("A3", call, False, **options)] == [True, True]


def test_what_cann_has_for_a_chip_is_used():
    assert reasons("950", loss) == [None, None]
    assert reasons("A2", sinkhorn, omni=False)[0] == (
        "needs omni_training_custom_ops, which is not installed (for omni_training_custom_ops),"
        " or needs npu_mhc_sinkhorn, which the installed CANN lacks for the A2 (for torch_npu)"
    )
