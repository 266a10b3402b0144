"""Time and peak memory of a whole training step of transformers' DeepSeek-V4 on the CPU: stock against patched.

A step is forward, backward and fused AdamW, in float32. Every contender has a process of its own, starts from the same
weights and sees the same batches. The stock contenders are transformers' experts implementations.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

PATCHED = "patched"
STOCK = ("grouped_mm", "eager", "batched_mm")  # on the CPU the default, "auto", is grouped_mm
_SECONDS_EACH = 20  # a slow contender stops early, though never before two timed steps

# DeepSeek-V4 scaled down to 100M parameters, with its four streams, six experts a token and every kind of layer.
CONFIG: dict[str, Any] = {
    "vocab_size": 8192,
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
    "n_routed_experts": 56,
    "moe_intermediate_size": 256,
    "num_experts_per_tok": 6,
    "hc_mult": 4,
    "num_attention_heads": 8,
    "head_dim": 64,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "index_n_heads": 8,
    "index_head_dim": 32,
    "index_topk": 64,
    "use_cache": False,
}


class Result(NamedTuple):
    seconds: float  # the median step
    peak_bytes: int  # resident, of the whole process
    loss: float  # of the third step, by which the gradients have had their say
    parameters: int


def measure(contender: str, options: argparse.Namespace) -> Result:
    import torch
    from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

    from hmops.integrations.transformers import patch

    torch.manual_seed(0)
    model: Any = DeepseekV4ForCausalLM(DeepseekV4Config(**CONFIG))
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):  # it starts as zeros, which would send every token to one expert
            table.copy_(torch.rand(len(table), CONFIG["n_routed_experts"]).topk(table.shape[1]).indices)
    if contender == PATCHED:
        patch(model)
    else:
        model.set_experts_implementation(contender)
    if options.compile:
        model.compile()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    times: list[float] = []
    losses = []
    for tokens in torch.randint(CONFIG["vocab_size"], (1 + options.steps, options.batch, options.length)):
        start = time.perf_counter()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
        losses.append(loss.item())
        if len(times) > 2 and sum(times[1:]) > _SECONDS_EACH:
            break
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Result(statistics.median(times[1:]), peak, losses[2], model.num_parameters())


def batched_mm_bytes(options: argparse.Namespace) -> int:
    """It copies an expert's weights for each slot, and keeps the copies for backward."""
    slots = options.batch * options.length * CONFIG["num_experts_per_tok"] * CONFIG["num_hidden_layers"]
    return slots * 3 * CONFIG["hidden_size"] * CONFIG["moe_intermediate_size"] * 4


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--steps", type=int, default=8, help="timed steps, after one to warm up (default: 8)")
    parser.add_argument("--stock", nargs="+", choices=STOCK, default=STOCK, help="stock contenders (default: all)")
    parser.add_argument("--compile", action="store_true", help="torch.compile every contender, which takes minutes")
    options = parser.parse_args()
    if options.batch < 1 or options.length < 2 or options.steps < 2:
        parser.error("--batch must be at least 1, and --length and --steps at least 2")
    return options


def main() -> None:
    options, results = parse_options(), {}
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    print(f"{'contender':12}{'step, s':>10}{'peak, MiB':>12}{'loss':>10}")
    for contender in (PATCHED, *options.stock):
        if contender == "batched_mm" and (needed := batched_mm_bytes(options)) > memory / 4:
            print(f"{contender:12}  not run: its copies of the experts alone would take {needed / 2**30:.0f} GiB")
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            result = results[contender] = process.submit(measure, contender, options).result()
        print(f"{contender:12}{result.seconds:10.3f}{result.peak_bytes / 2**20:12.0f}{result.loss:10.4f}", flush=True)

    patched = results.pop(PATCHED)
    if not results:
        raise SystemExit("No stock contender ran.")
    name, stock = min(results.items(), key=lambda item: item[1].seconds)
    if not abs(patched.loss - stock.loss) < 1e-3 * stock.loss:
        raise SystemExit(f"The patched model's loss differs from that of {name}, so the times mean nothing.")
    speed, share = stock.seconds / patched.seconds, patched.peak_bytes / stock.peak_bytes
    print(f"{patched.parameters / 1e6:.0f}M parameters, {options.batch} x {options.length} tokens a step.")
    print(f"Against {name}, patched is {speed:.2f} times as fast, in {share:.0%} of the memory.")


if __name__ == "__main__":
    main()
