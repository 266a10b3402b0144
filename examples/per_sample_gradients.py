"""Each sequence's gradient of a whole DeepSeek-V4 in one call, clipped as differentially private training needs.

python examples/per_sample_gradients.py
"""

import torch
from torch.func import functional_call, grad, vmap
from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

from hmops.integrations.transformers import patch

CONFIG = DeepseekV4Config(
    vocab_size=64, hidden_size=32, num_hidden_layers=2,
    layer_types=["sliding_attention", "compressed_sparse_attention"],
    num_attention_heads=2, head_dim=16, q_lora_rank=16, o_groups=2, o_lora_rank=8, sliding_window=8,
    index_n_heads=4, index_head_dim=8, index_topk=4,
    mlp_layer_types=["moe", "moe"], n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=16,
)  # fmt: skip

torch.manual_seed(0)
model = patch(DeepseekV4ForCausalLM(CONFIG))
weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
text = torch.randint(64, (4, 32))


def loss(weights, tokens):
    return functional_call(model, weights, tokens[None], {"labels": tokens[None]}).loss


gradients = vmap(grad(loss), in_dims=(None, 0))(weights, text)  # each is [4, *the parameter's shape]
norms = torch.cat([gradient.flatten(1) for gradient in gradients.values()], 1).norm(dim=1)
clipped = {name: torch.tensordot(1 / norms.clamp(min=1), gradient, 1) for name, gradient in gradients.items()}
print("the norm of each sequence's gradient:", *(f"{norm:.3f}" for norm in norms))
