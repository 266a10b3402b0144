"""The ports between the stages that reference/mhc.py marks. A * follows a port that has no token rows."""

_PROJECTION = """
    MeanSquare    x -> mean_square
    InvRms        mean_square -> inv_rms
    Project       x phi* gamma* -> mix
    BranchLogits  mix inv_rms branch_alpha* branch_beta* -> branch_logits
"""
_COLLAPSE = """
    PreGate   branch_logits -> h_pre
    Collapse  h_pre x -> y
"""
_OTHER_BRANCHES = """
    PostGate   branch_logits -> h_post
    ResLogits  branch_logits -> res_logits
"""
_GRAD = """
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
HEAD = _PROJECTION + _COLLAPSE
HEAD_GRAD = _PROJECTION + _GRAD.format("", "")
PRE = HEAD + _OTHER_BRANCHES
PRE_GRAD = _PROJECTION + _GRAD.format("d_h_post d_res_logits", "d_residual")

SINKHORN = """
    Softmax    h_res -> start
    Normalize  start -> y
"""
SINKHORN_GRAD = """
    Softmax        h_res -> start
    NormalizeGrad  d_y start -> start_grad
    SoftmaxGrad    start_grad start -> d_h_res
"""
POST = """
    MixStreams  h_res residual -> mixed
    Spread      h_post x -> spread
    Add         mixed spread -> y
"""
POST_GRAD = """
    InputGrad     d_y h_post -> d_x
    ResidualGrad  d_y h_res -> d_residual
    PostGrad      d_y x -> d_h_post
    ResGrad       d_y residual -> d_h_res
"""
