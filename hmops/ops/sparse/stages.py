"""The ports between the stages that reference/sparse.py marks. A * follows a port that has no rows of queries."""

_SCORES = """
    ReluDots  index_query index_key* -> dots
    Scores    dots merge_weight -> scores
"""
INDEXER = _SCORES + "TopK scores -> topk_indices"

_SOFTMAX = """
    Logits   query_nope compressed_kv* query_rope key_rope* window_kv* topk_indices -> logits
    Max      logits sinks* -> softmax_max
    ExpSum   logits sinks* softmax_max -> softmax_sum
    Softmax  logits softmax_max softmax_sum -> probabilities
"""
ATTENTION = _SOFTMAX + "Attend probabilities compressed_kv* window_kv* -> output"
_GRADIENTS = """
    LogitsGrad      d_output probabilities compressed_kv* window_kv* -> logits_grad
    QueryGrad       logits_grad compressed_kv* window_kv* -> d_query_nope
    EntryGrad       logits_grad query_nope probabilities d_output -> d_compressed_kv*
    QueryRopeGrad?  logits_grad key_rope* -> d_query_rope
    KeyRopeGrad?    logits_grad query_rope -> d_key_rope*
    WindowGrad      logits_grad query_nope probabilities d_output -> d_window_kv*
    SinkGrad        d_output probabilities sinks* -> d_sinks*
"""
ATTENTION_GRAD = _SOFTMAX + _GRADIENTS

_DIVERGENCE = """
    AttentionLogits  query key* query_rope key_rope* topk_indices -> attention
    Teacher          attention softmax_max softmax_sum -> teacher
    LogStudent       scores -> log_student
    Divergence       teacher log_student -> terms
    ScoresGrad       log_student teacher -> scores_grad
    DotsGrad         scores_grad merge_weight dots -> dots_grad
    Sum              terms -> kl*
    QueryGrad        dots_grad index_key* -> kept_query
    KeyGrad          dots_grad index_query -> kept_key*
    WeightsGrad      dots scores_grad -> kept_weights
"""
_SCALING = """
    ScaleQueryGrad    kept_query d_kl* -> d_index_query
    ScaleKeyGrad      kept_key* d_kl* -> d_index_key*
    ScaleWeightsGrad  kept_weights d_kl* -> d_merge_weight
"""
KL = _SCORES + _DIVERGENCE
KL_GRAD = KL + _SCALING
