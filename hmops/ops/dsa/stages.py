"""The ports between the stages that reference/dsa.py marks. A * follows a port that has no rows of queries."""

_SCORES = """
    ReluDots  index_query index_key* -> dots
    Scores    dots head_weights -> scores
"""
_ATTENTION = "AttentionLogits query key* query_rope key_rope* -> attention"
_STATISTICS = """
    Max     {0} -> maximum
    ExpSum  {0} maximum -> exp_sum
"""
_DIVERGENCE = """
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
_SCALING = """
    ScaleQueryGrad    kept_query d_kl* -> d_index_query
    ScaleKeyGrad      kept_key* d_kl* -> d_index_key*
    ScaleWeightsGrad  kept_weights d_kl* -> d_head_weights
"""
INDEXER_LSE = _SCORES + _STATISTICS.format("scores")
ATTENTION_LSE = _ATTENTION + _STATISTICS.format("attention")
KL = _SCORES + _ATTENTION + _DIVERGENCE
KL_GRAD = KL + _SCALING
