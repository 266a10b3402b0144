"""Train a small DeepSeek-V4 on one long packed sequence a step, with context parallelism and FSDP2.

    torchrun --standalone --nproc-per-node 2 examples/train_long_context.py

It runs on whatever accelerator torch finds, or on the CPU, and torch chooses HCCL, NCCL or gloo to match.
"""

import argparse
import inspect
import os

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

from hmops.integrations.transformers import LoadBalancer, patch

CONFIG = DeepseekV4Config(
    vocab_size=256,
    hidden_size=64,
    num_hidden_layers=2,
    layer_types=["compressed_sparse_attention", "heavily_compressed_attention"],
    mlp_layer_types=["moe", "moe"],
    num_attention_heads=2,
    head_dim=32,
    q_lora_rank=32,
    o_groups=1,
    o_lora_rank=32,
    index_n_heads=4,
    index_head_dim=16,
    index_topk=32,
    sliding_window=32,
    n_routed_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=32,
)


def packed_row(documents: list[bytes], length: int, sampler: torch.Generator) -> dict[str, Tensor]:
    """Random documents, end to end. Positions that start again mark where each begins."""
    tokens: list[int] = []
    positions: list[int] = []
    while len(tokens) < length:
        document = documents[int(torch.randint(len(documents), (), generator=sampler))]
        tokens += document
        positions += range(len(document))
    input_ids, position_ids = torch.tensor([tokens[:length]]), torch.tensor([positions[:length]])
    return {"input_ids": input_ids, "position_ids": position_ids, "labels": input_ids.where(position_ids > 0, -100)}


def main() -> None:
    if "WORLD_SIZE" not in os.environ:
        raise SystemExit(f"Start this with: torchrun --standalone --nproc-per-node 2 {__file__}")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=8191, help="tokens of the sequence; the ranks need not divide it")
    options = parser.parse_args()
    if options.length < 2:
        parser.error("--length must be at least 2")

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(device))
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))

    torch.manual_seed(0)
    model = patch(DeepseekV4ForCausalLM(CONFIG), indexer_loss="sparse", context_parallel=mesh).to(device)  # type: ignore[arg-type]
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)  # which also averages the gradients over the spans
    optimizer, balancer = torch.optim.AdamW(model.parameters(), lr=5e-3), LoadBalancer(model)

    classes = (value for value in vars(argparse).values() if inspect.isclass(value))
    documents = [inspect.getsource(value).encode() for value in classes]
    sampler = torch.Generator().manual_seed(0)  # every rank draws the same batch
    for step in range(1, options.steps + 1):
        batch = packed_row(documents, options.length, sampler)
        outputs = model(**{name: values.to(device) for name, values in batch.items()})
        outputs.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        balancer.step()
        if dist.get_rank() == 0:
            print(f"step {step:4}  loss {outputs.loss:.4f}  of which indexer {outputs.indexer_loss:.4f}", flush=True)
    dist.barrier()  # gloo's threads may still hold the last tensors, and freeing one as Python exits aborts the process
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
