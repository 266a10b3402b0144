"""Post-train a DeepSeek-V4 with TRL: SFT with packing and LoRA, then GRPO against a patched reference.

    python examples/post_train_with_trl.py

It needs trl and peft. The model is tiny and random, and its task is to count on from a number. A real model and its
tokenizer come from `from_pretrained`.
"""

import tempfile
from itertools import pairwise

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, DeepseekV4Config, DeepseekV4ForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from hmops.integrations.transformers import IndexerLossLogger, LoadBalancer, patch

NUMBERS = 14
CONFIG = DeepseekV4Config(
    vocab_size=NUMBERS + 2, pad_token_id=NUMBERS, eos_token_id=NUMBERS + 1, bos_token_id=None,
    hidden_size=32, num_hidden_layers=1, layer_types=["compressed_sparse_attention"],
    num_attention_heads=2, head_dim=16, q_lora_rank=16, o_groups=2, o_lora_rank=8, sliding_window=4,
    index_n_heads=4, index_head_dim=8, index_topk=2, initializer_range=0.2,
    mlp_layer_types=["moe"], n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=16,
)  # fmt: skip
ARGUMENTS = {"bf16": False, "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}


def make_tokenizer():
    words = [*map(str, range(NUMBERS)), "<pad>", "<eos>"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>")


def count(start, length):
    return " ".join(str((start + offset) % NUMBERS) for offset in range(length))


def counts_on(prompts, completions, **_):
    """The reward: the share of a completion's numbers that follow the one before."""
    rewards = []
    for prompt, completion in zip(prompts, completions, strict=True):
        numbers = [int(word) for word in (prompt.split()[-1], *completion.split())]
        steps = [(after - before) % NUMBERS == 1 for before, after in pairwise(numbers)]
        rewards.append(sum(steps) / max(len(steps), 1))
    return rewards


def supervised_fine_tuning(base_folder, adapter_folder):
    model = patch(AutoModelForCausalLM.from_pretrained(base_folder), indexer_loss="sparse")
    texts = [count(start, length) for start in range(NUMBERS) for length in (9, 14, 22)]
    arguments = SFTConfig(
        adapter_folder, packing=True, max_length=48, max_steps=30, logging_steps=10, learning_rate=2e-2,
        per_device_train_batch_size=2, **ARGUMENTS,
    )  # fmt: skip
    trainer = SFTTrainer(
        model,
        arguments,
        train_dataset=Dataset.from_dict({"text": texts}),
        processing_class=make_tokenizer(),
        # These names give the indexer's projections adapters too.
        peft_config=LoraConfig(r=8, target_modules=["q_b_proj", "kv_proj", "o_b_proj", "weights_proj"]),
        callbacks=[LoadBalancer(model, rate=0.01), IndexerLossLogger()],
    )
    trainer.train()
    trainer.save_model()  # the adapter, with its routing biases
    return trainer


def reinforcement_learning(model_folder, output_folder):
    model = patch(AutoModelForCausalLM.from_pretrained(model_folder))
    arguments = GRPOConfig(
        output_folder, beta=0.04, num_generations=4, max_completion_length=6, max_steps=4, logging_steps=1,
        learning_rate=1e-3, per_device_train_batch_size=8, **ARGUMENTS,
    )  # fmt: skip
    trainer = GRPOTrainer(
        model,
        reward_funcs=counts_on,
        args=arguments,
        train_dataset=Dataset.from_dict({"prompt": [count(start, 8 + start % 3) for start in range(NUMBERS)]}),
        processing_class=make_tokenizer(),
        callbacks=[LoadBalancer(model)],
    )
    patch(trainer.ref_model)  # which TRL has loaded from the model's folder
    trainer.train()
    return trainer


def main():
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        DeepseekV4ForCausalLM(CONFIG).save_pretrained(f"{folder}/base")
        sft = supervised_fine_tuning(f"{folder}/base", f"{folder}/adapter")

        # Loading and merging the adapter needs nothing of hmops.
        base = AutoModelForCausalLM.from_pretrained(f"{folder}/base")
        PeftModel.from_pretrained(base, f"{folder}/adapter").merge_and_unload().save_pretrained(f"{folder}/merged")

        grpo = reinforcement_learning(f"{folder}/merged", f"{folder}/grpo")
    return sft, grpo


if __name__ == "__main__":
    main()
