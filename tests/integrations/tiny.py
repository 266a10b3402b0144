"""A DeepSeek-V4 small enough to test, with every kind of layer and no parameter left at a trivial value."""

import torch
from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

VOCABULARY = 64


def tiny_config(**changes):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "moe_intermediate_size": 16,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
        "num_attention_heads": 2,
        "head_dim": 16,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 8,
        "index_n_heads": 2,
        "index_head_dim": 8,
        "index_topk": 16,
        "sliding_window": 6,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.0,
        "initializer_range": 0.1,
        "router_aux_loss_coef": 0.1,
        "rms_norm_eps": 1e-4,
        "hc_eps": 1e-3,
        "eos_token_id": None,
        "experts_implementation": "eager",
    }
    return DeepseekV4Config(**settings | changes)


def tiny_model(**changes):
    model = DeepseekV4ForCausalLM(tiny_config(**changes))
    for name, value in model.state_dict().items():
        if name.endswith("tid2eid"):
            value.random_(model.config.n_routed_experts)  # some tokens name one expert twice
        elif value.ndim == 1:
            value.add_(0.1 * torch.randn_like(value))
    return model


def batch(rows=2, length=12):
    tokens = torch.randint(VOCABULARY, (rows, length))
    return {"input_ids": tokens, "labels": tokens}


def gradients(model, **inputs):
    """The loss, and the gradient of every parameter that has one."""
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
