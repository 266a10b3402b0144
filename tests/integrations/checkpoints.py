"""Small checkpoints in the form that DeepSeek releases, each with a stock twin that has the decoded weights."""

import copy
import json
import re

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from tests.integrations.zoo import build

BLOCK = (12, 20)  # which divides none of the sizes, so every matrix has short last blocks
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

# From transformers' names to those of DeepSeek-V4's release, applied in order.
_V4_NAMES = {
    r"^model\.": "",
    r"^embed_tokens": "embed",
    r"^lm_head": "head",
    r"^hc_head\.hc_": "hc_head_",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"self_attn": "attn",
    r"mlp": "ffn",
    r"sinks": "attn_sink",
    r"compressor\.indexer\.(?:scorer\.)?(q_b_proj|weights_proj)": r"indexer.\1",
    r"compressor\.indexer": "indexer.compressor",
    r"compressor\.gate_proj": "compressor.wgate",
    r"compressor\.kv_norm": "compressor.norm",
    r"position_bias": "ape",
    r"q_a_norm": "q_norm",
    r"\b(q_a|q_b|kv|o_a|o_b)_proj": r"w\1",
    r"e_score_correction_bias": "bias",
    r"gate_proj": "w1",
    r"down_proj": "w2",
    r"up_proj": "w3",
}
_IS_PACKED = {
    "deepseek_v32": r"(?<!weights)_proj(_with_mqa)?\.weight|indexer\.(wk|wq_b)\.weight",
    "deepseek_v4": r"(?<!compressor)\.(wq_a|wq_b|wkv|wo_a|wo_b|w1|w2|w3)\.weight",
}


def _pack(weight, block, is_fp4, powers_of_two):
    """Codes, scales, and what they stand for."""
    (rows, columns), (height, width) = weight.shape, block
    blocks = F.pad(weight.abs(), (0, -columns % width, 0, -rows % height)).unflatten(1, (-1, width))
    scales = blocks.unflatten(0, (-1, height)).amax((1, 3)) / (6 if is_fp4 else 448)
    scales = scales * 2.0 ** torch.randint(3, scales.shape)  # so that neighbours differ
    if powers_of_two:
        scales = scales.log2().ceil().exp2().to(torch.float8_e8m0fnu)
    spread = scales.float().repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]
    if is_fp4:
        nibbles = ((weight / spread)[..., None] - _E2M1).abs().argmin(-1)
        return (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).byte().view(torch.int8), scales, _E2M1[nibbles] * spread
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def _matrices(model):
    """Views of the model's tensors, with each expert's matrices apart."""
    for name, tensor in model.state_dict().items():
        prefix, _, leaf = name.rpartition(".")
        if prefix.endswith(".experts"):
            matrices = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
            for index, expert in enumerate(tensor):
                for matrix, part in zip(matrices, expert.chunk(len(matrices)), strict=True):
                    yield f"{prefix}.{index}.{matrix}.weight", part
        else:
            yield name, tensor


def released(kind, is_fp4=False, block=BLOCK, **changes):
    """The tensors, the config, and the twin."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        twin, tensors, is_v4 = build(kind, **{"moe_intermediate_size": 32} | changes), {}, kind == "deepseek_v4"
        for name, tensor in _matrices(twin):
            for pattern, replacement in _V4_NAMES.items() if is_v4 else ():
                name = re.sub(pattern, replacement, name)
            tensors[name] = tensor.clone()
            if re.search(_IS_PACKED[kind], name):
                fp4 = is_fp4 and ".experts." in name
                scale = name.removesuffix("weight") + ("scale" if is_v4 else "weight_scale_inv")
                tensors[name], tensors[scale], decoded = _pack(tensor, (1, 32) if fp4 else block, fp4, is_v4)
                tensor.copy_(decoded)
    # The layer for multi-token prediction, which transformers leaves out.
    first, extra = ("layers.1.", "mtp.0.") if is_v4 else ("model.layers.1.", "model.layers.61.")
    tensors |= {
        name.replace(first, extra): tensor.clone() for name, tensor in tensors.items() if name.startswith(first)
    }

    quantization = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "scale_fmt": "ue8m0"}
    config = json.loads(copy.deepcopy(twin.config).to_json_string())
    config |= {"architectures": [type(twin).__name__], "dtype": "float32"}
    config |= {"quantization_config": quantization | {"weight_block_size": block}}
    return tensors, config | ({"expert_dtype": "fp4"} if is_fp4 else {}), twin.eval()


def write(folder, tensors, config, shards=3):
    """Neighbours go to different shards, so no scale lies with its weight."""
    files = {name: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
