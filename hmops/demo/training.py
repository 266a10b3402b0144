"""Training the demo's model, and taking its per-sample gradients."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap

from hmops.demo.model import CONTEXT, LanguageModel
from hmops.nn import MegaGate

BATCH = 16
_LEARNING_RATE = 6e-3
# The indexer starts once the attention has something to teach; until then its loss would rise as the teacher sharpens.
INDEXER_START = 0.5


def sample(corpus: Tensor, count: int) -> Tensor:
    starts = torch.randint(len(corpus) - CONTEXT, (count, 1))
    return corpus[starts + torch.arange(CONTEXT + 1)].long()


def train(model: LanguageModel, corpus: Tensor, steps: int, compiler: str) -> Iterator[tuple[float, float]]:
    """Yields each step's language and indexer loss."""
    forward = torch.compile(model, fullgraph=True, backend=compiler)
    indexer = [p for name, p in model.named_parameters() if ".indexer." in name]
    others = [p for name, p in model.named_parameters() if ".indexer." not in name]
    optimizer = torch.optim.AdamW([{"params": others}, {"params": indexer}], lr=_LEARNING_RATE)
    rates: list[Any] = [lambda step: min(1, 2 * (1 - step / steps)), lambda step: float(step >= INDEXER_START * steps)]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rates)
    gate = next(module for module in model.modules() if isinstance(module, MegaGate))
    for _ in range(steps):
        language_loss, indexer_loss, expert_indices = forward(sample(corpus, BATCH).to(model.positions.device))
        (language_loss + indexer_loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        gate.update_bias(expert_indices)
        yield language_loss.item(), indexer_loss.item()


def per_sample_gradient_norms(model: LanguageModel, texts: Tensor) -> Tensor:
    def loss(parameters: dict[str, Tensor], text: Tensor) -> Tensor:
        language_loss, indexer_loss, _ = functional_call(model, parameters, (text.unsqueeze(0),))
        return language_loss + indexer_loss

    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    gradients = vmap(grad(loss), in_dims=(None, 0))(parameters, texts.to(model.positions.device))
    return torch.cat([gradient.flatten(1) for gradient in gradients.values()], 1).float().norm(dim=1)
