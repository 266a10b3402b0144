"""`patch(model, context_parallel=mesh)`: every rank is given the whole batch, and runs its own span of each row.

The decoder finds the whole batch's documents, and then cuts its inputs. The head shifts the labels, and then cuts them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers.loss.loss_utils import ForCausalLMLoss

from hmops.distributed.collectives import all_sum
from hmops.distributed.cut import Cut, check_same_batch
from hmops.integrations.transformers.documents import Documents, Padding
from hmops.nn._document_span import DocumentSpan

Arguments = dict[str, Any]

_BATCH = "input_ids", "inputs_embeds", "attention_mask", "position_ids", "cu_seq_lens_q", "labels", "shift_labels"


class SpanDocuments(Documents):
    """The queries are those of a rank's span, and the keys those of the whole rows."""

    span: DocumentSpan

    def __init__(self, whole: Documents, mesh: DeviceMesh, agreement: Tensor) -> None:
        self._whole, self.keys = whole, whole.queries
        self.span = DocumentSpan(mesh, whole.queries.real, whole.positions, whole.ends, agreement)
        real = self.span.cut(whole.queries.real)
        self.queries = Padding(real, (real.shape[0], real.shape[1]), real.device)
        self.queries.may_exist = whole.queries.may_exist  # filler is dropped, whatever it sees
        if whole.queries.targets is None:  # which the host may know where it cannot read the span's mask
            self.queries.targets = self.queries.sources = None
        self.numbers, self.positions, self.ends = self.span.cut(whole.numbers), self.span.positions, self.lengths[0]
        self.past, self.first_column = 0, self.span.start
        self.is_packed, self.may_be_packed, self.has_holes = whole.is_packed, whole.may_be_packed, whole.has_holes

    @property
    def whole(self) -> Documents:
        return self._whole

    @property
    def lengths(self) -> tuple[Tensor, Tensor]:
        return self.span.lengths

    def all_keys(self, keys: Tensor, dtype: torch.dtype) -> Tensor:
        return self.span.gather(keys.to(dtype))

    def of_queries(self, values: Tensor) -> Tensor:
        return self.queries.to_front(self.span.cut(self.keys.to_columns(values)))

    def cut_inputs(self, arguments: Arguments) -> Arguments:
        """The decoder's arguments for the span. The stock decoder would count positions from the span's start."""
        span, positions = self.span, arguments.get("position_ids")
        if positions is None:
            is_marked = arguments.get("cu_seq_lens_q") is not None
            positions = (self.whole.positions if is_marked else self.keys.columns[:1]).long()
        tokens = {name: span.cut(arguments[name]) for name in _BATCH[:2] if arguments.get(name) is not None}
        return arguments | tokens | {"position_ids": span.cut(positions, dim=-1), "use_cache": False}

    def finish_outputs(self, outputs: Any) -> None:
        """Drop the filler. The routers' logits become the whole batch's, as the balance loss is no sum over spans."""
        span = self.span
        outputs.last_hidden_state = span.trim(outputs.last_hidden_state)
        if outputs.get("hidden_states") is not None:
            outputs.hidden_states = tuple(None if x is None else span.trim(x) for x in outputs.hidden_states)
        if outputs.get("router_logits") is not None:
            rows = (logits.unflatten(0, (-1, span.width)) for logits in outputs.router_logits)
            outputs.router_logits = tuple(span.gather(logits).flatten(0, 1) for logits in rows)


def check_call(mesh: DeviceMesh, tokens: Tensor, arguments: Arguments) -> Tensor:
    """Before any check that only some ranks might fail, which would leave the others waiting.

    A head makes it, since only that sees the labels, and hands the result to its decoder as `hmops_agreement`.
    """
    if (agreement := arguments.pop("hmops_agreement", None)) is None:
        batch = {name: value if isinstance(value := arguments.get(name), Tensor) else None for name in _BATCH}
        if (mask := batch["attention_mask"]) is not None:
            batch["attention_mask"] = mask != 0  # floats are not compared
        agreement = check_same_batch(mesh, tokens.device, **batch)
    if tokens.numel() == 0:
        raise ValueError("context_parallel cannot cut a batch with no tokens")
    if arguments.get("cache") is not None:
        raise ValueError("context_parallel takes no cache: to generate, call `patch(model)` again without it")
    return agreement


def cut_labels(head: Any, mesh: DeviceMesh, arguments: Arguments) -> Arguments:
    """A head's arguments, under which the mean of the ranks' losses is the whole batch's."""
    tokens = arguments.get("input_ids") if arguments.get("inputs_embeds") is None else arguments["inputs_embeds"]
    if tokens is not None:
        arguments = arguments | {"hmops_agreement": check_call(mesh, tokens, arguments)}
    if isinstance(kept := arguments.get("logits_to_keep", 0), Tensor) or kept:
        raise ValueError("context_parallel takes no logits_to_keep: to generate, call `patch(model)` again without it")
    if arguments.get("labels") is None:
        return arguments
    if head.loss_function is not ForCausalLMLoss:  # another might shift the labels again, or take the span's mean
        raise ValueError("context_parallel needs transformers' ForCausalLMLoss: take any other loss from the outputs")
    labels, ignored = arguments["labels"], arguments.get("ignore_index", -100)
    shifted = arguments.get("shift_labels")
    shifted = F.pad(labels[:, 1:], (0, 1), value=ignored) if shifted is None else shifted.reshape(labels.shape)
    if tokens is not None and tokens.shape[:2] != labels.shape:
        raise ValueError(f"labels has shape {list(labels.shape)}, expected the whole batch's {list(tokens.shape[:2])}")
    count = arguments.get("num_items_in_batch")
    count = (shifted != ignored).sum() if count is None else count
    cut = Cut(mesh, labels.shape[1])
    own = cut.trim(cut.cut(shifted)).contiguous()
    return arguments | {"labels": own, "shift_labels": own, "num_items_in_batch": count / cut.ranks}


def mean_over_ranks(mesh: DeviceMesh, loss: Tensor) -> Tensor:
    return all_sum(loss, mesh.get_group().group_name) / mesh.size()
