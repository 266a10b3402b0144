"""What must hold whatever the reference says, each on the domain where it does. They run on the default backend."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import hmops
from hmops.testing import strategies
from hmops.testing._flat import FlatCall, gradients, normal_cotangents
from tests.testing.profiles import profile

FLOAT32 = {"dtypes": [torch.float32], "max_size": 35}
law = profile(30, 0.15)


@law
@given(strategies.mega_gate_route())
def test_weights_sum_to_the_scaling_factor(call):
    """Logits of size 1 keep the scores far above 1e-20."""
    weights, _ = call(normalize=True, normalize_top1=True)
    total = weights.sum(-1)
    assert_close(total, torch.full_like(total, call.keywords["routed_scaling_factor"]))


@law
@given(strategies.mega_gate_route(extreme=True), st.randoms(use_true_random=True))
def test_permuting_the_experts_permutes_the_choice(call, random):
    logits, bias = call.args
    groups = call.keywords.get("num_groups", 1)
    runs = torch.arange(len(bias)).view(groups, -1).tolist()  # which must stay together
    order = torch.tensor([e for run in random.sample(runs, groups) for e in random.sample(run, len(run))])
    moved = {"vision_bias": call.keywords["vision_bias"][order]} if "vision_bias" in call.keywords else {}
    if "expert_indices" in call.keywords:
        moved["expert_indices"] = order.argsort()[call.keywords["expert_indices"]]
    weights, indices = call.func(logits[:, order], bias[order], **call.keywords | moved)
    assert_close((weights, order[indices]), call())


@law
@given(strategies.sinkhorn(**FLOAT32))
def test_sinkhorns_columns_sum_to_one(call):
    """Logits within ±2 give every column a mass above e⁻⁴, so an eps of 1e-9 is lost in it."""
    mixing = hmops.sinkhorn(call.args[0].clamp(-2, 2), call.keywords["sinkhorn_iters"], 1e-9)
    assert (mixing > 0).all()
    assert_close(mixing.sum(-2), torch.ones(mixing.shape[:-1]))


@law
@given(strategies.mhc_post(**FLOAT32))
def test_mixing_whose_rows_sum_to_one_conserves_the_sum_of_the_streams(call):
    x, residual, h_post, h_res = call.args
    n = call.keywords["num_stream"]
    before, after = residual, hmops.mhc_post(x, residual, 0 * h_post, h_res.softmax(-1), n)
    assert_close(*(streams.unflatten(-1, (n, x.shape[-1])).sum(-2) for streams in (after, before)))


@law
@given(strategies.moe_token_permute())
def test_unpermute_undoes_permute(call):
    tokens, indices = call.args
    assert torch.equal(hmops.moe_token_unpermute(*call()), tokens.repeat_interleave(indices.shape[1], 0))


@law
@given(strategies.grouped_matmul(**FLOAT32))
def test_a_grouped_matmul_is_a_matmul_for_each_group(call):
    x, weight, bias = call.args
    groups = torch.as_tensor(call.keywords["group_list"])
    ends = (groups.cumsum(0) if call.keywords["group_list_type"] else groups).tolist()
    y = call()
    for g, part in enumerate(map(slice, [0, *ends], ends)):
        if call.keywords["group_type"] == 2:
            assert_close(y[g], x[:, part] @ weight[part], rtol=0, atol=1e-4)
        else:
            assert_close(y[part], x[part] @ weight[g] + (0 if bias is None else bias[g]), rtol=0, atol=1e-4)


@law
@given(strategies.dsa_dense_indexer_kl_loss(max_size=35))
def test_the_loss_is_not_negative(call):
    assert call() >= -1e-6


def _documents(call):
    """Where each document's queries and keys lie, and the number of tokens that the loss is a mean over."""
    (q, k, *_), options = call.args, call.keywords
    lengths = [torch.as_tensor(options[name]).tolist() for name in ("query_lengths", "key_lengths") if name in options]
    if options["layout"] == "TND":
        spans = [itertools.starmap(slice, itertools.pairwise([0, *ends])) for ends in lengths]
        return list(zip(*spans, strict=True)), len(q)
    lengths = lengths or [[tensor.shape[1]] * len(tensor) for tensor in (q, k)]
    spans = [[(b, slice(valid)) for b, valid in enumerate(row_lengths)] for row_lengths in lengths]
    return list(zip(*spans, strict=True)), sum(lengths[0])


@law
@given(strategies.dsa_dense_indexer_kl_loss(**FLOAT32))
def test_a_packed_loss_is_the_token_weighted_mean_of_its_documents(call):
    """So are its gradients, and so no document affects another."""
    documents, tokens = _documents(call)
    indexer, total = call.args[:3], torch.zeros(())
    for queries, keys in documents:
        sides = queries, keys, queries, queries, keys
        tensors = [tensor[side] for tensor, side in zip(call.args[:5], sides, strict=True)]
        ropes = {"query_rope": queries, "key_rope": keys}
        options = {name: call.keywords[name][side] for name, side in ropes.items() if name in call.keywords}
        options |= {"layout": "TND", "query_lengths": [len(tensors[0])], "key_lengths": [len(tensors[1])]}
        alone = call.func(*tensors, None, None, None, **call.keywords | options)
        total = total + alone * len(tensors[0]) / max(tokens, 1)
    packed = call()
    assert_close(packed, total)
    assert_close(torch.autograd.grad(packed, indexer), torch.autograd.grad(total, indexer))


# The positions of the arguments that have a row for each token.
PER_TOKEN = {
    "mega_gate": [0],
    "mega_gate_route": [0],
    "mhc_pre": [0],
    "mhc_head": [0],
    "sinkhorn": [0],
    "mhc_post": [0, 1, 2, 3],
    "moe_experts": [0],
}


@pytest.mark.parametrize("op", PER_TOKEN)
def test_no_row_affects_another(op):
    """NaN in the first token reaches no other token's outputs or gradients, and changes none of their bits."""

    def per_token_results(call, tensors, tokens):
        leaves = call.leaves(tensors)
        outputs = call(*leaves)
        grads = gradients(outputs, leaves, normal_cotangents(outputs))
        results = *outputs, *(grads[i] for i in PER_TOKEN[op])
        return [result.reshape(tokens, result.numel() // tokens)[1:] for result in results]

    @profile(20, 0.05)
    @given(getattr(strategies, op)(max_size=35))
    def run(drawn):
        call = FlatCall(drawn, (), None)
        tokens = max(1, call.tensors[0].shape[: -2 if op == "sinkhorn" else -1].numel())
        # Both are copies, since the last bits of a BLAS product depend on its operands' alignment.
        clean = [tensor.clone(memory_format=torch.contiguous_format) for tensor in call.tensors]
        dirty = [tensor.clone() for tensor in clean]
        for i in PER_TOKEN[op]:
            dirty[i].view(-1)[: dirty[i].numel() // tokens] = torch.nan
        assert all(map(torch.equal, per_token_results(call, dirty, tokens), per_token_results(call, clean, tokens)))

    run()
