"""`SparseAttention` on a span of each row gives one process's outputs, loss and gradients."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from hmops.nn import Span
from tests.distributed.ranks import mesh_of
from tests.distributed.test_training import mean_over_ranks
from tests.nn.test_attention import LAYERS, attention, rotary, tokens

# The shape, and the documents' ends.
BATCHES = [
    ((2, 12), None),
    ((2, 20), [1, 9, 9, 20, 23, 37]),
    ((1, 23), [11, 12, 23]),
    ((1, 17), [5]),  # the last rank has only padding
    ((2, 1), None),  # or only filler
    ((1, 5), None),  # a group spans three ranks
]


def whole_mesh():
    return mesh_of(dist.get_world_size())


def assert_cut_alike(layer, x, ends, warmup=False, run=None):
    def run_eagerly(x, ends):
        span = Span(whole_mesh(), x, ends=ends)
        output, loss = layer(span.cut(x), rotary=rotary, warmup=warmup, span=span)
        return span.gather(output), loss

    results = []
    for output, loss in (run or run_eagerly)(x, ends), layer(x, ends=ends, rotary=rotary, warmup=warmup):
        total = output.sin().sum() + (0 if loss is None else loss)
        gradients = torch.autograd.grad(total, [x, *layer.parameters()], materialize_grads=True)
        results.append([output, loss, [mean_over_ranks(gradient) for gradient in gradients]])
    assert_close(*results)


def every_layer_and_batch():
    for options in (*LAYERS.values(), {"compress_ratio": 4, "top_k": 2}):
        layer = attention(**options)
        for shape, ends in BATCHES:
            for warmup in (False, True)[: 1 + ("top_k" in options)]:
                assert_cut_alike(layer, tokens(*shape).requires_grad_(), ends, warmup)


def test_every_layer_and_batch(on_two_ranks):
    on_two_ranks(every_layer_and_batch)


def _refusals():
    rank, ids, layer = dist.get_rank(), torch.arange(12).view(2, 6), attention()
    with pytest.raises(ValueError, match=r"tokens is \[2, 6\] on the mesh's rank 0 and \[2, 5\] on its rank 1"):
        Span(whole_mesh(), ids[:, rank:])
    with pytest.raises(ValueError, match="tokens has other values"):
        Span(whole_mesh(), ids.roll(rank))
    with pytest.raises(ValueError, match="ends is absent on"):
        Span(whole_mesh(), ids, ends=[6] if rank else None)
    with pytest.raises(ValueError, match="crosses batch rows"):
        Span(whole_mesh(), ids, ends=[4, 12])
    with pytest.raises(ValueError, match="as the span's, has shape"):
        layer(tokens(2, 6), span=Span(whole_mesh(), ids))
    with pytest.raises(ValueError, match="beside a span"):
        layer(tokens(2, 3), ends=[6], span=Span(whole_mesh(), ids))
    with pytest.raises(TypeError, match="expected a DeviceMesh"):
        Span(dist.group.WORLD, ids)


def test_refusals(on_two_ranks):
    on_two_ranks(_refusals)


def compiles():
    layer, mesh = attention(**LAYERS["compressed_sparse"]), whole_mesh()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def run(x, ends):
        span = Span(mesh, x, ends=ends)
        output, loss = layer(span.cut(x), rotary=rotary, span=span)
        return span.gather(output), loss

    x = tokens(2, 14).requires_grad_()
    assert_cut_alike(layer, x, torch.tensor([5, 14, 25]), run=run)
    assert run(x, torch.tensor([5, 15, 25]))[0].isnan().all()
    with pytest.raises(ValueError, match="same batch"):
        run(x, torch.tensor([5 + dist.get_rank(), 14, 25]))
