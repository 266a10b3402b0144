"""`hmops demo`."""

import argparse
import statistics
import time
from pathlib import Path

import torch

from hmops.cli import UsageError, info
from hmops.core.dispatch import observers
from hmops.demo import training
from hmops.demo.compiling import why_no_inductor
from hmops.demo.model import CONTEXT, LanguageModel

_REPORTS = 12
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}  # float16 would need a loss scale


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, metavar="FILE", help="what to train on (default: Python's own help texts)")
    parser.add_argument("--steps", type=int, default=360, help="training steps (default: %(default)s)")
    parser.add_argument("--device", choices=info.DEVICE_TYPES, default="cpu", help="where (default: %(default)s)")
    parser.add_argument("--dtype", choices=_DTYPES, default="float32", help="of the model (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    if args.steps < 1:
        raise UsageError(f"--steps is {args.steps}, expected at least 1")
    if reason := info.absence(args.device):
        raise UsageError(f"--device {args.device}: {reason.splitlines()[0]}")
    text = _read(args.text) if args.text else _python_help()
    corpus = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    torch.manual_seed(0)
    model = LanguageModel().to(args.device, _DTYPES[args.dtype])  # drawn on the CPU, so every device starts alike
    size = sum(parameter.numel() for parameter in model.parameters())
    source = f"{len(text):,} bytes of {args.text or 'Python help texts'}"
    print(f"Training {size:,} parameters on {source}, in {args.dtype} on the {args.device}.")

    served: dict[str, set[str]] = {}
    with observers.observe(lambda call: served.setdefault(call.primitive.name, set()).add(call.backend)):
        _train(model, corpus, args.steps)
        print("\nPer-sample gradient norms, by vmap(grad):")
        texts = training.sample(corpus, 4)
        norms = training.per_sample_gradient_norms(model, texts)
        for row, norm in zip(texts.tolist(), norms.tolist(), strict=True):
            print(f"  {norm:6.2f}  {bytes(row).decode(errors='replace')!a}")

    print("\nThe backend that each op ran on:")
    for name, backends in sorted(served.items()):
        print(f"  {name:36}{', '.join(sorted(backends))}")
    return 0


def _train(model: LanguageModel, corpus: torch.Tensor, steps: int) -> None:
    obstacle = why_no_inductor(model.positions.device)
    compiler = "aot_eager" if obstacle else "inductor"
    print("Attention starts dense. The indexer then warms up on it, and at last selects what it reads.")
    print(f"The sparse stage runs under torch.compile(fullgraph=True, backend={compiler!r}).")
    if obstacle:
        print(f"{obstacle}.")
    print(f"\n{'step':>9}  {'language loss':>13}  {'indexer loss':>12}  {'seconds':>7}  stage", flush=True)
    start, recent = time.perf_counter(), []
    for step, losses in enumerate(training.train(model, corpus, steps, compiler), 1):
        recent.append(losses)
        stage, next_stage = (training.stage_at(i, steps) for i in (step - 1, step))
        if step in (1, steps) or step % max(1, steps // _REPORTS) == 0 or stage != next_stage:
            language, indexer = map(statistics.fmean, zip(*recent, strict=True))
            shown, seconds = "waits" if stage == "dense" else f"{indexer:.4f}", time.perf_counter() - start
            print(f"{f'{step}/{steps}':>9}  {language:13.4f}  {shown:>12}  {seconds:7.1f}  {stage}", flush=True)
            recent.clear()


def _read(path: Path) -> bytes:
    try:
        text = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(text) <= CONTEXT:
        raise UsageError(f"{path} has {len(text)} bytes, expected at least {CONTEXT + 1}")
    return text


def _python_help() -> bytes:
    from pydoc_data.topics import topics

    return "\n".join(topics.values()).encode()
