"""After CANN's MhcPre, MhcSinkhorn, MhcPost and their backward ops. omni's compute the same, within other limits."""

import torch
import torch.nn.functional as F

from tests.kernels.cann.doubles.refusals import HALVES, Family, expect, require, unwritten

F32 = torch.float32
PADDED = 8  # Sinkhorn's saved rows


class Mhc(Family):
    def check_streams(self, n):
        require(self.chip == "950", "a 950 for Sinkhorn")
        require(n in (4, 6, 8), "n in 4, 6, 8")

    def check_width(self, n, width, step_on_950=None):
        if self.chip != "950":
            require(n == 4 and width % 128 == 0 and width <= 100000, "n = 4, and an aligned D up to 100000")
            return
        self.check_streams(n)
        require(step_on_950 is None or (width % step_on_950 == 0 and width <= 16384), "an aligned D up to 16384")

    def check_projection(self, x, phi, alpha, gamma, step_on_950):
        *tokens, n, width = x.shape
        self.check_width(n, width, step_on_950)
        require(len(tokens) in (1, 2), "x of 3 or 4 axes")
        expect("x", x, x.shape, *HALVES)
        expect("phi", phi, (n * n + 2 * n, n * width), F32)
        expect("alpha", alpha, (3,), F32)
        expect("gamma", gamma, (n, width), F32)
        return tokens, n, width

    def npu_mhc_pre(self, x, phi, alpha, bias, *, gamma=None, norm_eps=1e-6, hc_eps=1e-6, out_flag=0):
        _, n, _ = self.check_projection(x, phi, alpha, gamma, 16)
        expect("bias", bias, (len(phi),), F32)
        streams = x.float()
        inv_rms = (streams.square().mean((-2, -1)) + norm_eps) ** -0.5
        h_mix = F.linear((streams if gamma is None else streams * gamma).flatten(-2), phi)
        w = h_mix * inv_rms[..., None]
        h_pre = torch.sigmoid(w[..., :n] * alpha[0] + bias[:n]) + hc_eps
        h_post = 2 * torch.sigmoid(w[..., n : 2 * n] * alpha[1] + bias[n : 2 * n])
        h_res = (w[..., 2 * n :] * alpha[2] + bias[2 * n :]).unflatten(-1, (n, n))
        h_in = torch.einsum("...i,...id->...d", h_pre, streams).to(x.dtype)
        return h_in, h_post, h_res, *((inv_rms, h_mix, h_pre) if out_flag else [None] * 3)

    def npu_mhc_pre_backward(
        self,
        x,
        phi,
        alpha,
        grad_h_in,
        grad_h_post,
        grad_h_res,
        inv_rms,
        h_mix,
        h_pre,
        h_post,
        *,
        gamma=None,
        hc_eps=1e-6,
        grad_x_post=None,
    ):
        tokens, n, width = self.check_projection(x, phi, alpha, gamma, 64)
        expect("grad_h_in", grad_h_in, (*tokens, width), x.dtype)
        expect("grad_x_post", grad_x_post, x.shape, x.dtype)
        for tensor, axes in (
            (grad_h_post, [n]),
            (grad_h_res, [n, n]),
            (inv_rms, []),
            (h_mix, [len(phi)]),
            (h_pre, [n]),
        ):
            expect("a cotangent or cache", tensor, (*tokens, *axes), F32)
        expect("h_post", h_post, h_pre.shape, F32)

        streams, r = x.float(), inv_rms[..., None]
        sigma = h_pre - hc_eps
        d_pre = torch.einsum("...d,...id->...i", grad_h_in.float(), streams) * sigma * (1 - sigma)
        d_bias = torch.cat([d_pre, grad_h_post * h_post * (1 - h_post / 2), grad_h_res.flatten(-2)], -1)
        branch = torch.tensor([0] * n + [1] * n + [2] * n * n)
        d_alpha = torch.zeros(3).index_add(0, branch, (d_bias * h_mix * r).flatten(0, -2).sum(0))
        d_w = d_bias * alpha[branch]
        d_scaled = ((d_w * r) @ phi).view(x.shape)
        scale = 1 if gamma is None else gamma
        d_mean_square = -0.5 * (d_w * h_mix).sum(-1) * inv_rms**3
        d_x = d_scaled * scale + h_pre[..., None] * grad_h_in[..., None, :]
        d_x += d_mean_square[..., None, None] * 2 * streams / (n * width) + (0 if grad_x_post is None else grad_x_post)
        d_phi = (d_w * r).flatten(0, -2).T @ (streams * scale).reshape(-1, n * width)
        d_gamma = unwritten((n, width)) if gamma is None else (d_scaled * streams).flatten(0, -3).sum(0)
        return d_x.to(x.dtype), d_phi, d_alpha, d_bias.flatten(0, -2).sum(0), d_gamma

    def npu_mhc_sinkhorn(self, x, *, eps=1e-6, num_iters=20, out_flag=0):
        n = x.shape[-1]
        self.check_streams(n)
        expect("x", x, (*x.shape[:-2], n, n), F32)
        require(x.ndim in (3, 4) and x.numel() <= 65536 * n * n, "at most 65536 matrices, on 1 or 2 axes")
        require(1 <= num_iters <= 100, "1 to 100 iterations")
        norms, sums = [x.softmax(-1)], [unwritten(x.shape[:-1])]  # its golden tests save the softmax without eps
        current = norms[0] + eps
        for step in range(1, 2 * num_iters):
            axis = -2 if step % 2 else -1
            sums.append(current.sum(axis) + eps)
            current = current / sums[-1].unsqueeze(axis)
            norms.append(current)
        saved = [F.pad(torch.stack(steps), (0, PADDED - n), value=torch.nan).flatten() for steps in (norms, sums)]
        return current, *(saved if out_flag else [None] * 2)

    def npu_mhc_sinkhorn_backward(self, grad, norms, sums, /):
        n = grad.shape[-1]
        self.check_streams(n)
        expect("grad_y", grad, grad.shape, F32)
        require(norms is not None and sums is not None, "the steps that out_flag=1 saves")
        norms, sums = (
            norms.view(-1, *grad.shape[:-1], PADDED)[..., :n],
            sums.view(-1, *grad.shape[:-2], PADDED)[..., :n],
        )
        for step in reversed(range(len(norms))):
            axis = -2 if step % 2 else -1
            grad = grad - (grad * norms[step]).sum(axis, keepdim=True)
            grad = grad / sums[step].unsqueeze(axis) if step else grad * norms[0]
        return grad

    def check_post(self, x, h_res, h_out, h_post):
        *tokens, n, width = x.shape
        self.check_width(n, width)
        expect("x", x, x.shape, *HALVES)
        expect("h_res", h_res, (*tokens, n, n), F32)
        expect("h_out", h_out, (*tokens, width), x.dtype)
        expect("h_post", h_post, (*tokens, n), F32)

    def npu_mhc_post(self, x, h_res, h_out, h_post):
        self.check_post(x, h_res, h_out, h_post)
        mixed = torch.einsum("...ij,...id->...jd", h_res, x.float())
        return (mixed + h_post[..., None] * h_out[..., None, :]).to(x.dtype).contiguous()

    def npu_mhc_post_backward(self, grad_y, x, h_res, h_out, h_post):
        self.check_post(x, h_res, h_out, h_post)
        expect("grad_y", grad_y, x.shape, x.dtype)
        grad = grad_y.float()
        return (
            torch.einsum("...ij,...jd->...id", h_res, grad).to(x.dtype).contiguous(),
            torch.einsum("...id,...jd->...ij", x.float(), grad),
            torch.einsum("...j,...jd->...d", h_post, grad).to(x.dtype),
            torch.einsum("...d,...jd->...j", h_out.float(), grad),
        )


class Omni(Mhc):
    def check_streams(self, n):
        require(n in (4, 6, 8), "n in 4, 6, 8")

    def check_width(self, n, width, step_on_950=None):
        self.check_streams(n)
        require(width % 16 == 0 and n * width <= 65535, "D a multiple of 16, and n·D up to 65535")


def omni_ops():
    omni = Omni("A2")
    return {
        "npu_manifold_constrained_hyper_connection_pre": omni.npu_mhc_pre,
        "npu_manifold_constrained_hyper_connection_pre_grad": omni.npu_mhc_pre_backward,
        "npu_sinkhorn": omni.npu_mhc_sinkhorn,
        "npu_sinkhorn_grad": omni.npu_mhc_sinkhorn_backward,
        "npu_ai_infra_manifold_constrained_hyper_connection_post": omni.npu_mhc_post,
        "npu_ai_infra_mhc_post_grad": omni.npu_mhc_post_backward,
    }
