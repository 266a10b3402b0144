"""Every primitive's stages. The reference marks each by name; these tables add the ports between them."""

from hmops.ops.gate_plan import MegaGatePlan
from hmops.ops.pipeline import Pipeline, Stage, parse_pipeline

_GATE_PROJECTION_GRAD = """
    AddLogitsGrad  grad_logits d_logits -> total_grad
    HiddenGrad     total_grad weight* -> d_hidden_states
    WeightGrad     total_grad hidden_states -> d_weight*
"""
_GROUP_ENDS = "GroupEnds group_list* -> ends*"
_MHC_PROJECTION = """
    MeanSquare    x -> mean_square
    InvRms        mean_square -> inv_rms
    Project       x phi* gamma* -> mix
    BranchLogits  mix inv_rms branch_alpha* branch_beta* -> branch_logits
"""
_MHC_COLLAPSE = """
    PreGate   branch_logits -> h_pre
    Collapse  h_pre x -> y
"""
_MHC_POST_BRANCHES = """
    PostGate   branch_logits -> h_post
    ResLogits  branch_logits -> res_logits
"""
_MHC_PRE_GRAD = """
    LogitsGrad    d_y {} x branch_logits -> logits_grad
    MixGrad       logits_grad branch_alpha* inv_rms -> mix_grad
    RmsGrad       mix_grad mix x inv_rms -> rms_grad
    CollapseGrad  branch_logits d_y -> collapse_grad
    InputGrad     mix_grad phi* gamma* rms_grad collapse_grad {} -> d_x
    ProjectGrad   mix_grad x -> project_grad*
    PhiGrad       project_grad gamma* -> d_phi*
    GammaGrad     project_grad phi* -> d_gamma*
    AlphaGrad     logits_grad mix inv_rms -> d_branch_alpha*
    BetaGrad      logits_grad -> d_branch_beta*
"""
_SINKHORN_START = "Softmax h_res -> start"
_INDEXER_SCORES = """
    ReluDots  index_query index_key* -> dots
    Scores    dots head_weights -> scores
"""
_ATTENTION = "AttentionLogits query key* query_rope key_rope* -> attention"
_STATISTICS = """
    Max     {0} -> maximum
    ExpSum  {0} maximum -> exp_sum
"""
_KL = """
    Teacher      attention softmax_max softmax_sum -> teacher
    LogStudent   scores -> log_student
    Divergence   teacher log_student -> terms
    Sum          terms -> kl*
    ScoresGrad   scores teacher -> scores_grad
    DotsGrad     scores_grad head_weights dots -> dots_grad
    QueryGrad    dots_grad index_key* -> kept_query
    KeyGrad      dots_grad index_query -> kept_key*
    WeightsGrad  dots scores_grad -> kept_weights
"""
_KL_GRAD = """
    ScaleQueryGrad    kept_query d_kl* -> d_index_query
    ScaleKeyGrad      kept_key* d_kl* -> d_index_key*
    ScaleWeightsGrad  kept_weights d_kl* -> d_head_weights
"""
_PARTS: dict[str, tuple[str | Pipeline, ...]] = {
    "mega_gate_route": (MegaGatePlan.route,),
    "mega_gate_route_backward": (MegaGatePlan.route_grad,),
    "mega_gate": ("Project hidden_states weight* -> logits", MegaGatePlan.route),
    "mega_gate_backward": (MegaGatePlan.route_grad, _GATE_PROJECTION_GRAD),
    "grouped_matmul": (_GROUP_ENDS, "Matmul x weight* ends -> product", "AddBias product bias* -> y"),
    "grouped_matmul_outer": (_GROUP_ENDS, "Contract x weight ends -> y*"),
    "grouped_matmul_accumulate_": (_GROUP_ENDS, "Contract main_grad* x weight ends -> accumulated*"),
    "mhc_pre": (_MHC_PROJECTION, _MHC_COLLAPSE, _MHC_POST_BRANCHES),
    "mhc_pre_backward": (_MHC_PROJECTION, _MHC_PRE_GRAD.format("d_h_post d_res_logits", "d_residual")),
    "mhc_head": (_MHC_PROJECTION, _MHC_COLLAPSE),
    "mhc_head_backward": (_MHC_PROJECTION, _MHC_PRE_GRAD.format("", "")),
    "sinkhorn": (_SINKHORN_START, "Normalize start -> y"),
    "sinkhorn_backward": (
        _SINKHORN_START,
        "NormalizeGrad d_y start -> start_grad",
        "SoftmaxGrad start_grad start -> d_h_res",
    ),
    "mhc_post": ("MixStreams h_res residual -> mixed", "Spread h_post x -> spread", "Add mixed spread -> y"),
    "mhc_post_backward": (
        "InputGrad d_y h_post -> d_x",
        "ResidualGrad d_y h_res -> d_residual",
        "PostGrad d_y x -> d_h_post",
        "ResGrad d_y residual -> d_h_res",
    ),
    "dsa_dense_indexer_lse": (_INDEXER_SCORES, _STATISTICS.format("scores")),
    "dsa_dense_attention_lse": (_ATTENTION, _STATISTICS.format("attention")),
    "dsa_dense_indexer_kl_loss": (_INDEXER_SCORES, _ATTENTION, _KL),
    "dsa_dense_indexer_kl_loss_backward": (_INDEXER_SCORES, _ATTENTION, _KL, _KL_GRAD),
    "moe_token_permute": (
        "Sort indices -> slot_of_row",
        "Gather tokens slot_of_row -> permuted",
        "Invert slot_of_row -> sorted_indices",
    ),
    "moe_token_permute_backward": ("Gather d_permuted sorted_indices -> slots_grad", "SumSlots slots_grad -> d_tokens"),
    "moe_token_unpermute": ("Gather permuted_tokens sorted_indices -> slots", "Combine slots probs -> y"),
    "moe_token_unpermute_backward": (
        "ProbsGrad d_y permuted_tokens sorted_indices -> d_probs",
        "SlotsGrad d_y probs -> slots_grad",
        "Scatter slots_grad sorted_indices -> d_permuted_tokens",
    ),
    "swiglu": ("Silu x -> activation", "Mul activation x -> y"),
    "swiglu_backward": ("GateGrad d_y x -> gate_grad", "UpGrad d_y x -> up_grad", "Concat gate_grad up_grad x -> d_x"),
}
PIPELINES = {f"hmops::{name}": parse_pipeline(name, *parts) for name, parts in _PARTS.items()}

# With another scoring_func, one of these takes the place of Softplus and Sqrt.
_OTHER_SCORES = [Stage(name, ("logits",), "route_scores") for name in ("Sigmoid", "Softmax")]
# Ports that are an output under another name.
_OUTPUTS = {
    "routing_weights": "weights",
    "expert_indices": "indices",
    "grad_logits": "d_logits",
    "accumulated": "main_grad",
}


def pipeline(op: str) -> Pipeline:
    """The stages of a primitive, such as "mhc_pre" or "mhc_pre_backward". A call skips those that it does not need."""
    found = PIPELINES.get(op) or PIPELINES.get(f"hmops::{op}")
    if found is None:
        raise ValueError(f"pipeline: op is {op!r}, expected one of {', '.join(_PARTS)}")
    return found


def stages_by_name(op: str) -> dict[str, Stage]:
    stages = {stage.name: stage for stage in PIPELINES[op].stages} if op in PIPELINES else {}
    return stages | {stage.name: stage for stage in _OTHER_SCORES if "Softplus" in stages}


def output_name(port: str) -> str:
    return _OUTPUTS.get(port, port)
