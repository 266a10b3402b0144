"""Time and peak memory of a training step on one long sequence, on the CPU: stock against patched.

A step is forward, backward and fused AdamW, in float32. Every row of the table has a process of its own, starts from
the same weights and sees the same batches.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from training_step import CONFIG

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages, without which both sides mostly wait for page faults

_LAYERS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
CONFIGS: dict[str, dict[str, Any]] = {
    "deepseek_v4": CONFIG | {"layer_types": [*_LAYERS, _LAYERS[1]]},
    # The released model's widths of a head, which decide between the two forms of latent attention.
    "deepseek_v32": {
        "vocab_size": 1024,
        "hidden_size": 512,
        "num_hidden_layers": 1,
        "first_k_dense_replace": 0,
        "n_routed_experts": 32,
        "moe_intermediate_size": 128,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": 128,
        "index_n_heads": 8,
        "index_topk": 256,
    },
}


def measure(contender: str, length: int, options: argparse.Namespace) -> tuple[float, float, float]:
    """The median step's seconds, the process's peak in GiB, and the first loss."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from hmops.integrations.transformers import patch

    torch.manual_seed(0)
    vocabulary = {} if options.vocabulary is None else {"vocab_size": options.vocabulary}
    config = AutoConfig.for_model(options.model, **CONFIGS[options.model] | vocabulary)
    model: Any = AutoModelForCausalLM.from_config(config)
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):  # it starts as zeros, which would send every token to one expert
            table.copy_(torch.rand(len(table), config.n_routed_experts).topk(table.shape[1]).indices)
    if contender == "patched":
        patch(model, indexer_loss=options.indexer_loss, fused_loss=options.fused_loss)
    if options.compile:
        model.compile()
    optimizer, times, losses = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), [], []
    for tokens in torch.randint(config.vocab_size, (1 + options.steps, 1, length)):
        start = time.perf_counter()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
        losses.append(loss.item())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return statistics.median(times[1:]), peak / 2**30, losses[0]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=CONFIGS, default="deepseek_v4")
    parser.add_argument("--stock", type=int, nargs="*", default=[4096], help="its lengths (default: 4096)")
    parser.add_argument("--patched", type=int, nargs="*", default=[4096, 16384], help="default: 4096 16384")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up (default: 3)")
    parser.add_argument(
        "--indexer-loss", choices=["dense", "sparse"], help="the patched model also trains its indexers"
    )
    parser.add_argument("--vocabulary", type=int, help="its size, such as DeepSeek's 129280 (default: a small one)")
    parser.add_argument("--fused-loss", action="store_true", help="the patched model takes its loss without logits")
    parser.add_argument("--compile", action="store_true", help="torch.compile both sides, which takes minutes")
    options = parser.parse_args()
    if options.steps < 1 or min(options.stock + options.patched, default=2) < 2:
        parser.error("--steps must be at least 1, and each length at least 2")
    return options


def main() -> None:
    options, results = parse_options(), {}
    print(f"{'contender':10}{'tokens':>8}{'step, s':>10}{'ms a token':>12}{'peak, GiB':>11}{'loss':>9}")
    for contender in ("stock", "patched"):
        for length in getattr(options, contender):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                result = results[contender, length] = process.submit(measure, contender, length, options).result()
            seconds, peak, loss = result
            print(f"{contender:10}{length:8}{seconds:10.2f}{1e3 * seconds / length:12.3f}{peak:11.1f}{loss:9.4f}")
    for length in sorted(set(options.stock) & set(options.patched)):
        (stock, _, expected), (patched, _, actual) = results["stock", length], results["patched", length]
        if options.indexer_loss is None and not abs(actual - expected) < 1e-3 * expected:
            raise SystemExit(f"At {length} tokens the losses differ, so the times mean nothing.")
        print(f"At {length} tokens, patched is {stock / patched:.2f} times as fast.")


if __name__ == "__main__":
    main()
