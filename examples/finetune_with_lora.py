"""Fine-tune a DeepSeek-V4 with Trainer and LoRA: warm its indexer up, then train sparsely with balanced experts.

    python examples/finetune_with_lora.py

It needs peft and accelerate. The model is tiny and random; a real one comes from `from_pretrained`.
"""

import tempfile

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import DeepseekV4Config, DeepseekV4ForCausalLM, Trainer, TrainingArguments

from hmops.integrations.transformers import LoadBalancer, patch

CONFIG = DeepseekV4Config(
    vocab_size=64, hidden_size=32, num_hidden_layers=1, layer_types=["compressed_sparse_attention"],
    num_attention_heads=2, head_dim=16, q_lora_rank=16, o_groups=2, o_lora_rank=8, sliding_window=8,
    index_n_heads=4, index_head_dim=8, index_topk=4, initializer_range=0.2,
    mlp_layer_types=["moe"], n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=16,
)  # fmt: skip


def train(model, data, steps, callbacks=()):
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, max_steps=steps, learning_rate=1e-2, per_device_train_batch_size=4, gradient_accumulation_steps=2,
            save_strategy="no", disable_tqdm=True, dataloader_pin_memory=False,
        )  # fmt: skip
        Trainer(model, arguments, train_dataset=data, callbacks=list(callbacks)).train()


@torch.no_grad()
def report(title, model, tokens):
    outputs = model.eval()(tokens.to(model.device), labels=tokens.to(model.device))
    print(f"{title}: text loss {outputs.loss - outputs.indexer_loss:.3f}, indexer loss {outputs.indexer_loss:.3f}")


def main(folder):
    torch.manual_seed(0)
    text = (torch.randint(64, (32, 1)) + torch.arange(48)) % 64
    data = [{"input_ids": row, "labels": row} for row in text]
    model = DeepseekV4ForCausalLM(CONFIG)

    # The warm-up: attention sees every entry, and only the indexer learns.
    patch(model, indexer_loss="dense")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("indexer" in name)
    report("before the warm-up", model, text)
    train(model, data, steps=15)
    report("after the warm-up", model, text)
    model.save_pretrained(f"{folder}/base")  # the warm-up changed the indexer itself, which no adapter holds

    # The sparse stage. These names give the indexer's projections adapters too.
    patch(model, indexer_loss="sparse")
    model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_b_proj", "kv_proj", "o_b_proj", "weights_proj"]))
    balancer = LoadBalancer(model, rate=0.01)
    report("before the sparse stage", model, text)
    train(model, data, steps=30, callbacks=[balancer])
    report("after the sparse stage", model, text)
    print(f"the busiest expert is {balancer.imbalance:.0%} above the mean")
    model.save_pretrained(f"{folder}/adapter")

    # The adapter holds the routing biases too, and loads with PEFT alone.
    base = DeepseekV4ForCausalLM.from_pretrained(f"{folder}/base")
    reloaded = patch(PeftModel.from_pretrained(base, f"{folder}/adapter"), indexer_loss="sparse")
    report("reloaded", reloaded, text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
