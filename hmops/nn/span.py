"""Cutting a sequence among ranks, for models that are built on `hmops.nn`."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.core.checks import INTEGERS, check_dtype, check_shape, check_tensor
from hmops.distributed.cut import check_mesh, check_same_batch
from hmops.kernels.transfer import upload
from hmops.nn._document_span import DocumentSpan
from hmops.ops.dsa.documents import token_positions
from hmops.ops.index_lists import IndexList, as_index_tensor, check_ends
from hmops.ops.token_rows import count_up_to

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Span(DocumentSpan):
    """This rank's part of a batch whose rows are cut among the ranks of a mesh. Make one for each batch.

    Args:
        mesh: A 1-D DeviceMesh, all of whose ranks must make the span together.
        tokens: The whole batch [B, S, ...], such as its token ids, on the device of the model.
        ends: The documents' running ends over all B·S tokens. No document may cross from one row into the next.

    Attributes:
        width: The span's columns, ⌈S / ranks⌉ on every rank.
        positions: [B, width], each token's place in its document.
        lengths: The running ends [B, documents] of its queries and of their keys, as the primitives take them.

    Raises:
        ValueError: On every rank, if they were given different batches.
    """

    def __init__(self, mesh: "DeviceMesh", tokens: Tensor, *, ends: IndexList | None = None) -> None:
        check_mesh("Span: mesh", mesh)
        check_tensor("Span", "tokens", tokens)
        if tokens.ndim < 2:
            check_shape("Span: tokens", tokens, "B", "S")
        if 0 in tokens.shape[:2]:
            raise ValueError(f"Span: tokens has shape {list(tokens.shape)}, expected at least one token")
        ends = None if ends is None else as_index_tensor("Span", "ends", ends)
        agreement = check_same_batch(mesh, tokens.device, tokens=tokens, ends=ends)
        row_ends, self._is_refused = _ends_in_each_row(ends, *tokens.shape[:2])
        real = count_up_to(tokens.shape[1], row_ends.device) < row_ends[:, -1:]
        super().__init__(mesh, real, token_positions(tokens, ends), row_ends, agreement)

    def nan_if_refused(self, result: Tensor) -> Tensor:
        """Ends that could not be read on the host, and prove to be bad, give NaN."""
        return (
            result
            if self._is_refused is None
            else result.masked_fill(upload(self._is_refused, result.device), torch.nan)
        )


def check_span(caller: str, span: Span | None, hidden_states: Tensor, ends: IndexList | None) -> None:
    if span is None:
        return
    if not isinstance(span, Span):
        raise TypeError(f"{caller}: span is a {type(span).__name__}, expected a hmops.nn.Span")
    if ends is not None:
        raise ValueError(f"{caller}: ends is given beside a span, expected it to be given to the Span")
    check_shape(f"{caller}: hidden_states, as the span's,", hidden_states, *span.positions.shape, "H")


def _ends_in_each_row(ends: Tensor | None, batch: int, length: int) -> tuple[Tensor, Tensor | None]:
    """[B, documents], and whether a document crosses rows, if reading that would make the host wait."""
    if ends is None:
        return torch.full((batch, 1), length, dtype=torch.int32, device="cpu"), None
    check_shape("Span: ends", ends, "documents")
    check_dtype("Span: ends", ends, *INTEGERS)
    row_starts = length * count_up_to(batch, ends.device).unsqueeze(-1)
    bounds = F.pad(ends.clamp(0, batch * length).int(), (1, 0))
    crosses = ((bounds[:-1] < row_starts) & (row_starts < bounds[1:])).any()
    row_ends = (bounds - row_starts).clamp(0, length)
    if not ends.is_cpu or torch.compiler.is_compiling():
        return row_ends, crosses
    check_ends("Span: ends", ends.tolist(), batch * length)
    if crosses:
        raise ValueError(f"Span: ends has a document that crosses batch rows, expected an end every {length} tokens")
    return row_ends, None
