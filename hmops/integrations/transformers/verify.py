"""A name cannot show what a module computes, so the part that is chosen for it is tried on a small copy."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hmops.core.dispatch.backends import REFERENCE, backend
from hmops.integrations.transformers.parts.base import Part, part_of, set_part, stock_class

Table = dict[type[nn.Module], type[Part]]  # a part for each of some stock classes

DIFFERS = "is computed differently by this transformers than by hmops"

# Heads keep their widths, from which configs derive other settings. With 16 indexer heads, no two scores tie.
_TINY: dict[str, Any] = {
    **dict.fromkeys(["vocab_size", "hidden_size", "q_lora_rank", "kv_lora_rank", "index_n_heads"], 16),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "o_lora_rank", "linear_head_dim"], 8),
    **dict.fromkeys(["n_routed_experts", "num_local_experts", "num_experts", "index_topk", "sliding_window"], 4),
    **dict.fromkeys(["shared_expert_intermediate_size", "shared_intermediate_size"], 8),
    **dict.fromkeys(["num_attention_heads", "num_experts_per_tok", "linear_num_heads", "index_kpool"], 2),
    **dict.fromkeys(["o_groups", "n_group", "topk_group", "hc_sinkhorn_iters"], 1),
    "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 3},
    "attention_dropout": 0.0,
    "pad_token_id": 0,
}
_MOST_TINY_PARAMETERS = 10**7


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Set apart from the caller's random numbers, device, precision and backend."""
    mkldnn: Any = torch.backends.mkldnn
    was_enabled, mkldnn.enabled = mkldnn.enabled, False  # at a lowered matmul precision it rounds to bfloat16
    try:
        with (
            torch.random.fork_rng([]),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            torch.inference_mode(False),
            torch.enable_grad(),
            backend(REFERENCE),
        ):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        mkldnn.enabled = was_enabled


def _observe(run_trial: Callable[[Callable[..., Tensor]], list[Tensor]]) -> list[Tensor]:
    """The outputs and the inputs' gradients, for inputs that are the same on every call."""
    inputs: list[Tensor] = []

    def draw(*shape: int) -> Tensor:
        inputs.append(torch.randn(shape, dtype=torch.float32, requires_grad=True))
        return inputs[-1]

    torch.default_generator.manual_seed(1)
    outputs = run_trial(draw)
    total = torch.stack([output.sin().sum() for output in outputs]).sum()
    return [*outputs, *torch.autograd.grad(total, inputs)]


def _verdict(actual: list[Tensor], expected: list[Tensor]) -> str | None:
    for ours, theirs in zip(actual, expected, strict=True):
        if ours.shape != theirs.shape or not (ours - theirs).norm() <= 1e-3 * theirs.norm() + 1e-5:
            return DIFFERS
    return None


def _failure(error: Exception) -> str:
    return f"was not proved: a trial on a small copy failed with {error!r}"


def _random_like(tensor: Tensor) -> Tensor:
    """A matrix keeps the size of what it multiplies."""
    return torch.randn(tensor.shape, dtype=torch.float32) * (tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.5)


def _hollow_copy(module: nn.Module) -> nn.Module:
    """In its stock class, with its settings but no hook, and with tensors on the meta device."""
    hollow = object.__new__(stock_class(module))
    nn.Module.__init__(hollow)
    for name, value in vars(module).items():
        vars(hollow).setdefault(name, copy.deepcopy(value) if name == "config" else value)
    for name, parameter in module.named_parameters(recurse=False):
        hollow.register_parameter(name, nn.Parameter(torch.empty(parameter.shape, device="meta")))
    for name, buffer in module.named_buffers(recurse=False):
        hollow.register_buffer(name, torch.empty(buffer.shape, device="meta"))
    for name, child in module.named_children():
        hollow.add_module(name, _hollow_copy(child))
    vars(hollow).pop("forward", None)
    vars(hollow).pop("_compiled_call_impl", None)
    return hollow


def try_part(part: type[Part], module: nn.Module) -> str | None:
    """Why the part fails on a copy of the module with random weights, or None."""
    try:
        with _isolated():
            stand_in = _hollow_copy(module)
            part.shrink(stand_in)
            stand_in._apply(lambda tensor: _random_like(tensor) if tensor.is_meta else tensor).requires_grad_(False)
            expected = _observe(lambda draw: part.run_trial(stand_in, draw))
            set_part(stand_in, part)
            return _verdict(_observe(lambda draw: part.run_trial(stand_in, draw)), expected)
    except Exception as error:
        return _failure(error)


class DecoderTrial:
    """Layers and attention depend on how they are called, so they are tried inside a tiny model of the same kind."""

    def __init__(self, decoder: nn.Module) -> None:
        self.decoder = decoder
        self.expected: list[Tensor] | None = None

    def __call__(self, table: Table) -> str | None:
        """Why the tiny model with these parts differs from the stock one, or None."""
        try:
            with _isolated():
                if self.expected is None:
                    self.tiny = _tiny_decoder(self.decoder)
                    self.expected = _observe(self._run)
                if absent := table.keys() - {stock_class(module) for module in self.tiny.modules()}:
                    return f"was not proved: the config builds no {min(kind.__name__ for kind in absent)}"
                for module in self.tiny.modules():
                    set_part(module, table.get(stock_class(module)))
                return _verdict(_observe(self._run), self.expected)
        except Exception as error:
            return _failure(error)

    def _run(self, draw: Callable[..., Tensor]) -> list[Tensor]:
        """A padded batch, and its real tokens, which a patched decoder gets once more as one packed row."""
        tokens = torch.arange(14).expand(2, -1)
        real = torch.stack([tokens[0] >= 1, tokens[1] < 11])
        positions = (real.cumsum(-1) - 1).clamp(min=0)
        embeddings = draw(*tokens.shape, self.tiny.config.hidden_size)
        padded = self._call(tokens, embeddings, attention_mask=real, position_ids=positions)
        if part_of(self.tiny) is None:
            return [padded, padded[real]]
        return [padded, self._call(tokens[real][None], embeddings[real][None], position_ids=positions[real][None])[0]]

    def _call(self, tokens: Tensor, embeddings: Tensor, **arguments: Tensor) -> Tensor:
        """A hash router needs the tokens too, so the embeddings go in through a hook."""
        with self.tiny.get_input_embeddings().register_forward_hook(lambda *_: embeddings):
            return self.tiny(tokens, **arguments, use_cache=False).last_hidden_state


def _tiny_decoder(decoder: Any) -> Any:
    """With the first layer of each kind."""
    config, count = copy.deepcopy(decoder.config), decoder.config.num_hidden_layers
    lists = {
        name: value for name, value in vars(config).items() if name.endswith("_types") and len(value or ()) == count
    }
    kinds = [
        tuple(value[index] for name, value in lists.items() if name != "mlp_layer_types") for index in range(count)
    ]
    kept = [index for index, kind in enumerate(kinds) if kind not in kinds[:index]]
    settings = {name: value for name, value in _TINY.items() if getattr(config, name, None) is not None}
    settings |= {name: [value[index] for index in kept] for name, value in lists.items()}
    if getattr(config, "num_key_value_heads", 1) > 1:
        settings["num_key_value_heads"] = _TINY["num_attention_heads"]
    for name, value in (settings | {"num_hidden_layers": len(kept), "output_attentions": False}).items():
        setattr(config, name, value)
    config._attn_implementation, config._experts_implementation, config.return_dict = "eager", "eager", True

    build: Any = stock_class(decoder)
    with torch.device("meta"):
        if (size := build(config).num_parameters()) > _MOST_TINY_PARAMETERS:
            raise ValueError(f"its smallest known form has {size} parameters")
    tiny = build(config).float().requires_grad_(False)
    for parameter in tiny.parameters():
        parameter.copy_(_random_like(parameter) + (parameter.ndim == 1))
    return tiny
