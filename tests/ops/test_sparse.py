"""The sparse stage against a query-by-query reading of the manual, and what it refuses."""

import itertools

import pytest
import torch
from torch.func import jacfwd, jacrev, jvp
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import hmops
from hmops.reference.dsa import chunks, slots

RATIO, WINDOW, SCALE = 2, 3, 0.6
SHAPES = {"q": (9, 2, 4), "k": (5, 1, 4), "w": (9, 2), "query": (9, 3, 5), "entries": (5, 1, 5), "window": (9, 1, 5)}


def operands():
    tensors = {name: torch.randn(2, *shape) for name, shape in SHAPES.items()} | {"sinks": torch.randn(3)}
    return {name: tensor.double().requires_grad_() for name, tensor in tensors.items()}


def stage(q, k, w, query, entries, window, sinks, ends, count):
    indices, *indexer = hmops.dsa_indexer(q, k, w, *ends, count or 1, compress_ratio=RATIO)
    indices = indices if count else None
    options = {"compress_ratio": RATIO, "window_kv": window, "sliding_window": WINDOW, "sinks": sinks}
    output, *statistics = hmops.dsa_sparse_attention(query, entries, None, None, indices, SCALE, *ends, **options)
    assert not any(statistic.requires_grad for statistic in statistics)
    inputs = (*indexer, query, entries) if ends[0] is None else (*indexer, query.flatten(0, 1), entries.flatten(0, 1))
    return output, hmops.dsa_kl_loss(*inputs, indices, *statistics, None, None, *ends, SCALE, 0.3, compress_ratio=RATIO)


def by_the_manual(documents, count, sinks, **tensors):
    """`documents` holds each one's first query, queries, first key token, key tokens and first entry."""
    q, k, w, query, entries, window = (tensor.flatten(0, 1) for tensor in tensors.values())
    outputs, loss = list(torch.zeros_like(query)), 0
    for first, queries, first_token, tokens, first_entry in documents:
        for i in range(max(0, queries - tokens), queries):
            t, seen = first + i, i + 1 + tokens - queries
            scores = w[t] @ (q[t] @ k[first_entry : first_entry + seen // RATIO, 0].T).relu()
            chosen = scores.argsort(descending=True, stable=True)[:count]
            recent = window[first_token + max(0, seen - WINDOW) : first_token + seen]
            keys = torch.cat([entries[first_entry + chosen], recent])[:, 0]
            probabilities = torch.cat([SCALE * query[t] @ keys.T, sinks[:, None]], 1).softmax(1)
            outputs[t] = probabilities[:, :-1] @ keys
            mass = probabilities[:, : len(chosen)].detach().mean(0)
            loss += (mass / mass.sum() * ((mass / mass.sum()).log() - scores[chosen].log_softmax(0))).sum()
    return torch.stack(outputs).unflatten(0, (2, -1)), 0.3 * loss / len(q)


@pytest.mark.parametrize("count", [2, None])
@pytest.mark.parametrize(
    ("ends", "documents"),
    [
        ((None, None), [(0, 9, 0, 9, 0), (9, 9, 9, 9, 5)]),
        (([3, 3, 11, 17], [7, 7, 12, 18]), [(0, 3, 0, 7, 0), (3, 8, 7, 5, 3), (11, 6, 12, 6, 5)]),
    ],
    ids=["rows", "packed"],
)
@pytest.mark.parametrize("piece", [2**21, 1], ids=["whole", "in_pieces"])
def test_values_and_gradients(ends, documents, count, piece, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", piece)
    tensors = operands()
    results = stage(**tensors, ends=ends, count=count), by_the_manual(documents, count, **tensors)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(out.sin().sum() + loss, list(tensors.values())) for out, loss in results))


def test_higher_derivatives_and_vmap_in_pieces(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 1)
    tensors = operands()

    def loss(t):
        moved = {name: tensor.detach() * t[i % 2] for i, (name, tensor) in enumerate(tensors.items())}
        output, kl = stage(**moved, ends=(None, None), count=None)
        return output.sin().sum() + kl

    at = torch.ones(2, dtype=torch.float64)
    found = [outer(inner(loss))(at) for outer, inner in ((jacfwd, jacrev), (jacrev, jacrev), (jacfwd, jacfwd))]
    monkeypatch.undo()
    assert_close(found, [jacfwd(jacrev(loss))(at)] * 3)


@pytest.mark.parametrize("overlap", [False, True])
def test_the_compressor(overlap):
    kv, gate, bias = torch.randn(2, 6, 4), torch.randn(2, 6, 4), torch.randn(3, 4)
    values, logits, expected = kv.flatten(0, 1), gate.flatten(0, 1), []
    for start, stop in itertools.pairwise([0, 4, 11]):
        for first in range(start, stop - 2, 3):
            parts = [(first, slice(2, 4) if overlap else slice(4))] + [(first - 3, slice(2))] * (
                overlap and first > start
            )
            members = torch.cat([values[t : t + 3, channels] for t, channels in parts])
            shares = torch.cat([(logits[t : t + 3] + bias)[:, channels] for t, channels in parts]).softmax(0)
            expected.append((shares * members).sum(0))
    pooled, positions = hmops.dsa_compress(kv, gate, bias, [4, 11], overlap=overlap)
    assert_close(pooled.flatten(0, 1), torch.stack([*expected, 0 * expected[0]]))
    assert positions.tolist() == [[0, 0], [3, 0]]


@pytest.mark.parametrize(("tokens", "entries"), [(0, 0), (1, 0)])
def test_no_tokens_and_no_entries(tokens, entries):
    rows = {"k": entries, "entries": entries}
    tensors = {name: t if t.ndim == 1 else t[:, : rows.get(name, tokens)] for name, t in operands().items()}
    output, loss = stage(**tensors, ends=(None, None), count=2)
    gradients = torch.autograd.grad(output.sum() + loss, list(tensors.values()))
    assert (output.shape, loss) == ((2, tokens, 3, 5), 0)
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize(("count", "entry_pairs"), [(2, 0 + 1 + 1 + 6 * 2), (None, 0 + 2 * (1 + 2 + 3 + 4))])
@pytest.mark.parametrize("ends", [(None, None), ([9, 18], [9, 18])], ids=str)
def test_flops_count_the_pairs_that_meet(ends, count, entry_pairs):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        stage(**operands(), ends=ends, count=count)
    found = {op.__name__: flops // 2 for op, flops in counter.get_flop_counts()["Global"].items()}
    attention = 2 * (entry_pairs + 1 + 2 + 7 * 3) * 3 * (5 + 5)
    assert found == {"dsa_indexer": 2 * 20 * 8, "dsa_sparse_attention": attention, "dsa_kl_loss": 2 * entry_pairs * 23}


def loss_of(tensors, **options):
    q, k, w, query, entries = (tensors[name] for name in ("q", "k", "w", "query", "entries"))
    _, *statistics = hmops.dsa_sparse_attention(query, entries, None, None, None, SCALE, None, None, compress_ratio=2)
    teacher = query, entries, None, *statistics, None, None
    return hmops.dsa_kl_loss(q, k, w, *teacher, None, None, SCALE, 1.0, compress_ratio=2, **options)


def test_token_weights_scale_each_tokens_term():
    tensors = operands()
    weights = torch.tensor([[3.0], [0.5]]).expand(2, 9)
    rows = [loss_of({name: tensor[i : i + 1] for name, tensor in tensors.items()}) for i in range(2)]
    losses = loss_of(tensors, token_weights=weights), (3 * rows[0] + 0.5 * rows[1]) / 2
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, [tensors[name] for name in "qkw"]) for loss in losses))


def test_a_loss_whose_inputs_have_all_lost_their_batch_axis_needs_lengths():
    indexer, teacher = [torch.ones(4, 1, 2), torch.ones(4, 1, 2), torch.ones(4, 1)], [torch.ones(4, 1, 2)] * 2
    with pytest.raises(ValueError, match="nothing says where documents end"):
        hmops.dsa_kl_loss(*indexer, *teacher, None, *torch.ones(2, 1, 4, 1), None, None, None, None, 1.0, 1.0)


@pytest.mark.parametrize("window", [2**62, 2**63, 2**200])
def test_a_window_of_any_size_reads_every_token(window):
    tokens = torch.randn(1, 5, 1, 3)
    windowed = hmops.dsa_sparse_attention(tokens, *[None] * 4, 1.0, None, None, window_kv=tokens, sliding_window=window)
    assert_close(windowed, hmops.dsa_sparse_attention(tokens, tokens, None, None, None, 1.0, None, None))


def test_the_tangents_work_grows_with_the_documents_and_not_their_square(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 2**10)
    gather, slots_read = slots.Chunk.gather, []
    monkeypatch.setattr(slots.Chunk, "gather", lambda *args: slots_read.append(args[0].slots.numel()) or gather(*args))

    def work(documents):
        slots_read.clear()
        x, ends = torch.randn(1, 16 * documents, 1, 4), range(16, 16 * documents + 1, 16)
        jvp(lambda x: hmops.dsa_sparse_attention(x, x, None, None, None, 1.0, ends, ends)[0], (x,), (x,))
        return sum(slots_read)

    assert 0 < work(40) <= 12 * work(4)  # the first chunk is narrower than the rest


ONES = torch.ones(2, 4, 1, 3)
REFUSED = [
    ({"actual_seq_qlen": [8]}, "only one of actual_seq_qlen and actual_seq_kvlen"),
    ({"actual_seq_qlen": [8], "actual_seq_kvlen": [4, 8]}, r"actual_seq_kvlen has shape \[2\], expected \[1\]"),
    ({"actual_seq_qlen": [9], "actual_seq_kvlen": [8]}, "actual_seq_qlen covers 9 rows"),
    ({"actual_seq_qlen": [4, 8], "actual_seq_kvlen": [5, 4]}, "actual_seq_kvlen falls"),
    ({"actual_seq_qlen": [8], "actual_seq_kvlen": [9]}, "compressed_kv has 8 rows, expected the 9"),
    ({"compressed_kv": ONES[:, :1], "compress_ratio": 2}, "compressed_kv has 1 rows, expected 2"),
    (
        {"compressed_kv": ONES.view(1, 8, 1, 3), "actual_seq_qlen": [8], "actual_seq_kvlen": [8]},
        "compressed_kv has shape",
    ),
    ({"compressed_kv": None}, "expected some keys"),
    ({"window_kv": ONES}, "only one of window_kv and sliding_window"),
    ({"window_kv": ONES, "sliding_window": 0}, "sliding_window is 0"),
    ({"window_kv": ONES[:, :3], "sliding_window": 2}, "window_kv has 3 rows, expected 4"),
    ({"window_kv": ONES, "sliding_window": 2, "query_rope": ONES, "key_rope": ONES}, "ropes beside a window"),
    ({"query_rope": ONES}, "only one of query_rope and key_rope"),
    ({"topk_indices": torch.zeros(4, 1, 2, dtype=torch.int32)}, r"topk_indices has shape .* expected \[8, 1, K\]"),
    ({"topk_indices": torch.zeros(8, 1, 2)}, "topk_indices has dtype"),
    ({"sinks": torch.zeros(2)}, "sinks has shape"),
    ({"compress_ratio": 0}, "compress_ratio is 0"),
    ({"compress_ratio": 1.5}, "compress_ratio"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_bad_attention_is_refused(changes, message):
    call = dict.fromkeys(("query_rope", "key_rope", "topk_indices", "actual_seq_qlen", "actual_seq_kvlen"))
    with pytest.raises((ValueError, TypeError), match=f"^dsa_sparse_attention: .*{message}"):
        hmops.dsa_sparse_attention(**call | {"query_nope": ONES, "compressed_kv": ONES, "scale": 1.0} | changes)


def test_entries_that_do_not_fit_their_batch_rows_are_refused():
    with pytest.raises(ValueError, match="own 3 entries, but the batch rows have room for 2"):
        hmops.dsa_compress(torch.ones(2, 3, 1), torch.ones(2, 3, 1), torch.ones(2, 1), [6])
