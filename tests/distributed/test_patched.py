"""Patched transformers models under FSDP2 give one process's loss, gradients, tokens and biases."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close

from hmops.integrations.transformers import LoadBalancer, patch, unpatch
from tests.distributed.ranks import mesh_of
from tests.distributed.test_training import assert_same_gradients, gradients, mean_over_ranks
from tests.integrations.test_balancer import biases, routers
from tests.integrations.test_patch import hmops_calls
from tests.integrations.tiny import batch
from tests.integrations.zoo import ALL, SPARSE, padded, pair
from tests.repeats import repeats

SPANS = [(0, 16), (3, 12), (0, 12), (3, 16)]  # each rank has as many real tokens


def sharded(model, **options):
    for module in (*model.get_decoder().layers, model):
        fully_shard(module, mesh=mesh_of(2), **options)
    return model


def this_ranks(inputs):
    return {name: rows.chunk(2)[dist.get_rank()] for name, rows in inputs.items()}


def _matches_stock(kind):
    (stock, model), inputs = pair(kind), padded(16, SPANS)
    expected, loss = stock(**inputs).loss, sharded(model)(**this_ranks(inputs)).loss
    expected.backward()
    assert ("dsa_sparse_attention_backward" in hmops_calls(loss.backward)) == (kind in SPARSE)
    assert_close(mean_over_ranks(loss), expected)
    assert_same_gradients(model, stock)
    prompt = this_ranks(batch(2, 7))["input_ids"]
    assert torch.equal(*(each.eval().generate(prompt, max_new_tokens=3) for each in (model, stock)))


@pytest.mark.parametrize("kind", ALL)
@repeats("every model in one process", lambda kind: kind not in ("deepseek_v4", "deepseek_v32"))
def test_matches_stock(on_two_ranks, kind):
    on_two_ranks(_matches_stock, kind)


def _fused_loss_with_lm_head_sharded_apart():
    (stock, model), inputs = pair("deepseek_v3"), padded(16, SPANS)
    fully_shard(patch(model, fused_loss=True).lm_head, mesh=mesh_of(2))
    expected, found = stock(**inputs).loss, sharded(model)(**this_ranks(inputs))
    expected.backward(), found.loss.backward()
    assert found.logits is None
    assert_close(mean_over_ranks(found.loss), expected)
    assert_same_gradients(model, stock)


def test_fused_loss_with_lm_head_sharded_apart(on_two_ranks):
    on_two_ranks(_fused_loss_with_lm_head_sharded_apart)


def _trains_its_indexers(kind, reentrant):
    single, model, inputs = pair(kind)[1], sharded(pair(kind)[0]), padded(16, SPANS)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    indexers = [[p for name, p in each.named_parameters() if "indexer" in name] for each in (single, model)]
    optimizers = [torch.optim.SGD(parameters, lr=0.05) for parameters in indexers]
    for stage, objective in (("dense", "indexer_loss"), ("sparse", "loss")):
        losses = []
        for each in (single, model):
            patch(each, indexer_loss=stage)
        for _ in range(2):
            expected, actual = single(**inputs), model(**this_ranks(inputs))
            expected[objective].backward()
            actual[objective].backward()
            wanted = gradients(single)  # a reentrant checkpoint gives the others zeros
            assert_close({name: g for name, g in gradients(model).items() if name in wanted or g.any()}, wanted)
            losses.append(mean_over_ranks(actual.indexer_loss))
            assert_close(losses[-1], expected.indexer_loss)
            for each, optimizer in zip((single, model), optimizers, strict=True):
                optimizer.step()
                each.zero_grad()
        assert losses[1] < losses[0]
    assert "indexer_loss" not in unpatch(model)(**this_ranks(inputs))


@pytest.mark.parametrize(("kind", "reentrant"), list(zip(SPARSE, [False, True, None, False, None], strict=True)))
@repeats("every model in one process", lambda kind: kind not in ("deepseek_v4", "deepseek_v32"))
def test_trains_its_indexers(on_two_ranks, kind, reentrant):
    on_two_ranks(_trains_its_indexers, kind, reentrant)


def _balances():
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    single, model = pair("deepseek_v32")[1], sharded(pair("deepseek_v32")[1])
    inputs, imbalances = padded(32, [(0, 32), (9, 32), (0, 30), (0, 32)]), []
    for each in (single, model):
        routers(each)[0].e_score_correction_bias[:2] += 0.5
    balancers = LoadBalancer(single, 0.02, alone), LoadBalancer(model, 0.02)
    for _ in range(20):
        with torch.no_grad():
            single(**inputs), model(**this_ranks(inputs))
        imbalances.append(balancers[1].step())
        assert imbalances[-1] == balancers[0].step()
    assert torch.equal(biases(model), biases(single))
    assert imbalances[-1] < imbalances[0] / 5


def test_a_skewed_router_is_balanced_again(on_two_ranks):
    on_two_ranks(_balances)


def _mixed_precision(kind):
    model, inputs = patch(pair(kind)[1], indexer_loss="dense"), this_ranks(padded(16, SPANS))
    expected = model(**inputs)
    actual = sharded(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))(**inputs)
    actual.loss.backward()
    assert_close((actual.loss, actual.indexer_loss), (expected.loss, expected.indexer_loss), rtol=0.05, atol=0)
    assert len(gradients(model)) == len(list(model.parameters()))


@pytest.mark.parametrize("kind", ["deepseek_v4", "deepseek_v32"])
def test_mixed_precision(on_two_ranks, kind):
    on_two_ranks(_mixed_precision, kind)
