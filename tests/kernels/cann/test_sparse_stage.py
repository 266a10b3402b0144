"""Top-k, attention and loss on the vendor's fused kernels, which are right only under a condition on the slots."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import hmops
from hmops import primitives
from hmops.kernels.cann.dsa import documents, fused_loss, latent_attention, sparse_loss, window_attention
from hmops.kernels.cann.dsa.slots import Slots
from hmops.testing import check_backends
from tests.kernels.cann.doubles import installed
from tests.kernels.cann.doubles.tnd import ReadOutside
from tests.kernels.cann.sparse_calls import LAYERS, LENGTHS, QUERIES, Layer, Stage, lengths
from tests.repeats import repeats

OPS = primitives.dsa_sparse_attention, primitives.dsa_kl_loss
INDEXED = ["v3.2", "v3.2 with more slots than keys", "v4 compressed"]
TAUGHT = [name for name, layer in LAYERS.items() if layer.ratio in (1, 4)]

on_one_kind_of_lengths = repeats(
    "every layer with padding, and two short layers with every kind of lengths",
    lambda layer, kind: kind != LENGTHS[1] and layer not in ("v3.2 warming up", "v4 warming up, with no sinks"),
)


def stage_of(name, kind="empty documents and padding", **changes):
    layer = LAYERS[name]._replace(**changes)
    return Stage(layer, (None, None) if kind is None else lengths(kind, layer.prefix))


def check(op, call):
    check_backends(op, (), call, backends=["cann"], variants=False)


def on_cann(op, call):
    """The outputs, and the gradients of the first one's sum."""
    call = {
        name: v.detach().requires_grad_() if torch.is_tensor(v) and v.is_floating_point() else v
        for name, v in call.items()
    }
    with hmops.backend("cann"):
        outputs = op(**call)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    outputs[0].sum().backward()
    return outputs, {name: v.grad for name, v in call.items() if torch.is_tensor(v) and v.grad is not None}


def cases(layers):
    """Every kind of lengths on an A2, and one on the 950."""
    return [*itertools.product(["A2"], layers, [*LENGTHS, None]), *itertools.product(["950"], layers, LENGTHS[1:2])]


@pytest.mark.parametrize(("chip", "layer", "kind"), cases(INDEXED))
def test_top_k(chip, layer, kind):
    with installed(chip) as calls:
        check(primitives.dsa_indexer, stage_of(layer, kind).indexer)
    assert calls[-1] == ("npu_lightning_indexer" if layer.startswith("v3.2") else "lightning_indexer")


@on_one_kind_of_lengths
@pytest.mark.parametrize(("chip", "layer", "kind"), cases(LAYERS))
def test_attention(chip, layer, kind):
    with installed(chip) as calls:
        check(primitives.dsa_sparse_attention, stage_of(layer, kind).attention)
    op = "npu_sparse_flash_attention" if layer.startswith("v3.2") else "sparse_flash_mla"
    assert {name for name in calls if "metadata" not in name} == {op, f"{op}_grad"}


@on_one_kind_of_lengths
@pytest.mark.parametrize(("chip", "layer", "kind"), cases(TAUGHT))
def test_loss(chip, layer, kind):
    with installed(chip) as calls:
        check(primitives.dsa_kl_loss, stage_of(layer, kind).loss)
    assert calls[-1] == "sparse_lightning_indexer_kl_loss_grad"


@pytest.mark.parametrize("layer", ["v3.2", "v3.2 with sinks and no ropes"])
@pytest.mark.parametrize("kind", [*LENGTHS[1:], None])
def test_the_loss_that_makes_its_own_teacher_is_renormalised(layer, kind):
    with installed("A3") as calls:
        check(primitives.dsa_kl_loss, stage_of(layer, kind, heads=32).loss)
    assert set(calls) == {"npu_sparse_flash_attention", "npu_sparse_lightning_indexer_grad_kl_loss"}


def test_a_loss_weighs_its_tokens():
    call = stage_of("v3.2", heads=32).loss
    with installed("A2"):
        weights = torch.randn(call["merge_weight"].shape[:2])
        weights[0, -1] = torch.nan  # padding
        check(primitives.dsa_kl_loss, call | {"token_weights": weights})


def test_the_950_takes_any_window_ratio_and_count():
    stage = Stage(Layer(3, 5, 30, window=7, sinks=True, heads=3), lengths(LENGTHS[2], 30), index_heads=5)
    with installed("950"):
        check(primitives.dsa_indexer, stage.indexer)
        check(primitives.dsa_sparse_attention, stage.attention)
        check(primitives.dsa_kl_loss, stage.loss)


@pytest.mark.parametrize(
    ("queries", "listed", "launches"), [(260, 253, 2), (260, 252, 1)], ids=["one too many", "all that fit"]
)
def test_more_than_256_documents_are_split(queries, listed, launches):
    """The doubles refuse more, and padding counts. Most of these documents have one token or none."""
    ends = torch.randint(100, (1, listed)).sort().values.index_fill(1, torch.tensor(listed - 1), 130)
    stage = Stage(Layer(1, None, 0, rope=True, heads=1), (ends, ends), queries=queries, index_heads=8)
    with installed("A2") as calls:
        on_cann(OPS[0], stage.attention), on_cann(OPS[1], stage.loss)
    assert calls.count("npu_sparse_flash_attention_grad") == launches
    assert calls.count("sparse_lightning_indexer_kl_loss_grad") == launches


@repeats("one kind of lengths", lambda kind: kind != LENGTHS[3])
@pytest.mark.parametrize("kind", LENGTHS[1:])
@pytest.mark.parametrize("ratio", [1, 2**20], ids=["by documents", "by queries"])
def test_a_split_list_of_documents_changes_no_value(kind, ratio, monkeypatch):
    monkeypatch.setattr(documents, "KEYS_TO_A_QUERY", ratio)
    monkeypatch.setattr(latent_attention, "_MOST_DOCUMENTS", 6)
    monkeypatch.setitem(sparse_loss._LIMITS_OF_A2_AND_A3, "most_documents", 6)
    stage = stage_of("v3.2 with more slots than keys", kind)
    with installed("A2") as calls:
        check(OPS[0], stage.attention)
        check(OPS[1], stage.loss)
    launches = calls.count("npu_sparse_flash_attention_grad") / calls.count("npu_sparse_flash_attention")
    assert launches > 1


@repeats("two kinds of lengths", lambda kind: kind in LENGTHS[::2])
@pytest.mark.parametrize("kind", LENGTHS)
@pytest.mark.parametrize(("layer", "heads"), [("v3.2", 2), ("v3.2", 32), ("v4 compressed", 2)])
def test_too_many_queries_are_split_inside_documents(layer, heads, kind, monkeypatch):
    monkeypatch.setitem(sparse_loss._LIMITS_OF_A2_AND_A3, "most_queries", 4)
    monkeypatch.setattr(sparse_loss, "GATHERED_ELEMENTS", 1)
    monkeypatch.setattr(fused_loss, "MOST_QUERIES", 2)
    with installed("A2") as calls:
        check(primitives.dsa_kl_loss, stage_of(layer, kind, heads=heads).loss)
    assert sum(name.endswith(("kl_loss", "kl_loss_grad")) for name in calls) >= 3


@pytest.mark.parametrize("layer", ["v3.2 with sinks and no ropes", "v4 compressed", "v4 heavily compressed"])
@pytest.mark.parametrize("rows", [1, 2])
def test_nan_in_padding_changes_nothing(layer, rows):
    prefix = LAYERS[layer].prefix
    ends = torch.tensor([[4, 7]] * rows), torch.tensor([[2, prefix + 5]] * rows)
    stage = Stage(LAYERS[layer], ends)
    calls = [stage.attention, stage.loss][: 1 + (layer in TAUGHT)]
    with installed("A2"):
        expected = [on_cann(op, call) for op, call in zip(OPS, calls, strict=False)]
        for name, value in itertools.chain(*(call.items() for call in calls)):
            if value is not None and name.startswith(("query", "index_query", "merge_weight")):
                value[:, :2] = value[:, 7:] = torch.nan
            elif value is not None and name.endswith(("_kv", "key", "key_rope")):
                value[:, -1] = torch.nan
        found = [on_cann(op, call) for op, call in zip(OPS, calls, strict=False)]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_expanded_keys_give_the_bits_of_their_copies():
    call = stage_of("v4 heavily compressed").attention
    expanded = {name: call[name][..., :1].expand_as(call[name]) for name in ("window_kv", "compressed_kv")}
    copies = {name: keys.contiguous() for name, keys in expanded.items()}
    with installed("A2"):
        torch.testing.assert_close(on_cann(OPS[0], call | expanded), on_cann(OPS[0], call | copies), rtol=0, atol=0)


def set_slot(slot, value):
    return lambda indices: indices[0, 1, 0].index_fill_(0, torch.tensor(slot), value)


# Query 1 sees two entries fewer than K.
FAULTS = {
    "a hole": set_slot(3, -1),
    "a hidden entry": set_slot(3, 1025),
    "no entry at all": set_slot(3, 2**30),
    "a duplicate": lambda indices: set_slot(3, int(indices[0, 1, 0, 0]))(indices),
    "one slot too many": set_slot(-1, 0),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("layer", "heads", "prefix"), [("v3.2", 2, 1020), ("v3.2", 32, 1020), ("v4 compressed", 2, 2040)]
)
def test_a_broken_promise_gives_that_query_nan_and_reads_nothing_outside(layer, heads, prefix, fault):
    stage = stage_of(layer, "one row", heads=heads, prefix=prefix)
    FAULTS[fault](stage.attention["topk_indices"])
    with installed("A2"):
        (output, *statistics), gradients = on_cann(OPS[0], stage.attention)
        (loss,), indexer_gradients = on_cann(OPS[1], stage.loss)
    for per_query in (output, *statistics, gradients["query_nope"], indexer_gradients["merge_weight"]):
        assert per_query[0].isnan().flatten(1).any(1).nonzero().tolist() == [[1]]
    assert loss.isnan()


def test_without_the_promise_the_slots_keep_their_meaning():
    stage = stage_of("v3.2", "one row")
    for fault in FAULTS.values():
        fault(stage.attention["topk_indices"])
    with installed("A2"), hmops.backend("cann"):
        call = stage.attention | {"from_indexer": False}
        check(lambda: primitives.dsa_sparse_attention(**call), {})
        assert "needs from_indexer=True" in hmops.explain(OPS[0], **call).backward[0].declined["cann"]


@pytest.mark.parametrize("layer", ["v3.2", "v4 compressed"])
def test_scores_that_are_not_finite_still_fill_every_slot(layer):
    call = stage_of(layer, "one row").indexer
    call["index_key"][0, 5:50], call["merge_weight"][0, 3] = torch.nan, -torch.inf
    with installed("A2"), hmops.backend("cann"):
        indices = primitives.dsa_indexer(**call)[0, :, 0].tolist()
    for query, row in enumerate(indices):
        visible = (LAYERS[layer].prefix + query + 1) // call["compress_ratio"]
        count = min(visible, len(row))
        assert len(set(row[:count]) & set(range(visible))) == count
        assert set(row[count:]) <= {-1}


@pytest.mark.parametrize("layer", ["v3.2 with more slots than keys", "v4 warming up, with no sinks"])
def test_no_lengths_lead_outside_the_keys(layer, monkeypatch):
    """Lengths on a device are not checked: these may fall, be negative, or own more rows than there are."""
    stage = stage_of(layer)
    for op in (primitives.dsa_indexer, *OPS):
        monkeypatch.setattr(op._forward, "check_values", None)
        monkeypatch.setattr(op._forward.backward or op._forward, "check_values", None)
    with installed("A2"):
        for _ in range(10):
            ends = torch.randint(-3, 14, (2, 4)), torch.randint(-9, 200, (2, 4))
            ends[1][0, 2] = 2**50
            lists = dict(zip(("actual_seq_qlen", "actual_seq_kvlen"), ends, strict=True))
            with hmops.backend("cann"):
                indices = primitives.dsa_indexer(**stage.indexer | lists | {"sparse_count": 1024})
            lists["topk_indices"] = LAYERS[layer].count and indices
            (output, *_), _ = on_cann(OPS[0], stage.attention | lists)
            assert output.isfinite().all()
            on_cann(OPS[1], stage.loss | lists)


@pytest.fixture
def unguarded(monkeypatch):
    """Gives a stage with a fault in its slots, which the bindings then hand to the vendor as they are."""

    def stage_with(fault, layer, **changes):
        stage = stage_of(layer, "one row", **changes)
        FAULTS[fault](stage.attention["topk_indices"])
        slots = Slots(stage.attention["topk_indices"][0], torch.zeros(QUERIES, dtype=torch.bool))
        for module in (latent_attention, window_attention, sparse_loss, fused_loss):
            monkeypatch.setattr(module, "safe_slots", lambda *_: slots)
        return stage

    with installed("A2"):
        yield stage_with


@pytest.mark.parametrize(("layer", "prefix"), [("v3.2", 1030), ("v4 compressed", 2040)])
def test_a_hole_leads_the_vendors_backward_outside_the_keys(unguarded, layer, prefix):
    with pytest.raises(ReadOutside):
        on_cann(OPS[0], unguarded("a hole", layer, prefix=prefix).attention)


@pytest.mark.parametrize("heads", [2, 32])
def test_a_hole_leaves_stale_keys_in_the_vendors_losses(unguarded, heads):
    (loss,), _ = on_cann(OPS[1], unguarded("a hole", "v3.2", heads=heads).loss)
    assert loss.isnan()


def test_an_empty_document_after_a_real_one_leads_the_vendors_window_astray(monkeypatch):
    monkeypatch.setattr(
        documents, "_with_the_empty_ones_first", lambda *columns: [F.pad(column, (1, 0)) for column in columns]
    )
    with installed("A2"), pytest.raises(ReadOutside, match="empty document"):
        on_cann(OPS[0], stage_of("v4 sliding").attention)


def test_the_vendors_backward_ignores_the_slots_of_a_query_that_sees_few_keys(unguarded):
    call = unguarded("a duplicate", "v3.2").attention
    (unlisted,) = set(range(1022)) - set(call["topk_indices"][0, 1, 0].tolist())
    keys = call["compressed_kv"].requires_grad_()
    for backend, is_reached in (("reference", False), ("cann", True)):
        with hmops.backend(backend):
            (d_keys,) = torch.autograd.grad(OPS[0](**call)[0][0, 1].sum(), keys)
        assert d_keys[0, unlisted].any() == is_reached
