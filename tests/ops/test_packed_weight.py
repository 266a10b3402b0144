"""`PackedWeight` as a value, and what is particular to it under transforms. The catalogue's records cover the rest."""

import io

import pytest
import torch
from torch.utils._pytree import tree_map

import hmops
from hmops import PackedWeight

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def fp8(groups=3, rows=10, columns=12, block=(4, 8)):
    scales = torch.rand(groups, -(-rows // block[0]), -(-columns // block[1])) / 4
    return PackedWeight(torch.randn(groups, rows, columns).to(E4M3), scales, block)


def fp4(groups=3, rows=10, columns=64):
    codes = torch.randint(-128, 128, (groups, rows, columns // 2), dtype=torch.int8)
    return PackedWeight(codes, torch.randint(121, 125, (groups, rows, columns // 32)).byte().view(E8M0), (1, 32))


both_formats = pytest.mark.parametrize("make", [fp8, fp4])


def layer(make):
    """`moe_experts` as a function of the tokens and the two weights, and those arguments."""
    routing_weights, indices = torch.rand(5, 3).topk(2)

    def run(x, gate_up, down):
        return hmops.moe_experts(x, indices, routing_weights, gate_up, down)

    return run, torch.randn(5, 64), make(3, 64, 64), make(3, 64, 32)


def test_a_short_last_block_has_its_own_scale():
    weight = PackedWeight(torch.ones(1, 3, 5).to(E4M3), torch.tensor([[[1.0, 2], [3, 4]]]), (2, 4))
    assert weight.shape == (1, 5, 3)
    assert weight.decode().mT.tolist() == [[[1, 1, 1, 1, 2], [1, 1, 1, 1, 2], [3, 3, 3, 3, 4]]]


@both_formats
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: torch.func.grad(lambda *args: f(*args).sin().sum()),
        lambda f: lambda x, *weights: torch.func.jvp(lambda x: f(x, *weights), (x,), (x.cos(),)),
        lambda f: lambda x, *weights: torch.vmap(f, (0, None, None))(torch.stack([x, x.cos()]), *weights),
        lambda f: lambda *args: torch.vmap(f)(*tree_map(lambda t: torch.stack([t, t]), args)),
        lambda f: torch.compile(f, backend="aot_eager", fullgraph=True),
    ],
    ids=["call", "grad", "jvp", "vmap", "vmap-of-weights", "compile"],
)
def test_experts_equal_their_decoded_twins(make, transform):
    run, x, *weights = layer(make)
    torch.testing.assert_close(transform(run)(x, *weights), transform(run)(x, *(w.decode() for w in weights)))
    torch.compiler.reset()


@both_formats
def test_backward_saves_neither_x_nor_a_decoded_weight(make):
    weight, saved = make(), []
    x = torch.randn(4, weight.shape[1], requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        hmops.grouped_matmul(x, weight, None, [1, 1, 4])
    assert sum(tensor.untyped_storage().nbytes() for tensor in saved if tensor.is_floating_point()) <= x.itemsize
    assert weight.codes.data_ptr() in [tensor.data_ptr() for tensor in saved]


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda f, scales: f(scales.requires_grad_()),
        lambda f, scales: torch.func.grad(f)(scales),
        lambda f, scales: torch.func.jvp(f, (scales,), (scales,)),
        lambda f, scales: torch.func.grad(lambda s: torch.vmap(f)(s[None]).sum())(scales),
    ],
    ids=["autograd", "grad", "jvp", "grad-of-vmap"],
)
def test_a_derivative_of_the_scales_raises(differentiate):
    weight = fp8()

    def total(scales):
        packed = PackedWeight(weight.codes, scales, weight.block)
        return hmops.grouped_matmul(torch.ones(4, 12), packed, None, [1, 2, 4]).sum()

    with pytest.raises(TypeError, match="scales is a tensor that needs a derivative"):
        differentiate(total, weight.scales)


@pytest.mark.parametrize(
    ("make", "change", "message"),
    [
        (fp8, {"block": (5, 8)}, r"scales has shape \[3, 3, 2\], expected \[3, 2, 2\]"),
        (fp8, {"block": (0, 8)}, "two sizes of at least 1"),
        (fp8, {"block": 128}, "expected two integers"),
        (fp8, {"codes": torch.zeros(3, 10, 12, dtype=torch.float8_e5m2)}, "codes has dtype torch.float8_e5m2"),
        (fp8, {"scales": torch.ones(3, 3, 2, dtype=torch.uint8)}, "scales has dtype torch.uint8"),
        (fp8, {"scales": torch.ones(3, 3, 2, device="meta")}, "scales is on meta"),
        (fp4, {"block": (1, 16)}, r"expected \(1, 32\) for FP4"),
        (fp4, {"codes": torch.zeros(3, 10, 24, dtype=torch.uint8)}, "a multiple of 32"),
    ],
)
def test_what_does_not_fit_raises(make, change, message):
    with pytest.raises((TypeError, ValueError), match=f"PackedWeight: .*{message}"):
        PackedWeight(**vars(make()) | change)


@pytest.mark.parametrize(
    ("width", "options", "message"),
    [(12, {"group_type": 2}, "group_type 0"), (12, {"gemm_fusion": True}, "no gemm_fusion"), (10, {}, "x has shape")],
)
def test_a_call_that_does_not_fit_raises(width, options, message):
    with pytest.raises(ValueError, match=f"grouped_matmul: .*{message}"):
        hmops.grouped_matmul(torch.ones(4, width), fp8(), None, [1, 2, 4], **options)


def test_an_exported_program_takes_it_after_saving():
    class Product(torch.nn.Module):
        def forward(self, x, weight, ends):
            return hmops.grouped_matmul(x, weight, None, ends)

    x, ends, file = torch.randn(4, 64), torch.tensor([1, 2, 4]), io.BytesIO()
    torch.export.save(torch.export.export(Product(), (x, fp4(), ends)), file)
    file.seek(0)
    other = fp4()
    torch.testing.assert_close(torch.export.load(file).module()(x, other, ends), Product()(x, other.decode(), ends))


@both_formats
def test_torch_saves_and_loads_it(make):
    weight, file = make(), io.BytesIO()
    torch.save(weight, file)
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=True).decode(), weight.decode())
