"""Every model that the manual names, small enough to test, with no parameter left at a trivial value."""

import copy
import functools

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Glm5NextConfig, Glm5NextForConditionalGeneration

from hmops.integrations.transformers import patch
from tests.integrations.tiny import VOCABULARY, tiny_model

_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 16,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "first_k_dense_replace": 1,
    "initializer_range": 0.1,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6}
# With this many heads no two entries tie at a score of zero, where transformers leaves the choice open.
_INDEXER = {"index_n_heads": 24, "index_head_dim": 8, "index_topk": 4}
_BORROWING = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
_SETTINGS = {
    "deepseek_v2": _LATENT | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": _LATENT,
    "glm4_moe": {"head_dim": 16},
    "glm4_moe_lite": _LATENT,  # which no code names
    "deepseek_v32": _LATENT | _INDEXER,
    "glm_moe_dsa": _LATENT | _INDEXER | _BORROWING,
    "hy_v4": _LATENT | _INDEXER | _BORROWING | {"swiglu_limit": 0.5, "hc_magnitude": 1.5},
    "glm5_next": _LATENT
    | _INDEXER
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "indexed_attention", "indexed_attention"],
        "indexer_types": ["full", "full", "shared"],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "qk_rope_head_dim": 0,
        "index_kpool": 2,
        "linear_head_dim": 8,
        "linear_num_heads": 2,
        "swiglu_limit": 0.5,
    },
}
_VISION = {"depth": 1, "hidden_size": 8, "num_heads": 1, "out_hidden_size": 32}
_VISION |= {"intermediate_size": 8, "projection_intermediate_size": 8}

SPARSE = ["deepseek_v4", "deepseek_v32", "glm_moe_dsa", "hy_v4", "glm5_next"]
ALL = [*SPARSE, "deepseek_v2", "deepseek_v3", "glm4_moe", "glm4_moe_lite"]


def build(kind, **changes):
    if kind == "deepseek_v4":
        return tiny_model(**_INDEXER | changes)
    settings = _SHARED | _SETTINGS[kind] | changes
    if kind == "glm5_next":
        model = Glm5NextForConditionalGeneration(Glm5NextConfig(text_config=settings, vision_config=dict(_VISION)))
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))
    model.set_experts_implementation("eager")
    for name, value in model.state_dict().items():
        if value.ndim == 1 or "kpool" in name:
            value.add_(0.1 * torch.randn_like(value))
    return model


@functools.cache
def _pair(kind, changes):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        stock = build(kind, **{name: list(value) if isinstance(value, tuple) else value for name, value in changes})
    return stock, patch(copy.deepcopy(stock))


def pair(kind, **changes):
    """A stock model and its patched twin."""
    return copy.deepcopy(_pair(kind, tuple(changes.items())))


def padded(length=20, spans=((0, 20), (3, 20), (0, 9), (2, 5))):
    """Rows whose real tokens lie in `spans`. Every position counts in the loss, so padding must match as well."""
    tokens, places = torch.randint(VOCABULARY, (len(spans), length)), torch.arange(length)
    mask = torch.stack([(start <= places) & (places < stop) for start, stop in spans])
    return {"input_ids": tokens, "labels": tokens, "attention_mask": mask.long()}


def shallow(kind):
    """Tracing takes seconds for each layer."""
    if kind == "deepseek_v4":
        return pair(kind, num_hidden_layers=1, layer_types=("compressed_sparse_attention",), mlp_layer_types=("moe",))
    if kind == "glm5_next":
        types = {"layer_types": ("linear_attention", "indexed_attention"), "indexer_types": ("full", "full")}
        return pair(kind, num_hidden_layers=2, mlp_layer_types=("dense", "dense"), **types)
    return pair(kind, num_hidden_layers=1, first_k_dense_replace=0)


def compiled(model, graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
