"""After CANN's MoeTokenPermute, MoeTokenUnpermute and SwiGlu with their backward ops."""

import torch

from tests.kernels.cann.doubles.refusals import FLOATS, Family, expect, require, unwritten


class Moe(Family):
    def check_top_k(self, top_k):
        require(self.chip == "950" or top_k <= 512, "topK up to 512")

    def checked_rows(self, permuted, sorted_indices, top_k):
        """Each token's rows, [T, K]."""
        self.check_top_k(top_k)
        expect("permuted_tokens", permuted, (len(sorted_indices), permuted.shape[1]), *FLOATS)
        expect("sorted_indices", sorted_indices, (len(permuted),), torch.int32)
        require(all(0 <= row < len(permuted) for row in sorted_indices.tolist()), "rows inside the buffer")
        return sorted_indices.long().view(-1, top_k)

    def npu_moe_token_permute(self, tokens, indices):
        self.check_top_k(indices.shape[1])
        expect("tokens", tokens, (len(indices), tokens.shape[1]), *FLOATS)
        expect("indices", indices, indices.shape, torch.int32, torch.int64)
        experts = indices.flatten().tolist()
        require(all(0 <= value < 16777215 for value in (*experts, len(experts))), "indices below 2^24 - 1")
        slots = torch.tensor(sorted(range(len(experts)), key=experts.__getitem__))
        sorted_indices = torch.empty(len(slots), dtype=torch.int32)
        sorted_indices[slots] = torch.arange(len(slots), dtype=torch.int32)
        return tokens[slots // indices.shape[1]], sorted_indices

    def npu_moe_token_permute_grad(self, tokens, grad_permuted_tokens, indices, sorted_indices):
        rows = self.checked_rows(grad_permuted_tokens, sorted_indices, indices.shape[1])
        expect("tokens", tokens, (len(rows), grad_permuted_tokens.shape[1]), grad_permuted_tokens.dtype)
        return grad_permuted_tokens[rows].float().sum(1).to(tokens.dtype)

    def routing(self, permuted_tokens, sorted_indices, probs):
        rows = self.checked_rows(permuted_tokens, sorted_indices, 1 if probs is None else probs.shape[1])
        expect("probs", probs, rows.shape, *FLOATS)
        return rows, torch.ones(rows.shape) if probs is None else probs.float()

    def npu_moe_token_unpermute(self, permuted_tokens, sorted_indices, probs=None):
        rows, factors = self.routing(permuted_tokens, sorted_indices, probs)
        return (permuted_tokens[rows] * factors[..., None]).sum(1).to(permuted_tokens.dtype)

    def npu_moe_token_unpermute_grad(self, permuted_tokens, grad_unpermuted_tokens, sorted_indices, probs=None):
        grad = grad_unpermuted_tokens
        rows, factors = self.routing(permuted_tokens, sorted_indices, probs)
        expect("grad_unpermuted_tokens", grad, (len(rows), permuted_tokens.shape[1]), permuted_tokens.dtype)
        d_permuted = unwritten(permuted_tokens.shape, grad.dtype)
        d_permuted[rows] = (grad[:, None] * factors[..., None]).to(grad.dtype)
        if probs is None:
            return d_permuted, unwritten((), grad.dtype)
        return d_permuted, (permuted_tokens[rows].float() * grad[:, None]).sum(2).to(probs.dtype)

    def halves(self, x):
        expect("x", x, (*x.shape[:-1], x.shape[-1] // 2 * 2), *FLOATS)
        return x.float().chunk(2, -1)

    def npu_swiglu(self, x, /):
        a, b = self.halves(x)
        return (a * a.sigmoid() * b).to(x.dtype)

    def npu_swiglu_backward(self, grad_output, x, /):
        a, b = self.halves(x)
        expect("grad_output", grad_output, a.shape, x.dtype)
        s = a.sigmoid()
        return torch.cat([grad_output * (s + s * (1 - s) * a) * b, grad_output * s * a], -1).to(x.dtype)
