import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.testing import assert_close

import hmops.nn

LAYERS = {
    "selecting": {"top_k": 3},
    "sliding": {"compress_ratio": None, "sliding_window": 3, "sinks": True},
    "compressed_sparse": {"compress_ratio": 2, "top_k": 2, "sliding_window": 3, "sinks": True},
    "heavily_compressed": {"compress_ratio": 4, "sliding_window": 3},
}
each_layer = pytest.mark.parametrize("options", LAYERS.values(), ids=LAYERS)


def attention(**options):
    return hmops.nn.SparseAttention(hidden_size=8, num_heads=2, head_dim=4, index_head_dim=4, **options).double()


def rotary(x, positions):
    angles = positions[..., None, None] * torch.tensor([0.7, 0.1], dtype=x.dtype)
    even, odd = x.chunk(2, -1)
    return torch.cat([even * angles.cos() - odd * angles.sin(), odd * angles.cos() + even * angles.sin()], -1)


def tokens(*shape):
    return torch.randn(*shape, 8, dtype=torch.float64)


def test_with_every_entry_it_is_causal_attention_with_relative_positions():
    layer, x, positions = attention(), tokens(2, 5), torch.arange(5)
    query = rotary(layer.query_proj(x).view(2, 5, 2, 4), positions).transpose(1, 2)
    key = rotary(layer.kv_norm(layer.kv_proj(x)).unsqueeze(2), positions).transpose(1, 2)
    attended = F.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True).transpose(1, 2)
    assert_close(layer(x, rotary=rotary), (layer.out_proj(rotary(attended, -positions).flatten(-2)), None))


@each_layer
@pytest.mark.parametrize("warmup", [False, True])
def test_packed_documents_are_each_run_alone(options, warmup):
    layer, x, sizes = attention(**options), tokens(2, 12), [9, 1, 11, 3]
    output, loss = layer(x, ends=[9, 10, 21], rotary=rotary, warmup=warmup)
    alone = [layer(part, rotary=rotary, warmup=warmup) for part in x.view(1, 24, 8).split(sizes, 1)[:3]]
    assert_close(output.view(1, 24, 8), F.pad(torch.cat([out for out, _ in alone], 1), (0, 0, 0, 3)))
    if "top_k" in options:
        assert_close(24 * loss, sum(size * part for size, (_, part) in zip(sizes, alone, strict=False)))


@each_layer
def test_no_token_sees_the_future(options):
    layer, x = attention(**options), tokens(1, 12)
    assert_close(layer(x, rotary=rotary)[0][:, :7], layer(x[:, :7], rotary=rotary)[0])


@pytest.mark.parametrize("name", ["selecting", "compressed_sparse"])
@pytest.mark.parametrize("warmup", [False, True])
def test_the_loss_trains_the_indexer_alone_and_the_output_the_rest(name, warmup):
    layer, x = attention(**LAYERS[name]), tokens(2, 12)
    names, parameters = zip(*layer.named_parameters(), strict=True)
    for result, of_indexer in zip(layer(x, warmup=warmup), (False, True), strict=True):
        gradients = torch.autograd.grad(result.square().sum(), parameters, allow_unused=True, retain_graph=True)
        assert [gradient is not None for gradient in gradients] == [
            key.startswith("indexer") == of_indexer for key in names
        ]
    assert layer.eval()(x)[1] is None


def test_the_warmup_reads_what_an_unlimited_selection_does():
    layer, x = attention(**LAYERS["compressed_sparse"]), tokens(1, 12)
    warm, narrow = layer(x, warmup=True), layer(x)
    layer.top_k = 6
    assert_close(layer(x), warm)
    assert not torch.allclose(narrow[0], warm[0])


def test_changing_lengths_and_documents_compile_once():
    layer = attention(**LAYERS["compressed_sparse"])
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    for step, (batch, length) in enumerate([(5, 13), (6, 17), (7, 22)]):
        x, options = tokens(batch, length), {"ends": torch.tensor([3, 4 + step, length]), "rotary": rotary}
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_close(compiled(x, **options), layer(x, **options))


@pytest.mark.parametrize(("ratio", "ends"), [(1, None), (2, None), (4, [1])], ids=str)
def test_an_export_serves_every_size_that_its_dims_allow(ratio, ends):
    layer, options = attention(compress_ratio=ratio, top_k=3, sliding_window=3), {"ends": ends and torch.tensor(ends)}
    dims = {"hidden_states": {0: Dim("batch", max=8), 1: Dim("length", max=64)}, "ends": None}
    exported = torch.export.export(layer, (tokens(2, 12),), options, dynamic_shapes=dims).module()
    for x in (tokens(3, 21), tokens(2, 5), tokens(1, 2), tokens(2, 1)):
        assert_close(exported(x, **options), layer(x, **options))


def test_an_export_still_refuses_too_few_entries():
    class Attend(torch.nn.Module):
        def forward(self, query, entries):
            return hmops.dsa_sparse_attention(query, entries, None, None, None, 1.0, None, None, compress_ratio=2)[0]

    query, entries = torch.randn(2, 12, 2, 4), torch.randn(2, 6, 1, 4)
    dims = {1: Dim("length", max=64)}, {1: Dim("entries", max=64)}
    exported = torch.export.export(Attend(), (query, entries), dynamic_shapes=dims).module()
    with pytest.raises(ValueError, match="has 5 rows, expected 6"):
        exported(query, entries[:, :5])


def test_lengths_on_the_host_serve_meta_tensors():
    layer = attention(**LAYERS["compressed_sparse"], device="meta")
    assert layer(tokens(2, 6).to("meta"), ends=[5, 12], rotary=lambda x, positions: x)[0].shape == (2, 6, 8)


def test_compressed_keys_refuse_the_dense_loss():
    index = hmops.nn.LightningIndexer(hidden_size=8, num_heads=2, head_dim=4, compress_ratio=2)(torch.randn(6, 8))
    assert index.index_key.shape == (3, 1, 4)
    with pytest.raises(ValueError, match="keys are compressed"):
        index.warmup_loss(torch.randn(6, 1, 4), torch.randn(3, 1, 4))


@pytest.mark.parametrize("options", [{"compress_ratio": None}, {"top_k": 0}, {"sliding_window": 1.5}], ids=str)
def test_bad_options(options):
    with pytest.raises((TypeError, ValueError), match=r"^SparseAttention: "):
        attention(**options)
