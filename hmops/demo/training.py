"""Training the demo's model, and taking its per-sample gradients."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap

from hmops.demo.model import CONTEXT, LanguageModel
from hmops.nn import MegaGate

BATCH = 16
_LEARNING_RATE = 6e-3
# Each stage and where it starts. As in DeepSeek-V3.2, the model stands still while its indexer warms up.
STAGES = {"dense": 0.0, "warm-up": 1 / 3, "sparse": 7 / 12}


def stage_at(step: int, steps: int) -> str:
    return [name for name, start in STAGES.items() if step >= start * steps][-1]


def sample(corpus: Tensor, count: int) -> Tensor:
    starts = torch.randint(len(corpus) - CONTEXT, (count, 1))
    return corpus[starts + torch.arange(CONTEXT + 1)].long()


def train(model: LanguageModel, corpus: Tensor, steps: int, compiler: str) -> Iterator[tuple[float, float]]:
    """Yields each step's language and indexer loss. Only the sparse stage is worth the time to compile."""
    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    optimizer = torch.optim.AdamW(model.parameters(), lr=_LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 3 * (1 - step / steps)))
    gate = next(module for module in model.modules() if isinstance(module, MegaGate))
    for step in range(steps):
        text, stage = sample(corpus, BATCH).to(model.positions.device), stage_at(step, steps)
        language_loss, indexer_loss, expert_indices = compiled(text) if stage == "sparse" else model(text, warmup=True)
        {"dense": language_loss, "warm-up": indexer_loss, "sparse": language_loss + indexer_loss}[stage].backward()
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
