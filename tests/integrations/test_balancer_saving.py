"""What LoadBalancer learns is saved and resumed, and belongs to the adapter where there is one."""

import copy
import pickle

import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.trainer_utils import load_sharded_checkpoint

from hmops.integrations.transformers import LoadBalancer, patch
from tests.integrations.test_balancer import biases, stock_model
from tests.integrations.tiny import VOCABULARY
from tests.repeats import repeats

TOKENS = torch.randint(VOCABULARY, (8, 12), generator=torch.Generator().manual_seed(0))
RATE = 0.0501  # enough to change the routing, and no number of 16 bits

# PEFT copies the router in the first two, and cannot in the others.
SETUPS = {
    "bias in the gate": ("deepseek_v3", {}),
    "bias in a child": ("ernie4_5_moe", {}),
    "bias in the block": ("minimax_m2", {"target_parameters": ["experts.down_proj"]}),
    "LoRA on the gate": ("deepseek_v3", {"target_parameters": ["gate.weight"]}),
}
every_setup = pytest.mark.parametrize("setup", SETUPS)
both_ways = pytest.mark.parametrize("setup", ["bias in the gate", "bias in the block"])


def base(setup):
    return stock_model(SETUPS[setup][0])


def lora(setup, **options):
    return LoraConfig(r=2, target_modules=["o_proj"], **SETUPS[setup][1] | options)


def adapted(setup, dtype=torch.float32):
    torch.manual_seed(0)
    return get_peft_model(base(setup).to(dtype), lora(setup, init_lora_weights=False))


@torch.no_grad()
def logits(model):
    result = model.eval()(TOKENS).logits
    model.train()
    return result


def learn(model, balancer=None, tokens=TOKENS):
    balancer, before = balancer or LoadBalancer(model, RATE), logits(model)
    for _ in range(3):
        model(tokens)
        balancer.step()
    assert (logits(model) - before).abs().max() > 1e-3
    return logits(model)


def trainable(model):
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


@every_setup
def test_plain_peft_loads_the_adapter_and_the_base_is_untouched(setup, tmp_path):
    model = adapted(setup)
    names = trainable(model)
    learned = learn(model)
    with model.disable_adapter():
        assert torch.equal(logits(model), logits(base(setup)))
    assert torch.equal(logits(model), learned)
    assert trainable(model) == names
    model.save_pretrained(tmp_path)
    assert not any("experts" in key and "lora" not in key for key in load_file(tmp_path / "adapter_model.safetensors"))
    assert torch.equal(logits(PeftModel.from_pretrained(base(setup), tmp_path)), learned)


@every_setup
def test_merging_keeps_the_biases_and_unloading_drops_them(setup, tmp_path):
    model = adapted(setup)
    learned = learn(model)
    assert torch.equal(logits(copy.deepcopy(model).unload()), logits(base(setup)))
    merged = model.merge_and_unload()
    assert merged.state_dict().keys() == base(setup).state_dict().keys()
    merged.save_pretrained(tmp_path)
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), learned)


@every_setup
def test_each_adapter_has_its_own(setup, tmp_path):
    model = adapted(setup)
    balancer = LoadBalancer(model, RATE)
    first = learn(model, balancer)
    model.add_adapter("second", lora(setup))
    model.set_adapter("second")
    assert torch.equal(logits(model), logits(base(setup)))
    second = learn(model, balancer, TOKENS[:1])
    model.save_pretrained(tmp_path)
    model.load_adapter(tmp_path / "second", "third")
    for adapter, expected in (("third", second), ("default", first), ("second", second)):
        model.set_adapter(adapter)
        assert torch.equal(logits(model), expected)
    model.delete_adapter("second")
    assert torch.equal(logits(model), first)


@both_ways
def test_the_balancer_may_come_before_the_adapter(setup):
    expected, model = learn(adapted(setup)), base(setup)
    balancer = LoadBalancer(model, RATE)
    torch.manual_seed(0)
    model = get_peft_model(model, lora(setup, init_lora_weights=False))
    assert torch.equal(learn(model, balancer), expected)
    with model.disable_adapter():
        assert torch.equal(logits(model), logits(base(setup)))


@both_ways
def test_state_dicts_and_pickles(setup):
    model, resumed = adapted(setup), adapted(setup)
    learned = learn(model)
    LoadBalancer(resumed)
    resumed.load_state_dict(model.state_dict())
    for twin in (resumed, pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(twin), learned)
        with twin.disable_adapter():
            assert torch.equal(logits(twin), logits(base(setup)))


@both_ways
def test_an_adapter_that_was_saved_without_biases_loads(setup, tmp_path):
    saved, model = adapted(setup), get_peft_model(base(setup), lora(setup))
    saved.save_pretrained(tmp_path)
    LoadBalancer(model)
    model.load_adapter(tmp_path, "default")
    assert torch.equal(logits(model), logits(saved))


@pytest.mark.parametrize("listed", [None, ["gate"], ["mlp"]])
def test_a_router_trains_only_if_the_user_listed_it(listed, tmp_path):
    config = lora("bias in the gate", modules_to_save=listed)
    model = get_peft_model(base("bias in the gate"), config)
    names = trainable(model)
    learn(model)
    assert config.modules_to_save == listed
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(base("bias in the gate"), tmp_path, is_trainable=True)
    learn(loaded)
    loaded.set_adapter("default")
    assert trainable(loaded) == trainable(model) == names
    with loaded.disable_adapter():
        assert torch.equal(logits(loaded), logits(base("bias in the gate")))


@pytest.mark.parametrize("setup", [None, "bias in the gate", "bias in the block", "LoRA on the gate"])
def test_a_resumed_run_in_bfloat16_equals_an_unbroken_one(setup, tmp_path):
    def train(checkpoint=None):
        model = patch(stock_model("deepseek_v3")).bfloat16() if setup is None else adapted(setup, torch.bfloat16)
        arguments = TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, per_device_train_batch_size=2, learning_rate=1e-2,
            disable_tqdm=True, dataloader_pin_memory=False, use_cpu=True,
        )  # fmt: skip
        data = [{"input_ids": row, "labels": row} for row in TOKENS]
        Trainer(model, arguments, train_dataset=data, callbacks=[LoadBalancer(model, RATE)]).train(checkpoint)
        return model

    unbroken, resumed = train(), train(str(tmp_path / "checkpoint-2"))
    assert biases(unbroken).any()
    assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["deepseek_v4", "minimax_m2", "ernie4_5_moe"])
@repeats("MiniMax-M2, whose experts and biases are both renamed", lambda kind: kind != "minimax_m2")
def test_trainers_loader_reads_a_sharded_checkpoint_in_the_original_format(kind, tmp_path):
    model, resumed = stock_model(kind), stock_model(kind)
    learn(model)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    for tensor in resumed.state_dict().values():
        tensor.zero_()
    LoadBalancer(resumed)
    load_sharded_checkpoint(resumed, tmp_path, strict=False)
    assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_prompt_learning_is_refused():
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="prompt-learning adapter"):
        LoadBalancer(get_peft_model(stock_model("deepseek_v3"), config))
