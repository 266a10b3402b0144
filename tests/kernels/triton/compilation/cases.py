"""The calls whose launches are compiled: real models' shapes, the largest that each kernel accepts, and small odd ones.

A case takes `new(*shape, dtype=None)`, which makes a meta tensor, and returns the outputs to differentiate.
"""

from functools import partial

import torch

import hmops

WIDE = torch.float32


def gate(new, tokens, hidden, experts, top_k, vision=False, **options):
    if vision:
        options |= {"vision_bias": new(experts, dtype=WIDE), "image_mask": new(tokens, dtype=torch.bool)}
    options |= {"top_k": top_k, "routed_scaling_factor": 2.5}
    bias = new(experts, dtype=WIDE)
    if hidden is None:
        return hmops.mega_gate_route(new(tokens, experts), bias, **options)
    logits, weights, _ = hmops.mega_gate(new(tokens, hidden), new(experts, hidden), bias, **options)
    return (logits, weights) if vision else (weights,)


def experts(new, rows, groups, depth, columns, bias=False, transposed=False, fused=False):
    """With a bias, the list is also of the other kind and dtype."""
    owner = new(groups, columns, depth) if transposed else new(groups, depth, columns)
    if fused:
        owner.main_grad = new(*owner.shape, dtype=WIDE).detach()
    weight = owner.mT if transposed else owner
    bias, entries = (new(groups, columns), torch.int32) if bias else (None, torch.int64)
    group_list = new(groups, dtype=entries)
    return (hmops.grouped_matmul(new(rows, depth), weight, bias, group_list, 0, int(bias is not None), fused, owner),)


def mhc(new, tokens, n, width):
    def parameters(rows, branches):
        return new(rows, n * width, dtype=WIDE), new(branches, dtype=WIDE), new(rows, dtype=WIDE)

    gamma = new(n * width, dtype=WIDE)
    y, h_post, h_res, residual = hmops.mhc_pre(new(tokens, n * width), *parameters(n * n + 2 * n, 3), n, gamma=gamma)
    return (hmops.mhc_head(hmops.mhc_post(y, residual, h_post, h_res, n), *parameters(n, 1), n),)


def sinkhorn(new, tokens, n):
    return (hmops.sinkhorn(new(tokens, n, n)),)


def dsa(new, tokens, indexer, attention, key_heads, rope=0, documents=None, train=True):
    """`tokens` is [T] or [B, S]; `indexer` and `attention` are each a count of heads and their width."""
    (index_heads, index_width), (heads, width) = indexer, attention
    options = {"layout": "TND" if len(tokens) == 1 else "BSND", "scale": 0.1}
    if documents:
        options |= dict.fromkeys(("query_lengths", "key_lengths"), new(documents, dtype=torch.int64))
    if rope:
        options |= {"query_rope": new(*tokens, heads, rope), "key_rope": new(*tokens, 1, rope)}
    student = new(*tokens, *indexer), new(*tokens, 1, index_width), new(*tokens, index_heads, dtype=WIDE)
    teacher = new(*tokens, *attention), new(*tokens, key_heads, width)
    with torch.set_grad_enabled(train):
        return (hmops.dsa_dense_indexer_kl_loss(*student, *teacher, None, None, None, **options),)


def moe(new, tokens, top_k, width, limit):
    permuted, order = hmops.moe_token_permute(new(tokens, 2 * width), new(tokens, top_k, dtype=torch.int64))
    return (hmops.moe_token_unpermute(hmops.swiglu(permuted, limit=limit), order, new(tokens, top_k, dtype=WIDE)),)


CASES = {
    **{
        f"gate-{e}-top{k}": partial(gate, tokens=4096, hidden=7168, experts=e, top_k=k)
        for e in (256, 384)
        for k in (6, 8, 1)
    },
    "gate-256-vision": partial(gate, tokens=4096, hidden=4096, experts=256, top_k=6, vision=True),
    "gate-odd": partial(gate, tokens=7, hidden=13, experts=11, top_k=3, vision=True),
    "route-sigmoid": partial(gate, tokens=4096, hidden=None, experts=256, top_k=8, vision=True, scoring_func="sigmoid"),
    "route-softmax": partial(gate, tokens=4096, hidden=None, experts=64, top_k=8, scoring_func="softmax"),
    "route-few": partial(gate, tokens=4096, hidden=None, experts=32, top_k=2, vision=True, scoring_func="softmax"),
    "route-largest": partial(gate, tokens=4096, hidden=None, experts=2048, top_k=512, vision=True),
    "experts-4096x2048": partial(experts, rows=32768, groups=32, depth=4096, columns=2048),
    "experts-bias": partial(experts, rows=32768, groups=32, depth=4096, columns=2048, bias=True),
    "experts-main-grad": partial(experts, rows=32768, groups=32, depth=4096, columns=2048, transposed=True, fused=True),
    "experts-odd": partial(experts, rows=10, groups=3, depth=7, columns=5, bias=True),
    "mhc-4x4096": partial(mhc, tokens=4096, n=4, width=4096),
    "mhc-4x7168": partial(mhc, tokens=4096, n=4, width=7168),
    "mhc-largest": partial(mhc, tokens=4096, n=16, width=4096),
    "mhc-odd": partial(mhc, tokens=7, n=3, width=5),
    "mhc-6x128": partial(mhc, tokens=4096, n=6, width=128),
    "mhc-2x4096": partial(mhc, tokens=4096, n=2, width=4096),
    "sinkhorn": partial(sinkhorn, tokens=4096, n=4),
    "dsa-128x192": partial(
        dsa, tokens=[8192], indexer=(64, 128), attention=(128, 128), key_heads=128, rope=64, documents=5
    ),
    "dsa-gqa-eval": partial(dsa, tokens=[2, 4096], indexer=(32, 64), attention=(32, 128), key_heads=8, train=False),
    "dsa-largest": partial(
        dsa, tokens=[2, 4096], indexer=(4, 256), attention=(16, 512), key_heads=1, rope=64, documents=2
    ),
    "dsa-odd": partial(dsa, tokens=[2, 7], indexer=(3, 6), attention=(4, 5), key_heads=2, rope=2, documents=2),
    "moe-4096": partial(moe, tokens=4096, top_k=8, width=2048, limit=10.0),
    "moe-odd": partial(moe, tokens=7, top_k=3, width=5, limit=None),
}
