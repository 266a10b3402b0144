"""After cann_ops_transformer's MhcPreSinkhorn, MhcPost and their backward ops, on A2 and A3.

The walk back through Sinkhorn follows SinkhornGrad in ops-transformer's
mhc/mhc_pre_sinkhorn_backward/op_kernel/arch22/mhc_pre_grad_kernel.h. The rest computes what torch_npu's ops do.
"""

import torch

from tests.kernels.cann.doubles.mhc import F32, Mhc
from tests.kernels.cann.doubles.refusals import Family, expect, require


class FusedMhc(Family):
    OPS = "mhc_pre_sinkhorn", "mhc_pre_sinkhorn_backward", "mhc_post", "mhc_post_backward"
    unfused = Mhc("A2")

    def mhc_pre_sinkhorn(self, x, phi, alpha, bias, hc_mult, num_iters, hc_eps, norm_eps, out_flag, /):
        require(self.chip != "950" and x.dtype == torch.bfloat16 and x.ndim == 4, "bfloat16 [B, S, n, D] on A2 or A3")
        require(hc_mult == x.shape[2] and num_iters == 20, "n as in x, and 20 iterations")
        h_in, h_post, logits, inv_rms, mix, h_pre = self.unfused.npu_mhc_pre(
            x, phi, alpha, bias, norm_eps=norm_eps, hc_eps=hc_eps, out_flag=1
        )
        steps, sums = [logits.softmax(-1) + hc_eps], [torch.full(logits.shape[:-1], torch.nan)]
        for step in range(1, 2 * num_iters):
            axis = -2 if step % 2 else -1
            sums.append(steps[-1].sum(axis))
            steps.append(steps[-1] / (sums[-1].unsqueeze(axis) + hc_eps))
        saved = h_pre, mix, inv_rms[..., None], torch.stack(sums), torch.stack(steps)
        return h_in, h_post, steps[-1].flatten(2), *(tensor if out_flag else torch.empty(0) for tensor in saved)

    def mhc_pre_sinkhorn_backward(
        self, grad_hin, grad_h_post, grad_h_res, x, phi, alpha, bias, h_pre, mix, inv_rms, sums, steps, hc_eps, /
    ):
        require(self.chip != "950" and x.dtype == torch.bfloat16 and x.ndim == 4, "bfloat16 [B, S, n, D] on A2 or A3")
        *tokens, n, _ = x.shape
        expect("gradHRes", grad_h_res, (*tokens, n * n), F32)
        expect("invRms", inv_rms, (*tokens, 1), F32)
        expect("bias", bias, (len(phi),), F32)
        expect("sumOut", sums, (40, *tokens, n), F32)
        expect("normOut", steps, (40, *tokens, n, n), F32)
        grad = grad_h_res.unflatten(-1, (n, n))
        for row_step in range(len(steps) - 2, -1, -2):  # it reads only the matrices whose rows have been normalised
            matrix, columns = steps[row_step], sums[row_step + 1].unsqueeze(-2) + hc_eps
            grad = grad / columns - (grad * matrix).sum(-2, keepdim=True) / columns**2
            grad = grad / (sums[row_step].unsqueeze(-1) + hc_eps) if row_step else grad
            grad = grad - (grad * matrix).sum(-1, keepdim=True)
        h_post = 2 * torch.sigmoid(alpha[1] * mix[..., n : 2 * n] * inv_rms + bias[n : 2 * n])
        cotangents, saved = (grad_hin, grad_h_post, grad * steps[0]), (inv_rms[..., 0], mix, h_pre, h_post)
        return self.unfused.npu_mhc_pre_backward(x, phi, alpha, *cotangents, *saved, hc_eps=hc_eps)[:4]

    def mhc_post(self, x, h_res, h_out, h_post, /):
        return self.unfused.npu_mhc_post(x, h_res, h_out, h_post)

    def mhc_post_backward(self, grad_output, x, h_res, h_out, h_post, /):
        return self.unfused.npu_mhc_post_backward(grad_output, x, h_res, h_out, h_post)
