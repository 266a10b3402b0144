"""Combinations that only `make test-all` runs, each beside what covers its kind in `make test`."""

import re

import torch

from hmops.kernels.cpu import current_isa
from hmops.testing._catalogue import VENDOR_SIZED

_OTHER_FORMS_OF_AN_OP = r"(mega_gate_route|mega_gate-|grouped_matmul-|mhc_head|\w+-bsnd|\w+-mla)"
_ANYWHERE = [
    # Higher orders go through the same rules whatever the backend, and the C++ backend's run of them stays.
    r"test_derivatives.py::test_(jacobians|functorch_names)\[.*reference",
    r"test_products_stay_on_a_forced_backend\[.*reference",
    # Tracers see an opaque primitive. Every record is still compiled, with dynamic shapes too, and passes opcheck.
    rf"test_compile.py::test_(forward_and_backward_with_inductor|export\w+|each_operand\w+)\[{_OTHER_FORMS_OF_AN_OP}",
    r"test_dtensor.py::test_compiled\[grouped_matmul-fp",  # the packed forms shard as the plain one does
    r"test_a_jvp_survives_compilation\[cpu-",  # its run on the reference stays
    rf"kernels/cpu/.*::test_threads\[(?!.*\b{current_isa()}\b)",  # every instruction set shares the threading
    rf"test_transposed_products\[.*{_OTHER_FORMS_OF_AN_OP}",  # whose rules are those of the first form
    r"another_backends_(residuals|backward_follows)\[.*triton-(dsa_dense|\w+-2x512-mla)",  # cpu's residuals are alike
    r"test_built_in_ops_pass\[(?!mhc_pre)",  # test_properties puts every op through the same checks
    r"test_the_step_agrees_under_inductor",  # the same step still runs under simulated graphs
    # Each whole model is still compiled in one layout, and every model still runs in one process.
    r"test_one_graph_takes_every_length\[(deepseek_v4-packed|deepseek_v32-padded)|test_compiled_with_checkpoints",
    r"npu_sim/test_patched.py::test_a_(compiled_step\[deepseek_v4|training_step\[glm5_next)",
    r"test_patched.py::test_(matches_stock|trains_its_indexers)\[(?!deepseek_v4|deepseek_v32)",
    # The two packed formats differ only in how they are read, multiplied and saved, which both still go through.
    r"test_load.py::test_(fully_shard\[V4|bfloat16\[V3|a_resumed\w+\[V3|saving_loses_nothing\[False-V4)",
]
_ON_AN_INTERPRETER = [
    # Only these transforms, and the kernels' own tests of vmap, hand a kernel anything new.
    r"^tests/transforms/(?!.*(test_backward\[|test_jvp\[|test_empty_batch|test_products_stay.*sinkhorn))",
    r"test_autocast_changes|test_same_bits_twice",  # the core turns autocast off, and an interpreter has no races
    r"test_mapped_calls_agree_with_float64\[(first|others)-\w+-(bsnd|mla)",  # the first form launches the same kernels
    r"test_agrees_with_float64.*bfloat16-dsa.*x128",  # test_tiles takes the indexer across tiles
]


def is_a_repeat(item, is_interpreted):
    if is_interpreted:
        # The vendor's sizes are there for cann's limits.
        params = item.callspec.params
        is_the_plain_check = item.originalname == "test_agrees_with_float64" and params["dtype"] == torch.bfloat16
        if (params.get("vendor") or params.get("record") in VENDOR_SIZED) and not is_the_plain_check:
            return True
    return bool(re.search("|".join(_ANYWHERE + _ON_AN_INTERPRETER * is_interpreted), item.nodeid))
