"""Checks, run on every rank, that a model split among the ranks gives what one process gives."""

import copy
from types import MethodType

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from transformers import DeepseekV32PreTrainedModel, DynamicCache, HYV4VLConfig, HYV4VLForConditionalGeneration
from transformers.distributed import DistributedConfig
from transformers.modeling_layers import GenericForSequenceClassification

from hmops.core.dispatch import observers
from hmops.integrations.transformers import LoadBalancer, patch, patch_report, unpatch
from tests.distributed.ranks import mesh_of
from tests.distributed.test_span import whole_mesh
from tests.distributed.test_training import gradients, mean_over_ranks
from tests.integrations.test_balancer import biases
from tests.integrations.test_packing import packing, with_padding_between
from tests.integrations.tiny import batch
from tests.integrations.zoo import padded, pair, shallow

MODELS = ["deepseek_v4", "deepseek_v32", "glm_moe_dsa"]
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


def with_holes():
    inputs = packed_and_padded()
    inputs["attention_mask"][0, [5, 15, 16]] = 0
    return inputs


def packed_and_padded():
    inputs, _ = with_padding_between("position_ids")
    return inputs | {"labels": inputs["input_ids"]}


def packed_with_few_labels():
    inputs = batch(1, 25) | packing("cu_seq_lens_q", [3, 1, 14, 7])
    return inputs | {"labels": inputs["labels"].where(inputs["labels"] > 20, -100), "num_items_in_batch": 40}


BATCHES = {
    "plain": lambda: batch(2, 24),
    "packed": lambda: batch(1, 29) | packing("position_ids", [2, 13, 1, 13]),
    "weighted": packed_with_few_labels,
    "padded": lambda: padded(19, [(0, 19), (3, 19), (0, 9), (2, 5)]),
    "a rank of padding": lambda: padded(16, [(0, 7), (1, 5)]),
    "a first rank of padding": lambda: padded(16, [(9, 16)]),
    "packed and padded": packed_and_padded,
    "holes": with_holes,
    "two tokens": lambda: batch(1, 2),
}


def twins(model, stage="sparse", mesh=None):
    cut = patch(copy.deepcopy(model), indexer_loss=stage, context_parallel=mesh or whole_mesh())
    return patch(model, indexer_loss=stage), cut


def assert_same_step(single, cut, inputs, run=None, is_averaged=False):
    """`run` stands for `cut`, and may be a wrapper of it that averages the gradients."""
    for model in (single, cut):
        model.zero_grad()
    expected, actual = single(**inputs), (cut if run is None else run)(**inputs)
    for name in ("loss", "indexer_loss", "aux_loss"):
        assert_close(actual.get(name), expected.get(name), **TOLERANCE)
    mesh = cut.get_decoder().context_parallel
    if mesh is not None and actual.logits is not None:
        width = -(-expected.logits.shape[1] // mesh.size())
        assert_close(actual.logits, expected.logits[:, mesh.get_local_rank() * width :][:, :width], **TOLERANCE)
    expected.loss.backward()
    actual.loss.backward()
    found = {name: gradient if is_averaged else mean_over_ranks(gradient) for name, gradient in gradients(cut).items()}
    assert_close(found, gradients(single), **TOLERANCE)


def matches(kind, stage, names=tuple(BATCHES), implementation="sdpa"):
    model = pair(kind)[1]
    if kind != "deepseek_v4":
        model.set_attn_implementation(implementation)
    single, cut = twins(model, stage)
    for name in names:
        try:
            assert_same_step(single, cut, BATCHES[name]())
        except AssertionError as error:
            raise AssertionError(f"with the batch {name!r}") from error


def attends_with_dropout(kind):
    """Attention then takes another path. At this rate it drops nothing, so the ranks' draws do not matter."""
    single, cut = twins(pair(kind, attention_dropout=1e-12)[1])
    for name in ("packed", "a rank of padding", "a first rank of padding", "holes"):
        assert_same_step(single, cut, BATCHES[name]())


def attends_by_head():
    """As a hooked `kv_b_proj` makes it, whose indexer loss takes another path too."""
    for stage in ("dense", "sparse"):
        model = shallow("deepseek_v32")[1]
        model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, args, output: 2 * output)
        single, cut = twins(model, stage)
        for name in ("weighted", "a rank of padding", "a first rank of padding", "holes"):
            assert_same_step(single, cut, BATCHES[name]())


def reports_the_routers():
    options = {"output_router_logits": True, "output_hidden_states": True}
    single, cut = twins(pair("deepseek_v4")[1])
    inputs = BATCHES["padded"]() | options
    assert_same_step(single, cut, inputs)
    outputs = cut(**inputs)
    assert {hidden.shape[1] for hidden in outputs.hidden_states} == {outputs.logits.shape[1]}


def takes_embeddings_and_shifted_labels():
    single, cut = twins(shallow("deepseek_v32")[1])
    labels = batch(2, 11)["labels"]
    inputs = {"inputs_embeds": torch.randn(2, 11, 32), "labels": labels, "shift_labels": labels.flip(1)}
    assert_same_step(single, cut, inputs)


def sees_an_image():
    """Hy4-VL, whose decoder gets embeddings and positions on three axes. The image lies across the cut."""
    text = {name: value for name, value in pair("hy_v4")[0].config.to_dict().items() if name != "model_type"}
    text["rope_parameters"] |= {"mrope_section": [1, 1, 0]}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    vision |= {"out_hidden_size": 32, "patch_size": 2, "max_image_size": 8}
    config = HYV4VLConfig(text_config=text, vision_config=vision, image_token_id=0, video_token_id=1)
    single, cut = twins(HYV4VLForConditionalGeneration(config))
    tokens = batch(1, 15)["input_ids"].clamp(min=2)
    assert_same_step(single, cut, {"input_ids": tokens, "labels": tokens})
    with pytest.raises(ValueError, match="input_ids has other values"):
        cut(input_ids=tokens.roll(dist.get_rank()))
    tokens[:, 5:11] = 0
    image = {"pixel_values": torch.randn(16, 12), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    image["mm_token_type_ids"] = (tokens == 0).int()
    assert_same_step(single, cut, image | {"input_ids": tokens, "labels": tokens.where(tokens > 0, -100)})


def fuses_the_loss(kind):
    """Against the loss that one process takes from its logits."""
    single, cut = twins(pair(kind)[1])
    patch(cut, indexer_loss="sparse", fused_loss=True, context_parallel=whole_mesh())
    for inputs in (packed_with_few_labels(), BATCHES["a rank of padding"](), BATCHES["two tokens"]()):
        assert_same_step(single, cut, inputs | {"output_router_logits": kind == "deepseek_v4"})
    assert cut(**inputs).logits is None


def checkpoints(kind, reentrant):
    single, cut = twins(pair(kind)[1])
    cut.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for name in ("packed and padded", "a rank of padding"):
        assert_same_step(single, cut, BATCHES[name]())


def under_ddp(kind):
    single, cut = twins(pair(kind)[1])
    wrapped = DistributedDataParallel(cut)
    for name in ("a rank of padding", "packed"):
        assert_same_step(single, cut, BATCHES[name](), wrapped, is_averaged=True)


def fully_sharded(model):
    for module in (*model.get_decoder().layers, model):
        fully_shard(module, mesh=whole_mesh())
    return model


def under_fsdp(kind):
    single, cut = twins(pair(kind)[1])
    fully_sharded(cut).gradient_checkpointing_enable({"use_reentrant": False})
    for name in ("a rank of padding", "packed"):
        assert_same_step(single, cut, BATCHES[name](), is_averaged=True)


def beside_data_parallelism(kind):
    """Each pair of ranks cuts its own half of the batch."""
    grid, inputs = mesh_of(2, 2), batch(2, 21)
    single, cut = twins(pair(kind)[1], mesh=grid["ep"])
    own = {name: rows.chunk(2)[grid["dp"].get_local_rank()] for name, rows in inputs.items()}
    expected, actual = single(**inputs).loss, fully_sharded(cut)(**own).loss
    expected.backward()
    actual.backward()
    assert_close((mean_over_ranks(actual), gradients(cut)), (expected, gradients(single)), **TOLERANCE)


def compiles(kind):
    single, cut = twins(shallow(kind)[1])
    torch.compiler.reset()
    compiled = torch.compile(cut, fullgraph=True, backend="aot_eager")
    assert_same_step(single, cut, packed_and_padded(), compiled)


def balances():
    alone = [dist.new_group([rank]) for rank in range(dist.get_world_size())][dist.get_rank()]
    single, cut = twins(pair("deepseek_v32")[1])
    balancers = LoadBalancer(single, 0.02, alone), LoadBalancer(cut, 0.02)
    for name in ("padded", "packed", "a rank of padding"):
        inputs = BATCHES[name]()
        single(**inputs), cut(**inputs)
        assert balancers[0].step() == balancers[1].step()
    assert torch.equal(biases(cut), biases(single))


def refusals():
    rank, (_, cut), inputs = dist.get_rank(), twins(shallow("deepseek_v32")[1]), batch(2, 8)
    for changed, message in [
        ({name: rows[:, rank:] for name, rows in inputs.items()}, r"input_ids is \[2, 8\] on the mesh's rank 0 and"),
        ({name: rows[:, 8 * rank :] for name, rows in inputs.items()}, r"and \[2, 0\] on its rank 1"),
        ({"input_ids": inputs["input_ids"].roll(rank)}, "input_ids has other values"),
        ({"attention_mask": torch.ones(2, 8) if rank else None}, "attention_mask is absent"),
        ({"attention_mask": torch.ones(2, 8).tril(6 + rank)}, "attention_mask has other values"),
        ({"labels": inputs["labels"][:, rank:]}, r"labels is \[2, 8\] on the mesh's rank 0 and"),
        ({"labels": inputs["labels"] if rank else None}, "labels is absent"),
        ({"labels": inputs["labels"].roll(rank)}, "labels has other values"),
        ({"shift_labels": inputs["labels"].roll(rank)}, "shift_labels has other values"),
        ({"attention_mask": torch.ones(2, 1, 8, 8)}, "context_parallel needs the sparse attention"),
        ({"labels": inputs["labels"][:, :4]}, "expected the whole batch's"),
        ({"cache": DynamicCache(config=cut.config)}, "takes no cache"),
        ({"logits_to_keep": 1}, "takes no logits_to_keep"),
    ]:
        with pytest.raises(ValueError, match=message):
            cut.eval()(**inputs | changed)
    with pytest.raises(ValueError, match="input_ids has other values"):
        cut.model(inputs["input_ids"].roll(rank))
    with pytest.raises(ValueError, match="to generate"):
        cut.generate(inputs["input_ids"], max_new_tokens=1)
    cut.loss_function = lambda logits, **_: logits.mean()
    with pytest.raises(ValueError, match="needs transformers' ForCausalLMLoss"):
        cut(**inputs)
    cut.forward = MethodType(type(cut).forward, cut)  # as TRL's trainers set theirs
    with pytest.raises(ValueError, match="TRL's own head"):
        cut(**inputs, fused_lm_head=True)
    del cut.forward
    assert patch(cut).generate(inputs["input_ids"], max_new_tokens=1).shape == (2, 9)
    with pytest.raises(ValueError, match="has 2 dimensions"):
        patch(cut, context_parallel=mesh_of(1, dist.get_world_size()))


def refuses_what_it_cannot_cut():
    with pytest.raises(ValueError, match=r"cannot cut .*LinearAttention"):
        patch(shallow("glm5_next")[1], context_parallel=whole_mesh())
    with pytest.raises(ValueError, match="no sparse attention"):
        patch(shallow("deepseek_v3")[1], context_parallel=whole_mesh())

    class Classifier(GenericForSequenceClassification, DeepseekV32PreTrainedModel):
        pass

    with pytest.raises(ValueError, match="Classifier, whose head reads whole rows"):
        patch(Classifier(shallow("deepseek_v32")[0].config), context_parallel=whole_mesh())


def saved_bytes(model, inputs):
    parameters, saved = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}, {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(**inputs)
    return sum(storage.nbytes() for address, storage in saved.items() if address not in parameters)


def saves_its_share(kind):
    (single, cut), inputs = twins(pair(kind)[1]), batch(1, 2048)
    share = saved_bytes(cut, inputs) / saved_bytes(single, inputs)
    assert share <= 0.6


class Traffic(torch.utils._python_dispatch.TorchDispatchMode):
    """Counts the numbers that this rank gives to all-gathers."""

    gathered = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops._c10d_functional.all_gather_into_tensor.default and args[0].is_floating_point():
            self.gathered += args[0].numel()
        return op(*args, **kwargs or {})


def sends_only_keys():
    """The manual's formulas, in which neither the hidden size nor the heads occur."""
    width = 16
    latent = width * (8 + 4 + 8)
    compressed = width * 16 + (width // 2) * (16 + 8) + 3 * 4 * (16 + 8)
    for kind, expected in (("deepseek_v32", latent), ("deepseek_v4", compressed)):
        with Traffic() as traffic:
            twins(shallow(kind)[1])[1](**batch(1, width * dist.get_world_size()))
        assert traffic.gathered == expected


def loaded(kind, folder, **parallelism):
    """A patched model in one process, and the same one as transformers splits it."""
    single = pair(kind)[0]
    single.save_pretrained(folder)  # only the first rank writes
    dist.barrier()
    config = DistributedConfig(**parallelism)
    return single, type(single).from_pretrained(folder, distributed_config=config).train()


def split_by_transformers(kind, folder, parallelism, stages=("dense", "sparse"), cuts=False):
    single, model = loaded(kind, folder, **parallelism)
    mesh = mesh_of(parallelism["fsdp_size"], parallelism.get("tp_size", 1))["dp"] if cuts else None
    if "tp_size" in parallelism:
        with pytest.raises(ValueError, match="ranks of one tensor-parallel group"):
            patch(model, context_parallel=whole_mesh())
        with pytest.raises(ValueError, match="as under tensor parallelism"):
            patch(model, fused_loss=True)
    for stage in stages:
        patch(single, indexer_loss=stage)
        patch(model, indexer_loss=stage, strict=True, fused_loss="tp_size" not in parallelism, context_parallel=mesh)
        assert_same_step(single, model, packed_and_padded(), is_averaged=True)
    assert "stock" not in patch_report(model)
    inputs = batch(1, 8)
    with torch.no_grad():
        for is_patched in (True, False):
            expected = single(**inputs).loss
            with observers.observe((calls := []).append):
                assert_close(model(**inputs).loss, expected, **TOLERANCE)
            assert (
                any("matmul" in call.primitive.name or "experts" in call.primitive.name for call in calls) == is_patched
            )
            unpatch(single), unpatch(model)
