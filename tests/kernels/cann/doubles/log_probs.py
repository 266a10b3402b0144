"""After CANN's FusedLinearOnlineMaxSum, in the mode that returns no logits."""

import torch

from tests.kernels.cann.doubles.refusals import HALVES, Family, expect, require


class LogProbs(Family):
    def npu_fused_linear_online_max_sum(
        self, input, weight, target, vocab_start_index, vocab_end_index, return_logits=False
    ):
        expect("input", input, (len(target), weight.shape[1]), *HALVES)
        expect("weight", weight, weight.shape, input.dtype)
        expect("target", target, (len(input),), torch.int32, torch.int64)
        require(input.shape[1] <= 65534, "H up to 65534")
        require(0 <= vocab_start_index <= vocab_end_index, "a range of words")
        assert not return_logits
        logits = (input.float() @ weight.float().T).to(input.dtype).float()  # its matmul writes the input's dtype
        maximum = logits.amax(-1)
        shifted = logits - maximum[:, None]
        is_elsewhere = (target < vocab_start_index) | (target >= vocab_end_index)  # as its kernel compares
        local = (target - vocab_start_index).masked_fill(is_elsewhere, 0)
        predicted = shifted[range(len(input)), local].masked_fill(is_elsewhere, 0)
        bits = torch.cat([is_elsewhere, is_elsewhere.new_ones(-len(input) % 8)]).view(-1, 8)
        packed = (bits * 2 ** torch.arange(8)).sum(-1).to(torch.uint8)
        return maximum, shifted.exp().sum(-1), predicted, packed, local, input.new_empty(0)
