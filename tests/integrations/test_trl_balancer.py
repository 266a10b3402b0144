"""LoadBalancer under TRL's trainers, which add adapters themselves and use the model as its own reference."""

import math
import runpy

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from torch.testing import assert_close
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from hmops.integrations.transformers import LoadBalancer
from tests.integrations.test_balancer_saving import RATE, adapted, base, both_ways, learn, logits, lora
from tests.integrations.test_examples import EXAMPLES

EXAMPLE = runpy.run_path(str(EXAMPLES / "post_train_with_trl.py"))
count, make_tokenizer = EXAMPLE["count"], EXAMPLE["make_tokenizer"]
ARGUMENTS = EXAMPLE["ARGUMENTS"] | {"logging_steps": 1, "per_device_train_batch_size": 4, "learning_rate": 1e-2}


def dpo(model, folder, **options):
    rows = [{"prompt": count(n, 3), "chosen": " " + count(n + 3, 4), "rejected": " " + count(n, 2)} for n in range(8)]
    trainer = DPOTrainer(
        model,
        args=DPOConfig(str(folder), max_steps=2, router_aux_loss_coef=0.0, **ARGUMENTS),
        train_dataset=Dataset.from_list(rows),
        processing_class=make_tokenizer(),
        callbacks=[LoadBalancer(model, RATE)],
        **options,
    )
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2))  # the policy starts as its reference
    assert trainer.state.log_history[0]["expert_imbalance"] > 0
    return trainer.model


@both_ways
def test_dpo_with_a_new_adapter_keeps_the_base_as_its_reference(setup, tmp_path):
    model = dpo(base(setup), tmp_path, peft_config=lora(setup))
    with model.disable_adapter():
        assert torch.equal(logits(model), logits(base(setup)))


@pytest.mark.parametrize(("setup", "is_reloaded"), [("bias in the gate", True), ("bias in the block", False)])
def test_dpo_with_a_trained_adapter_keeps_that_as_its_reference(setup, is_reloaded, tmp_path):
    model = adapted(setup)
    learned = learn(model)
    if is_reloaded:
        model.save_pretrained(tmp_path)
        model = PeftModel.from_pretrained(base(setup), tmp_path, is_trainable=True)
    dpo(model, tmp_path).set_adapter("ref")
    assert torch.equal(logits(model), learned)


def test_a_resumed_grpo_run_equals_an_unbroken_one(tmp_path):
    def train(checkpoint=None):
        model = base("bias in the gate")
        options = ARGUMENTS | {"save_strategy": "steps", "save_steps": 1, "max_steps": 2}
        torch.manual_seed(0)
        trainer = GRPOTrainer(
            model,
            reward_funcs=lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
            args=GRPOConfig(str(tmp_path), beta=0.1, num_generations=2, max_completion_length=3, **options),
            train_dataset=Dataset.from_dict({"prompt": [count(n, 2 + n % 3) for n in range(8)]}),
            processing_class=make_tokenizer(),
            peft_config=lora("bias in the gate"),
            callbacks=[LoadBalancer(model, RATE)],
        )
        trainer.train(checkpoint)
        return trainer.model.state_dict()

    assert_close(train(), train(str(tmp_path / "checkpoint-1")), rtol=0, atol=0)
