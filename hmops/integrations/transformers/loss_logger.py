"""Showing the indexer loss in a trainer's logs."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import TrainerCallback

from hmops.integrations.transformers.parts.base import find_part
from hmops.integrations.transformers.parts.decoders import SparseDecoder


class IndexerLossLogger(TrainerCallback):
    """Logs `indexer_loss` under `Trainer` and TRL's trainers, whose own losses do not show it.

    It is the mean over what all ranks have trained on since the last log, before `indexer_loss_weight`. As in the
    gradient, each document counts by its labels.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        decoder = find_part(model, SparseDecoder)
        if decoder is None or decoder.indexer_training is None:
            raise ValueError("IndexerLossLogger: the model was not patched with indexer_loss")
        self._sum_and_count = torch.zeros(2, device=args.device)
        if hasattr(self, "_hook"):  # of a run that was interrupted
            self._hook.remove()
        self._hook: RemovableHandle = decoder.register_forward_hook(self._add, with_kwargs=True)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if "loss" not in (logs or ()):
            return
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(self._sum_and_count)
        total, count = self._sum_and_count.tolist()
        self._sum_and_count.zero_()
        if count:
            logs["indexer_loss"] = state.log_history[-1]["indexer_loss"] = total / count

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._hook.remove()

    def _add(self, decoder: nn.Module, args: Any, kwargs: dict[str, Any], outputs: Any) -> None:
        loss = kwargs.get("hmops_loss")
        if torch.is_grad_enabled() and loss is not None and loss.row_sums is not None:
            counts = loss.row_tokens if loss.targets is None else loss.row_labels()
            terms = torch.stack([(loss.row_means().detach() * counts).sum(), counts.sum()])
            self._sum_and_count.add_(terms.to(self._sum_and_count))
