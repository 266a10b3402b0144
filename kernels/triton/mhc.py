"""mHC pre, head and post, and Sinkhorn. Torch does only what is as small as the parameters or the mixing weights."""

from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Kernel, Spec
from hmops.kernels.triton.chips import USUAL_TOKENS, cover, fit, floor_power, tile_count
from hmops.kernels.triton.device import mhc as device
from hmops.kernels.triton.device import sinkhorn as device_sinkhorn
from hmops.kernels.triton.launch import chip_for, launch
from hmops.kernels.triton.operands import dense, dense_wide, distinct, over_samples, rows_of, samples_of, step
from hmops.kernels.triton.products import by_rows, over_tokens, terms_of

_MOST_STREAMS = 16


def _over_streams(kernel: Any, x: Tensor, n: int, width: int, *args: Any) -> None:
    """Launch a kernel whose tile is [tokens, streams, columns]. Long rows come first: they move fastest."""
    chip, streams = chip_for(x), cover(n, 2)
    elements = chip.vector_elements(40)
    columns = min(cover(width, 16), elements // streams)
    rows = max(1, min(elements // (streams * columns), elements // (4 * cover(n) ** 2)))
    grid = (min(chip.vector_programs, x.shape[:-2].numel() * tile_count(x.shape[-2], rows)),)
    launch(kernel, grid, *args, ROWS=rows, N=streams, COLUMNS=columns)


def _fold(phi: Tensor, gamma: Tensor | None) -> Tensor:
    """phi ⊙ gamma: the same projection as scaling every token, for far less work."""
    return dense_wide(distinct(phi) if gamma is None else distinct(phi).float() * distinct(gamma).unsqueeze(1))


def mhc_pre(
    x: Tensor,
    phi: Tensor,
    branch_alpha: Tensor,
    branch_beta: Tensor,
    gamma: Tensor | None,
    num_stream: int,
    norm_eps: float,
    hc_eps: float,
    out: Any,
) -> None:
    """The head too, which has no h_post or res_logits."""
    (samples, tokens, columns), width = out.mix.shape, out.y.shape[2]
    by_rows(out.mix, x.unsqueeze(1), terms_of(_fold(phi, gamma), x).mT)
    _over_streams(
        device.collapse, x, num_stream, width, out.y, getattr(out, "h_post", None), getattr(out, "res_logits", None),
        out.inv_rms, *samples_of(x), out.mix, dense_wide(branch_alpha), dense_wide(branch_beta),
        samples, tokens, num_stream, width, branch_alpha.shape[1], columns, norm_eps, hc_eps,
    )  # fmt: skip


def _planes_of(terms: Tensor) -> tuple[Tensor, int, int, int]:
    return terms, step(terms, 0), step(terms, 1), terms.stride(2)


def mhc_pre_backward(
    d_y: Tensor,
    d_h_post: Tensor,
    d_res_logits: Tensor,
    d_residual: Tensor | None,
    mix: Tensor,
    inv_rms: Tensor,
    x: Tensor,
    phi: Tensor,
    branch_alpha: Tensor,
    branch_beta: Tensor,
    gamma: Tensor | None,
    num_stream: int,
    hc_eps: float,
    out: Any,
) -> None:
    chip, (samples, tokens, columns), n, width = chip_for(x), mix.shape, num_stream, d_y.shape[2]
    x_rows, d_y_rows, inv_rms, branches = samples_of(x), samples_of(d_y), inv_rms.contiguous(), branch_alpha.shape[1]
    shapes = (columns,), (2, columns), (n,), ()
    d_mix, summands, pre, pull = (mix.new_empty((samples, tokens, *shape)) for shape in shapes)
    _over_streams(
        device.collapse_backward, x, n, width, d_mix, summands, pre, pull, *d_y_rows, dense(d_h_post),
        dense(d_res_logits), *x_rows, dense(mix), inv_rms, dense_wide(branch_alpha), dense_wide(branch_beta),
        samples, tokens, n, width, branches, columns, hc_eps,
    )  # fmt: skip
    d_mix = terms_of(d_mix, x)
    if out.d_x is not None:
        tile_columns = fit(width, min(128, chip.widest(d_mix.dtype == torch.float32)))
        rows = min(64, max(16, chip.vector_elements(48) // fit(width, 128)))
        if rows < chip.least_rows and d_mix.dtype != torch.float32:
            rows, tile_columns = chip.least_rows, tile_columns * rows // chip.least_rows
        grid = (min(chip.matrix_programs, samples * tile_count(tokens, rows) * tile_count(width, tile_columns) * n),)
        launch(
            device.project_backward, grid, out.d_x, *_planes_of(d_mix), *_planes_of(terms_of(_fold(phi, gamma), x)),
            dense(pre.permute(2, 0, 1)), pull, inv_rms, *d_y_rows, *samples_of(d_residual), *x_rows,
            samples, tokens, n, width, columns,
            TERMS=d_mix.shape[1], ROWS=rows, COLUMNS=tile_columns, DEPTH=fit(columns, min(32, chip.depth(d_mix.dtype))),
        )  # fmt: skip
    if out.d_phi is not None or out.d_gamma is not None:
        d_folded = mix.new_empty(phi.shape)
        over_tokens(d_folded, d_mix.mT, x.unsqueeze(1))
        if out.d_phi is not None:
            out.d_phi.copy_(_fold(d_folded, gamma))
        if out.d_gamma is not None:
            out.d_gamma.copy_((d_folded * phi).sum(1))
    d_beta, d_alpha = summands.sum(1).unbind(1)
    if out.d_branch_beta is not None:
        out.d_branch_beta.copy_(d_beta)
    if out.d_branch_alpha is not None:
        shares = d_alpha.split([n, n, n * n][:branches], 1)
        out.d_branch_alpha.copy_(torch.stack([share.sum(1) for share in shares], 1))


def mhc_head_backward(norm_eps: float, out: Any, **call: Any) -> None:
    absent: dict[str, Any] = dict.fromkeys(("d_h_post", "d_res_logits", "d_residual"))
    mhc_pre_backward(out=out, **absent, **call)


def mhc_post(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, num_stream: int, out: Any) -> None:
    inputs = *rows_of(x), *rows_of(residual), dense(h_post), dense(h_res)
    _over_streams(device.post, x, num_stream, x.shape[1], out.y, *inputs, len(x), num_stream, x.shape[1])


def mhc_post_backward(
    d_y: Tensor, x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, num_stream: int, out: Any
) -> None:
    inputs = *rows_of(d_y), *rows_of(x), *rows_of(residual), dense(h_post), dense(h_res)
    _over_streams(device.post_backward, x, num_stream, x.shape[1], *out, *inputs, len(x), num_stream, x.shape[1])


def _sinkhorn_tiles(h_res: Tensor, parts: int = 1) -> tuple[int, int, int]:
    """The programs, the padded side of a matrix, and the tokens of a tile. A dual number has two `parts`."""
    chip, side = chip_for(h_res), cover(h_res.shape[-1], 2)
    fitting = chip.vector_elements(64 * parts) // (side * cover(side))
    tokens = max(8, min(fitting, floor_power(USUAL_TOKENS // chip.cores)))
    return min(chip.vector_programs, tile_count(len(h_res), tokens)), side, tokens


def sinkhorn(h_res: Tensor, sinkhorn_iters: int, eps: float, out: Any) -> None:
    programs, *tile = _sinkhorn_tiles(h_res)
    launch(device_sinkhorn.sinkhorn, (programs,), out.y, *rows_of(h_res), *h_res.shape[:2], sinkhorn_iters, eps, *tile)


def sinkhorn_backward(d_y: Tensor, h_res: Tensor, sinkhorn_iters: int, eps: float, out: Any) -> None:
    if out.d_h_res is None:
        return
    programs, side, tokens = _sinkhorn_tiles(h_res)
    history = h_res.new_empty((programs, sinkhorn_iters, side, side, tokens), dtype=torch.float32)
    launch(
        device_sinkhorn.sinkhorn_backward, (programs,), out.d_h_res, history, *rows_of(d_y), *rows_of(h_res),
        *h_res.shape[:2], sinkhorn_iters, eps, side, tokens,
    )  # fmt: skip


def sinkhorn_jvp(d_h_res: Tensor, h_res: Tensor, sinkhorn_iters: int, eps: float, out: Any) -> None:
    if out.d_y is None:
        return
    programs, *tile = _sinkhorn_tiles(h_res, 2)
    inputs = *rows_of(d_h_res), *rows_of(h_res), *h_res.shape[:2]
    launch(device_sinkhorn.sinkhorn_jvp, (programs,), out.d_y, *inputs, sinkhorn_iters, eps, *tile)


def sinkhorn_hvp(
    t_d_y: Tensor, t_h_res: Tensor, d_y: Tensor, h_res: Tensor, sinkhorn_iters: int, eps: float, out: Any
) -> None:
    if out.t_d_h_res is None:
        return
    programs, side, tokens = _sinkhorn_tiles(h_res, 2)
    history = h_res.new_empty((programs, sinkhorn_iters, 2, side, side, tokens), dtype=torch.float32)
    launch(
        device_sinkhorn.sinkhorn_hvp, (programs,), out.t_d_h_res, history, *rows_of(t_d_y), *rows_of(t_h_res),
        *rows_of(d_y), *rows_of(h_res), *h_res.shape[:2], sinkhorn_iters, eps, side, tokens,
    )  # fmt: skip


def _sinkhorn_declines(h_res: Spec, **_: Any) -> str | None:
    n = h_res.shape[-1]
    return f"needs n of at most {_MOST_STREAMS}, not {n}" if n > _MOST_STREAMS else None


KERNELS = {
    "mhc_pre": over_samples(mhc_pre, "x", 2),
    "mhc_pre_backward": over_samples(mhc_pre_backward, "x", 2),
    "mhc_head": over_samples(mhc_pre, "x", 2),
    "mhc_head_backward": over_samples(mhc_head_backward, "x", 2),
    "mhc_post": Kernel(mhc_post),
    "mhc_post_backward": Kernel(mhc_post_backward),
    "sinkhorn": Kernel(sinkhorn, _sinkhorn_declines),
    "sinkhorn_backward": Kernel(sinkhorn_backward, _sinkhorn_declines),
    "sinkhorn_jvp": Kernel(sinkhorn_jvp, _sinkhorn_declines),
    "sinkhorn_hvp": Kernel(sinkhorn_hvp, _sinkhorn_declines),
}
