"""Context parallelism: each rank keeps the queries of one span of every row, and gathers the keys, which are narrow.

The ops need nothing new for it. Their key lengths are the documents' ends up to the span's last token, and their query
lengths the same ends counted from its first, so a document that began on an earlier rank has more keys than queries.
"""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.distributed.cut import Cut
from hmops.kernels.transfer import upload
from hmops.ops.dsa.compress import compress_op
from hmops.ops.token_rows import count_up_to, for_each_row, rows_at, running_count
from hmops.reference.sizes import larger, smaller

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class DocumentSpan(Cut):
    """A rank's span, with the documents that it meets. Padding may lie anywhere: operands have their real tokens first.

    Args:
        mesh: The ranks.
        real: [B, S], False at padding.
        positions: [B, S], each token's place in its document, on the device of the model.
        ends: [B, documents], the running counts of real tokens. If they and `real` are on the host, so are `lengths`.
        agreement: What `check_same_batch` returned.
    """

    def __init__(self, mesh: "DeviceMesh", real: Tensor, positions: Tensor, ends: Tensor, agreement: Tensor) -> None:
        super().__init__(mesh, real.shape[1], agreement)
        first, stop = self._counts_before_spans(real)[:, self.rank : self.rank + 2].split(1, -1)
        key_ends = ends.minimum(stop)
        self.lengths = (key_ends - first).clamp(min=0), key_ends
        self.positions = self.cut(positions)
        self._first_position = upload(first - ends.where(ends <= first, 0).amax(-1, keepdim=True), positions.device)
        self._real, self._all_positions = upload(real, positions.device), positions

    def compress(self, kv: Tensor, gate: Tensor, position_bias: Tensor, *, overlap: bool) -> tuple[Tensor, Tensor]:
        """`dsa_compress` of the span's `kv` and `gate` [B, width, c·D], for the groups whose last token it holds.

        Returns:
            This rank's entries [B, ⌈width / r⌉, D], of which the last may be unused, and their positions.
        """
        ratio = position_bias.shape[0]
        reach = max((1 + overlap) * ratio - 1, 1)
        # The first document resumes at its open group, or with overlap at the one before, whose entry is dropped.
        dropped = (self._first_position >= ratio).int() * int(overlap)
        borrowed = self._first_position % ratio + ratio * dropped
        tokens = torch.cat([kv, gate], -1)
        tokens = torch.cat([self._tokens_before(tokens, reach), tokens], 1)
        kv, gate = rows_at(tokens, reach - borrowed + count_up_to(tokens.shape[1], kv.device)).chunk(2, -1)
        ends = upload(self.lengths[0], kv.device)
        bias = for_each_row(position_bias, kv.shape[:1], kv.dtype)
        pooled, _ = compress_op(kv, gate, bias, (ends + borrowed).where(ends > 0, 0), overlap)

        room, closes = (self.width + ratio - 1) // ratio, self.cut(self._closes_group(ratio))
        entry = (running_count(closes) - 1).where(closes, room).long()
        positions = self.positions.new_zeros(kv.shape[0], room + 1, dtype=torch.int32)
        positions = positions.scatter_add(-1, entry, self.positions.int() + 1 - ratio)[:, :-1]
        return rows_at(pooled, dropped + count_up_to(room, kv.device)), positions.long()

    def gather_entries(self, entries: Tensor, ratio: int) -> Tensor:
        """The whole rows' entries [B, S // r, ...], back to back, from those that `compress` gave each rank."""
        before = self._counts_before_spans(self._closes_group(ratio))
        places = count_up_to(larger(self.length // ratio, 1), entries.device).expand(entries.shape[0], -1)
        return self._pick(entries, before[:, :-1], before, places)

    def _tokens_before(self, tokens: Tensor, count: int) -> Tensor:
        """The last `count` real ones before the span. They may lie on several ranks, so each sends its own last."""
        before, sent = self._counts_before_spans(self._real), smaller(count, self.width)
        first, stop = before[:, self.rank : self.rank + 2].split(1, -1)
        last = rows_at(tokens, stop - first - sent + count_up_to(sent, tokens.device))
        return self._pick(last, before[:, 1:] - sent, before, first - count + count_up_to(count, tokens.device))

    def _pick(self, part: Tensor, first_places: Tensor, bounds: Tensor, places: Tensor) -> Tensor:
        """The items at `places` [B, count] of a list that the ranks hold between them.

        Rank q owns the places from bounds[:, q] up to bounds[:, q + 1], and its `part` begins at first_places[:, q].
        """
        owner = (bounds[:, 1:-1, None] <= places[:, None]).sum(1, dtype=torch.int32)
        return rows_at(self._side_by_side(part), owner * part.shape[1] + places - first_places.gather(1, owner.long()))

    def _closes_group(self, ratio: int) -> Tensor:
        return self._real & ((self._all_positions.int() + 1) % ratio == 0)

    def _counts_before_spans(self, marks: Tensor) -> Tensor:
        """[B, ranks + 1]: how many of `marks` [B, S] are set before each rank's span, and in all."""
        starts = (count_up_to(self.ranks + 1, marks.device) * self.width).clamp(max=self.length)
        return F.pad(running_count(marks), (1, 0)).index_select(1, starts)
