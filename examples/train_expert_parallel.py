"""Train a small mixture-of-experts language model with FSDP2 and expert parallelism.

    torchrun --standalone --nproc-per-node 2 examples/train_expert_parallel.py

It runs on whatever accelerator torch finds, or on the CPU, and torch chooses HCCL, NCCL or gloo to match.
"""

import argparse
import inspect
import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import hmops

WIDTH, STREAMS, EXPERTS, LAYERS = 64, 4, 8, 2
BATCH, LENGTH = 16, 32  # the batch is that of all ranks together


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.gate = hmops.nn.MegaGate(hidden_size=WIDTH, num_experts=EXPERTS, top_k=2)
        self.experts = hmops.nn.GroupedExperts(hidden_size=WIDTH, intermediate_size=WIDTH, num_experts=EXPERTS)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.norm(x)
        _, weights, indices = self.gate(x)
        return self.experts(x, indices, weights), indices


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = hmops.nn.HyperConnection(Attention(), hidden_size=WIDTH, num_stream=STREAMS)
        self.mixture = hmops.nn.HyperConnection(Mixture(), hidden_size=WIDTH, num_stream=STREAMS)

    def forward(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        return self.mixture(self.attention(streams))


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = hmops.nn.HyperHead(hidden_size=WIDTH, num_stream=STREAMS)
        self.output = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The loss of predicting each next byte, and the experts that each layer chose."""
        streams, chosen = self.embedding(text[:, :-1]).tile(STREAMS), []
        for layer in self.layers:
            streams, indices = layer(streams)
            chosen.append(indices)
        return F.cross_entropy(self.output(self.head(streams)).mT, text[:, 1:]), chosen


def distribute(model: Any, device_type: str, expert_ranks: int) -> None:
    """Experts are divided along "ep", and sharded again along "dp". Everything else is sharded over all ranks."""
    ranks = dist.get_world_size()
    world = init_device_mesh(device_type, (ranks,))
    grid = init_device_mesh(device_type, (ranks // expert_ranks, expert_ranks), mesh_dim_names=("dp", "ep"))
    for layer in model.layers:
        fully_shard(layer.mixture.block.experts.shard(grid["ep"]), mesh=grid["dp"])
        fully_shard(layer, mesh=world)
    fully_shard(model, mesh=world)


def train(model: Any, device: torch.device, steps: int) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    by_mesh: dict[object, list[nn.Parameter]] = {}  # an optimizer's fused kernels take one mesh at a time
    for parameter in model.parameters():
        by_mesh.setdefault(parameter.device_mesh, []).append(parameter)
    optimizer = torch.optim.AdamW([{"params": group} for group in by_mesh.values()], lr=3e-3)
    windows = torch.tensor(list(inspect.getsource(argparse).encode())).unfold(0, LENGTH + 1, 1)
    sampler = torch.Generator().manual_seed(0)

    for step in range(1, steps + 1):
        batch = windows[torch.randint(len(windows), (BATCH,), generator=sampler)]
        loss, chosen = model(batch[rank::ranks].to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        for layer, indices in zip(model.layers, chosen, strict=True):
            layer.mixture.block.gate.update_bias(indices, group=dist.group.WORLD)
        if step in (1, steps) or step % 10 == 0:
            dist.all_reduce(total := loss.detach())
            if rank == 0:
                print(f"step {step:4}  loss {total.item() / ranks:.4f}", flush=True)


def main() -> None:
    if "WORLD_SIZE" not in os.environ:
        raise SystemExit(f"Start this with: torchrun --standalone --nproc-per-node 2 {__file__}")
    ranks = int(os.environ["WORLD_SIZE"])
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--expert-ranks", type=int, default=ranks, help="ranks that divide the experts (default: all)")
    options = parser.parse_args()
    if BATCH % ranks or options.expert_ranks < 1 or ranks % options.expert_ranks or EXPERTS % options.expert_ranks:
        parser.error(f"the ranks must divide {BATCH} rows, and --expert-ranks both the ranks and {EXPERTS} experts")

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(device))
    torch.manual_seed(0)
    model = LanguageModel().to(device)
    distribute(model, device.type, options.expert_ranks)
    train(model, device, options.steps)
    dist.barrier()  # gloo's threads may still hold the last tensors, and freeing one as Python exits aborts the process
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
