"""`load` on checkpoints in DeepSeek's own form, against stock twins that have the decoded weights."""

import copy
import functools
import pickle

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, GenerationConfig, Trainer, TrainingArguments

from hmops.integrations.transformers import LoadBalancer, load, patch, patch_report, unpatch
from tests.integrations.checkpoints import released, write
from tests.integrations.test_balancer import biases
from tests.integrations.tiny import VOCABULARY, gradients
from tests.repeats import repeats

FORMS = {
    "V3.2 in FP8": ("deepseek_v32", False),
    "V4 in FP4": ("deepseek_v4", True),
    "V4 in FP8": ("deepseek_v4", False),
}
TOKENS = torch.randint(VOCABULARY, (4, 12), generator=torch.Generator().manual_seed(0))
INPUTS = {"input_ids": TOKENS, "labels": TOKENS}
both_formats = pytest.mark.parametrize("form", ["V3.2 in FP8", "V4 in FP4"])


@functools.cache
def _released(form):
    return released(*FORMS[form])


def checkpoint(form):
    return copy.deepcopy(_released(form))


def loaded(form, folder, **options):
    """The model, and its twin."""
    tensors, config, twin = checkpoint(form)
    return load(write(folder, tensors, config), **options), twin


def with_lora(model, targets=("q_b_proj", "wq_b", "o_proj", "o_b_proj")):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=2, target_modules=targets, init_lora_weights=False))


@torch.no_grad()
def logits(model):
    return model.eval()(TOKENS).logits


def bits(tensors):
    return {name: (tensor.dtype, tensor.shape, tensor.view(torch.uint8).tolist()) for name, tensor in tensors.items()}


def routed(tensors):
    return {name: tensor for name, tensor in tensors.items() if ".experts." in name}


@pytest.mark.parametrize("form", FORMS)
def test_loss_and_lora_gradients_are_the_decoded_twins(form, tmp_path):
    (model, info), twin = loaded(form, tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert "stock" not in patch_report(model)
    decoded = {name: tensor for name, tensor in twin.state_dict().items() if ".experts." not in name}
    assert_close({name: model.state_dict()[name] for name in decoded}, decoded, rtol=0, atol=0)
    packed, whole = (sum(tensor.nbytes for tensor in routed(each.state_dict()).values()) for each in (model, twin))
    assert packed < whole * (0.14 if "FP4" in form else 0.3)
    assert_close(gradients(with_lora(model), **INPUTS), gradients(with_lora(twin), **INPUTS))


@both_formats
def test_the_indexer_loss_the_balancer_and_generation(form, tmp_path):
    def train(model):
        model = patch(with_lora(model), indexer_loss="sparse", strict=True).train()
        balancer, result = LoadBalancer(model, 0.05), gradients(model, **INPUTS)
        balancer.step()
        return result, biases(model), model.eval().generate(input_ids=TOKENS, max_new_tokens=3, do_sample=False)

    model, twin = loaded(form, tmp_path)
    assert_close(train(model), train(twin))


def test_loading_decodes_no_routed_expert(tmp_path, monkeypatch):
    tensors, config, _ = released("deepseek_v32", moe_intermediate_size=40, n_shared_experts=2)
    made = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not result.is_meta and result.dtype == torch.float32:
                made.add(tuple(result.shape))
            return result

    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a mode does not follow into threads
    with Watch():
        load(write(tmp_path, tensors, config))
    assert (80, 32) in made  # the shared experts
    assert not [shape for shape in made if 40 in shape or shape == (8, 80, 32)]


@both_formats
@pytest.mark.parametrize("original_format", [True, False])
@repeats("the other packed format", lambda form, original_format: "FP4" in form and not original_format)
def test_saving_loses_nothing(form, original_format, tmp_path):
    model, _ = loaded(form, tmp_path)
    model.save_pretrained(tmp_path, save_original_format=original_format, max_shard_size="50KB")  # over its own files
    again = load(tmp_path)
    assert bits(again.state_dict()) == bits(model.state_dict())
    assert torch.equal(logits(again), logits(model))
    again.save_pretrained(tmp_path / "again")
    assert bits(load(tmp_path / "again").state_dict()) == bits(model.state_dict())


@pytest.mark.parametrize("form", FORMS)
def test_experts_are_saved_as_they_were_released_after_any_cast(form, tmp_path):
    model, _ = loaded(form, tmp_path)
    with_lora(model.to(torch.bfloat16).half().double().float()).merge_and_unload().save_pretrained(tmp_path / "saved")
    expected = {name: tensor for name, tensor in checkpoint(form)[0].items() if "mtp" not in name and "61" not in name}
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    if "V4" in form:  # transformers adds this prefix to any V4 that it saves
        saved = {name.removeprefix("model."): tensor for name, tensor in saved.items()}
    assert bits(routed(saved)) == bits(routed(expected))


def test_transformers_alone_reads_what_was_saved(tmp_path):
    tensors, config, twin = released("deepseek_v32", block=(16, 16))  # it cannot read short blocks
    load(write(tmp_path, tensors, config)).save_pretrained(tmp_path / "saved")
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "saved")), logits(twin))


@both_formats
@repeats("the other packed format", lambda form: "FP8" in form)
def test_bfloat16(form, tmp_path):
    model, twin = loaded(form, tmp_path, dtype=torch.bfloat16)
    twin.save_pretrained(tmp_path / "twin")
    twin = load(tmp_path / "twin", dtype=torch.bfloat16)  # which packs nothing
    assert "stock" not in patch_report(twin)
    assert_close(model.state_dict() | routed(twin.state_dict()), routed(model.state_dict()) | twin.state_dict())
    assert (logits(model) - logits(twin)).abs().median() < 0.01


def test_copies_pickles_and_an_unpatched_model_stay_packed(tmp_path):
    model, twin = loaded("V4 in FP4", tmp_path, experts_implementation="eager")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), unpatch(model)):
        other.set_experts_implementation("batched_mm")
        assert_close(logits(other), logits(twin))


def test_options_and_the_folders_settings(tmp_path):
    GenerationConfig(max_new_tokens=7).save_pretrained(tmp_path)
    model, _ = loaded("V3.2 in FP8", tmp_path, index_topk=2, attn_implementation="eager", trust_remote_code=True)
    assert (model.config.index_topk, model.config._attn_implementation) == (2, "eager")
    assert model.generation_config.max_new_tokens == 7
    assert with_lora(model).peft_config["default"].base_model_name_or_path == str(tmp_path)


@pytest.mark.parametrize(
    ("form", "on_disk"), [("V3.2 in FP8", "layers.1.mlp"), ("V3.2 in FP8", "layers.1"), ("V4 in FP4", "layers.1")]
)
def test_a_device_map(form, on_disk, tmp_path):
    twin = checkpoint(form)[2]
    steps = ["model", *on_disk.split(".")]
    places = {}
    for path in (steps[:depth] for depth in range(len(steps))):
        places.pop(".".join(path), None)
        places |= {".".join([*path, name]): "cpu" for name, _ in twin.get_submodule(".".join(path)).named_children()}
    places[".".join(steps)] = "disk"
    model, _ = loaded(form, tmp_path, device_map=places, offload_folder=tmp_path / "offloaded")
    assert "stock" not in patch_report(patch(model, indexer_loss="sparse"))
    with torch.no_grad():
        assert_close(model(**INPUTS).loss, patch(twin, indexer_loss="sparse")(**INPUTS).loss)
    assert_close(logits(unpatch(model)), logits(twin))


@pytest.mark.filterwarnings("ignore:The following .*_pattern keys")
def test_all_linear_means_all_but_the_packed_experts(tmp_path):
    model, twin = loaded("V3.2 in FP8", tmp_path)
    adapted = gradients(with_lora(copy.deepcopy(model), "all-linear"), **INPUTS)
    assert any("shared_experts" in name for name in adapted)
    assert not routed(adapted)
    with_lora(twin, "all-linear").save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="adapts routed experts, which are packed"):
        PeftModel.from_pretrained(model, tmp_path / "adapter")
    with pytest.raises(ValueError, match="holds an adapter"):
        load(tmp_path / "adapter")


@both_formats
@repeats("the other packed format", lambda form: "FP8" in form)
def test_a_resumed_run_without_adapters_equals_an_unbroken_one(form, tmp_path):
    def train(resumed=None):
        arguments = TrainingArguments(
            tmp_path / "run", max_steps=2, save_steps=1, learning_rate=1e-2, disable_tqdm=True, use_cpu=True
        )
        model, _ = loaded(form, tmp_path)
        Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS]).train(resumed)
        return model.state_dict()

    unbroken = train()
    (tmp_path / "run" / "checkpoint-1" / "config.json").unlink()  # Trainer rejects any DeepSeek-V4's
    assert_close(train(str(tmp_path / "run" / "checkpoint-1")), unbroken, rtol=0, atol=0)


EXPERT, DENSE = "model.layers.1.mlp.experts.3.up_proj.weight", "model.layers.0.self_attn.kv_a_proj_with_mqa.weight"
FP4_EXPERT = "layers.2.ffn.experts.7.w2"


@pytest.mark.parametrize(
    ("form", "name", "change", "message"),
    [
        ("V3.2 in FP8", f"{EXPERT}_scale_inv", None, "is missing"),
        ("V3.2 in FP8", f"{DENSE}_scale_inv", None, "is missing"),
        ("V3.2 in FP8", EXPERT, None, "is missing"),
        ("V3.2 in FP8", f"{EXPERT}_scale_inv", lambda scales: scales[:-1], r"has shape \[2, 2\], expected \[3, 2\]"),
        ("V3.2 in FP8", f"{DENSE}_scale_inv", torch.flatten, "has shape"),
        ("V3.2 in FP8", f"{DENSE}_scale_inv", torch.Tensor.long, "is I64"),
        ("V3.2 in FP8", DENSE, torch.Tensor.bfloat16, "is BF16"),
        ("V3.2 in FP8", EXPERT, lambda codes: codes[:-1], r"expected F8_E4M3 \[32, 32\]"),
        ("V4 in FP4", f"{FP4_EXPERT}.scale", None, "missing"),
        ("V4 in FP4", f"{FP4_EXPERT}.scale", torch.flatten, "has shape"),
        ("V4 in FP4", f"{FP4_EXPERT}.scale", torch.Tensor.float, "expected F8_E8M0"),
    ],
)
def test_a_bad_tensor_is_named(form, name, change, message, tmp_path):
    tensors, config, _ = checkpoint(form)
    tensor = tensors.pop(name)
    if change:
        tensors[name] = change(tensor)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load(write(tmp_path, tensors, config))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": None}, "weight_block_size is None"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, "has shape"),
        ({"n_routed_experts": 16}, r"experts.gate_up_proj_codes is U8 \[8, 64, 32\], but the config needs"),
    ],
)
def test_a_config_that_does_not_fit(change, message, tmp_path):
    tensors, config, _ = checkpoint("V3.2 in FP8")
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path, tensors, config | change))


def test_a_shard_that_is_cut_short_is_named(tmp_path):
    shard = write(tmp_path, *checkpoint("V4 in FP4")[:2]) / "model-00002-of-00003.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(OSError, match=f"{shard.name} is damaged"):
        load(tmp_path)


def test_a_decoded_checkpoint_that_still_has_its_quantization_config(tmp_path):
    _, config, twin = checkpoint("V3.2 in FP8")
    twin.config.quantization_config = config["quantization_config"]
    twin.save_pretrained(tmp_path)
    model = load(tmp_path)
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert not hasattr(model.config, "quantization_config")
