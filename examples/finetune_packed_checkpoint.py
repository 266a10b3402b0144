"""Fine-tune a DeepSeek-V4 whose experts stay in FP4, from `load` to a saved adapter.

    python examples/finetune_packed_checkpoint.py

It needs peft and accelerate. It first writes a tiny random checkpoint; give `load` a released one's folder instead.
"""

import re
import tempfile

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import DeepseekV4Config, DeepseekV4ForCausalLM, Trainer, TrainingArguments

from hmops.integrations.transformers import LoadBalancer, load, patch

CONFIG = DeepseekV4Config(
    vocab_size=64, hidden_size=32, num_hidden_layers=1, layer_types=["compressed_sparse_attention"],
    num_attention_heads=2, head_dim=16, q_lora_rank=16, o_groups=2, o_lora_rank=8, sliding_window=8,
    index_n_heads=4, index_head_dim=8, index_topk=4, initializer_range=0.2,
    mlp_layer_types=["moe"], n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=32,
    quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"},
)  # fmt: skip


def write_checkpoint(folder):
    """As DeepSeek-V4 is released: routed experts in FP4, most other matrices in FP8, and powers of two as scales."""
    DeepseekV4ForCausalLM(CONFIG).bfloat16().save_pretrained(folder)
    tensors = load_file(f"{folder}/model.safetensors")
    for name, weight in list(tensors.items()):
        scale_name = name.removesuffix("weight") + "scale"
        if ".experts." in name:  # two codes in a byte, and a scale for every 32
            rows, columns = weight.shape
            tensors[name] = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
            tensors[scale_name] = torch.full((rows, columns // 32), 2**-5).to(torch.float8_e8m0fnu)
        elif re.search(r"attn\.w|shared_experts", name):  # each of these is smaller than one block
            tensors[name] = (weight * 2**8).to(torch.float8_e4m3fn)
            tensors[scale_name] = torch.full((1, 1), 2**-8).to(torch.float8_e8m0fnu)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, f"{folder}/model.safetensors")


@torch.no_grad()
def report(title, model, tokens):
    print(f"{title}: loss {model.eval()(tokens.to(model.device), labels=tokens.to(model.device)).loss:.3f}")


def main(checkpoint, output):
    text = (torch.randint(64, (32, 1)) + torch.arange(48)) % 64

    model = patch(load(checkpoint), indexer_loss="sparse")
    packed = sum(tensor.nbytes for name, tensor in model.state_dict().items() if ".experts." in name)
    config = model.config
    decoded = (
        2 * config.num_hidden_layers * config.n_routed_experts * 3 * config.hidden_size * config.moe_intermediate_size
    )
    print(f"the routed experts take {packed} bytes, and would take {decoded} in bfloat16")

    # These names give the indexer's projections adapters too.
    model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_b_proj", "kv_proj", "o_b_proj", "weights_proj"]))
    arguments = TrainingArguments(
        output, max_steps=25, learning_rate=2e-2, per_device_train_batch_size=4,
        save_strategy="no", disable_tqdm=True, dataloader_pin_memory=False,
    )  # fmt: skip
    data = [{"input_ids": row, "labels": row} for row in text]
    report("before", model, text)
    Trainer(model, arguments, train_dataset=data, callbacks=[LoadBalancer(model)]).train()
    report("after", model, text)
    model.save_pretrained(output)

    reloaded = PeftModel.from_pretrained(patch(load(checkpoint), indexer_loss="sparse"), output)
    report("reloaded", reloaded, text)


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(f"{folder}/checkpoint")
        main(f"{folder}/checkpoint", f"{folder}/adapter")
