"""A bad call names the op, the argument, what came and what was expected: alike on every backend and on meta."""

import re

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import hmops

T = torch.ones
ROUTING = {"top_k": 2, "routed_scaling_factor": 1.0}
INDEXER = {
    "index_query": T(5, 2, 4),
    "index_key": T(5, 1, 4),
    "head_weights": T(5, 2),
    "query_lengths": [5],
    "key_lengths": [5],
}
TEACHER = {"query": T(5, 4, 3), "key": T(5, 2, 3), "softmax_max": T(2, 5, 2), "softmax_sum": T(2, 5, 2), "scale": 1.0}
VALID = {
    "mega_gate": {"hidden_states": T(2, 3, 8), "weight": T(4, 8), "correction_bias": T(4), **ROUTING},
    "mega_gate_route": {"logits": T(6, 4), "correction_bias": T(4), **ROUTING},
    "grouped_matmul": {"x": T(6, 4), "weight": T(2, 4, 3), "group_list": [2, 6]},
    "mhc_pre": {"x": T(5, 8), "phi": T(8, 8), "branch_alpha": T(3), "branch_beta": T(8), "num_stream": 2},
    "mhc_head": {"x": T(5, 8), "phi": T(2, 8), "branch_alpha": T(1), "branch_beta": T(2), "num_stream": 2},
    "sinkhorn": {"h_res": T(5, 2, 2)},
    "mhc_post": {"x": T(5, 4), "residual": T(5, 8), "h_post": T(5, 2), "h_res": T(5, 2, 2), "num_stream": 2},
    "dsa_dense_indexer_lse": INDEXER,
    "dsa_dense_indexer_kl_loss": INDEXER | TEACHER | {"indexer_lse": (T(1, 5), T(1, 5))},
    "moe_token_permute": {"tokens": T(3, 4), "indices": T(3, 2).long()},
    "moe_token_unpermute": {"permuted_tokens": T(6, 4), "sorted_indices": torch.arange(6), "probs": T(3, 2)},
    "swiglu": {"x": T(3, 4)},
}
KL = "dsa_dense_indexer_kl_loss"
BAD_ARGUMENTS = [
    ("mega_gate", {"weight": T(4, 7)}, ValueError, "weight has shape [4, 7], expected [E, 8]"),
    ("mega_gate", {"hidden_states": [1.0]}, TypeError, "hidden_states is a list, expected Tensor"),
    ("mega_gate", {"hidden_states": T(2, 8).int()}, TypeError, "hidden_states has dtype torch.int32, expected"),
    ("mega_gate", {"image_mask": T(3, 2).bool()}, ValueError, "image_mask has shape [3, 2], expected [2, 3]"),
    ("mega_gate", {"plan": "cpu"}, TypeError, "plan is a str, expected MegaGatePlan"),
    ("mega_gate", {"correction_bias": None}, TypeError, "correction_bias is None, expected Tensor"),
    ("mega_gate_route", {"top_k": 5}, ValueError, "top_k is 5, expected a finite number from 1 to 4"),
    ("mega_gate_route", {"top_k": 0}, ValueError, "top_k is 0"),
    ("mega_gate_route", {"top_k": 2.5}, TypeError, "top_k is a float, expected int"),
    ("mega_gate_route", {"routed_scaling_factor": float("nan")}, ValueError, "routed_scaling_factor is nan"),
    ("mega_gate_route", {"scoring_func": "relu"}, ValueError, "scoring_func is 'relu', expected one of"),
    ("mega_gate_route", {"vision_bias": T(5)}, ValueError, "vision_bias has shape [5], expected [4]"),
    ("mega_gate_route", {"image_mask": T(6)}, TypeError, "image_mask has dtype torch.float32, expected torch.bool"),
    ("mega_gate", {"num_groups": 3}, ValueError, "num_groups is 3, expected it to divide the 4 experts"),
    ("mega_gate_route", {"normalize": "false"}, TypeError, "normalize is a str, expected bool"),
    ("mega_gate_route", {"num_groups": 0}, ValueError, "num_groups is 0"),
    ("mega_gate_route", {"top_k_groups": 2}, ValueError, "top_k_groups is 2, expected a finite number from 1 to 1"),
    ("mega_gate_route", {"num_groups": 2, "group_top_k": 3}, ValueError, "group_top_k is 3"),
    ("mega_gate_route", {"num_groups": 2, "top_k": 3}, ValueError, "top_k is 3, expected at most the 2 experts of"),
    ("mega_gate", {"expert_indices": T(6, 3).long()}, ValueError, "expert_indices has shape [6, 3], expected [6, 2]"),
    ("mega_gate_route", {"expert_indices": T(6, 2)}, TypeError, "expert_indices has dtype torch.float32"),
    ("grouped_matmul", {"group_list": None}, ValueError, "group_list is None"),
    ("grouped_matmul", {"group_list": [6]}, ValueError, "group_list has shape [1], expected [2]"),
    ("grouped_matmul", {"group_list": [2.0, 6.0]}, TypeError, "group_list holds a float"),
    ("grouped_matmul", {"group_list": [2, 2**64]}, ValueError, "expected integers of 64 bits"),
    ("grouped_matmul", {"group_list": np.ones(2)}, TypeError, "group_list has dtype torch.float64"),
    ("grouped_matmul", {"group_type": 1}, ValueError, "group_type is 1, expected 0 or 2"),
    ("grouped_matmul", {"group_list_type": 2}, ValueError, "group_list_type is 2"),
    (
        "grouped_matmul",
        {"weight": T(2, 4, 3).half()},
        TypeError,
        "weight has dtype torch.float16, expected torch.float32",
    ),
    ("grouped_matmul", {"bias": T(3)}, ValueError, "bias has shape [3], expected [2, 3]"),
    ("grouped_matmul", {"group_type": 2}, ValueError, "weight has shape [2, 4, 3], expected [4, N]"),
    ("grouped_matmul", {"group_type": 2, "bias": T(2, 3)}, ValueError, "expected 0 with a bias"),
    ("mhc_pre", {"num_stream": 3}, ValueError, "x has 8 features, expected a multiple of num_stream = 3"),
    ("mhc_pre", {"num_stream": 17}, ValueError, "num_stream is 17"),
    ("mhc_pre", {"gamma": T(2, 3)}, ValueError, "gamma has shape [6], expected [8]"),
    ("mhc_pre", {"sinkhorn_iters": 0}, ValueError, "sinkhorn_iters is 0"),
    ("mhc_pre", {"norm_eps": -1.0}, ValueError, "norm_eps is -1.0"),
    ("mhc_head", {"phi": T(8, 8)}, ValueError, "phi has shape [8, 8], expected [2, 8]"),
    ("sinkhorn", {"h_res": T(5, 2, 3)}, ValueError, "h_res has shape [5, 2, 3], expected [..., 3, 3]"),
    ("sinkhorn", {"h_res": T(4)}, ValueError, "h_res has shape [4], expected [..., n, n]"),
    ("mhc_post", {"residual": T(5, 2, 4)}, ValueError, "residual has shape [5, 2, 4], expected [5, 8]"),
    ("dsa_dense_indexer_lse", {"layout": "BNSD"}, ValueError, "layout is 'BNSD'"),
    (
        "dsa_dense_indexer_lse",
        {"layout": "BSND"},
        ValueError,
        "index_query has shape [5, 2, 4], expected [B, Sq, Hi, Di]",
    ),
    ("dsa_dense_indexer_lse", {"key_lengths": None}, ValueError, "key_lengths is None"),
    ("dsa_dense_indexer_lse", {"key_lengths": [2, 5]}, ValueError, "key_lengths has shape [2], expected [1]"),
    (
        "dsa_dense_indexer_lse",
        {"index_key": T(5, 2, 4)},
        ValueError,
        "index_key has shape [5, 2, 4], expected [Tk, 1, 4]",
    ),
    (KL, {"key": T(5, 3, 3)}, ValueError, "query has 4 heads, expected a positive multiple of key's 3"),
    (KL, {"key": T(5, 3, 3), "softmax_max": None}, ValueError, "query has 4 heads"),
    (KL, {"head_weights": T(5, 3), "indexer_lse": None}, ValueError, "head_weights has shape [5, 3], expected [5, 2]"),
    (KL, {"query_rope": T(5, 4, 2)}, ValueError, "expected both or neither"),
    (KL, {"softmax_sum": T(4, 5)}, ValueError, "softmax_sum has shape [4, 5], expected [2, 5, 2]"),
    (KL, {"indexer_lse": T(2, 5)}, TypeError, "indexer_lse is a Tensor, expected (maximum, exp_sum) or None"),
    (KL, {"loss_coefficient": T(3)}, ValueError, "loss_coefficient has shape [3], expected []"),
    ("mhc_pre", {"sinkhorn_iters": None}, TypeError, "sinkhorn_iters is a NoneType, expected a number"),
    ("moe_token_permute", {"indices": T(3, 2)}, TypeError, "indices has dtype torch.float32"),
    ("moe_token_unpermute", {"probs": T(2, 2)}, ValueError, "probs has shape [2, 2], expected [T, K] with T·K = 6"),
    ("swiglu", {"dim": 0}, ValueError, "x has size 3 along dim, expected an even one"),
    ("swiglu", {"dim": 2}, ValueError, "dim is 2"),
]
BAD_VALUES = [
    ("grouped_matmul", {"group_list": [4, 2]}, "group_list falls from 4 to 2"),
    ("grouped_matmul", {"group_list": [-1, 2]}, "group_list falls from 0 to -1"),
    ("grouped_matmul", {"group_list": [2, 7]}, "group_list covers 7 rows, expected at most 6"),
    ("grouped_matmul", {"group_list": [3, -1], "group_list_type": 1}, "group_list holds the size -1"),
    ("grouped_matmul", {"group_list": [2**63 - 1] * 2, "group_list_type": 1}, "covers 18446744073709551614 rows"),
    ("grouped_matmul", {"weight": T(4, 3), "group_type": 2}, "group_list covers 6 rows, expected at most 4"),
    ("dsa_dense_indexer_lse", {"query_lengths": [6]}, "query_lengths covers 6 rows, expected at most 5"),
    (KL, {"key_lengths": [-1]}, "key_lengths falls from 0 to -1"),
    (KL, {"key_lengths": [-1], "indexer_lse": None}, "key_lengths falls from 0 to -1"),
    ("moe_token_unpermute", {"sorted_indices": torch.arange(1, 7)}, "expected a permutation of range(6)"),
    ("moe_token_unpermute", {"sorted_indices": torch.zeros(6).int()}, "expected a permutation of range(6)"),
]


def complaint(op, arguments, error, backend="auto"):
    with hmops.backend(backend), pytest.raises(error, match=f"^{op}: ") as raised:
        getattr(hmops, op)(**arguments)
    return str(raised.value)


@pytest.mark.parametrize(("op", "changes", "error", "text"), BAD_ARGUMENTS)
def test_bad_arguments(op, changes, error, text):
    arguments = VALID[op] | changes
    on_meta = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), arguments)
    messages = {complaint(op, arguments, error, backend) for backend in ("reference", "cpu", "triton", "cann")}
    assert messages == {complaint(op, on_meta, error)}
    assert text in messages.pop()


@pytest.mark.parametrize(("op", "changes", "text"), BAD_VALUES)
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_bad_values_even_after_a_good_call_of_the_same_shapes(op, changes, text, backend):
    with hmops.backend(backend):
        getattr(hmops, op)(**VALID[op])
    assert text in complaint(op, VALID[op] | changes, ValueError, backend)


def test_mixed_devices():
    message = complaint("mega_gate", VALID["mega_gate"] | {"weight": T(4, 8, device="meta")}, ValueError)
    assert re.search("weight is on meta, expected cpu", message)


def test_vmap_does_not_lend_its_axis_to_a_sample():
    with pytest.raises(ValueError, match="sinkhorn: h_res has 1 axes, expected at least 2"):
        torch.vmap(hmops.sinkhorn)(T(4, 4))


@pytest.mark.parametrize("index", [-2, 2])
def test_an_expert_that_does_not_exist(index):
    indices = torch.tensor([[index]])
    with pytest.raises(ValueError, match="moe_experts: expert_indices is out of range"):
        hmops.moe_experts(T(1, 4), indices, T(1, 1), T(2, 4, 6), T(2, 3, 4))
    with pytest.raises(ValueError, match="update_bias: expert_indices is out of range"):
        hmops.nn.MegaGate(hidden_size=4, num_experts=2, top_k=1, vision_enabled=True).update_bias(indices)


@pytest.mark.parametrize(("position", "row"), [(0, -1), (0, 1), (299, 0), (299, 300)])
def test_a_long_list_of_rows_that_is_no_permutation(position, row):
    rows = torch.arange(300)
    hmops.moe_token_unpermute(T(300, 1), rows)
    rows[position] = row
    with pytest.raises(ValueError, match=r"expected a permutation of range\(300\)"):
        hmops.moe_token_unpermute(T(300, 1), rows)
