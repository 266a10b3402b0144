# Runs the backend suite on the CPU, on the kernels as Huawei's compiler has rewritten them, and then every op in
# triton-ascend's own interpreter. QUICK=1 keeps to the tests that run in bfloat16 by name, which reach every kernel,
# and to those of NaN, which a compiler's rewrites can lose.
QUICK_LOWERED := test_lowered or triton-lowered-bfloat16 or (triton-lowered and nan)
LOWERED_TESTS := test_triton_ascend or $(if $(QUICK),$(QUICK_LOWERED),triton-lowered)
INTERPRETED_TESTS := triton-interpreter$(if $(QUICK),-float32) and agrees_with_float64
# triton-ascend's interpreter fails on NumPy 2.4.
OLDER_NUMPY := build/numpy-for-triton-ascend
# Our torch and pytest, with triton-ascend in front of triton.
WITH_TRITON_ASCEND = PYTHONPATH=$(abspath $(OLDER_NUMPY)):$$(echo $(abspath $(ASCEND_VENV))/lib/*/site-packages) \
	TRITON_CACHE_DIR=$(abspath build/triton) TRITON_DISABLE_LINE_INFO=1
SUITE = $(BIN)/python -m pytest -q --numprocesses=$(JOBS) --dist=worksteal tests/backends

.PHONY: test-lowered

test-lowered: $(ASCEND_VENV)/.installed $(VENV)/.dev $(OLDER_NUMPY)/.installed
	@command -v mlir-translate-19 >/dev/null && command -v llc-19 >/dev/null || \
	  { echo "make test-lowered needs mlir-translate-19 and llc-19: on Debian, install mlir-19-tools and llvm-19"; exit 1; }
	$(WITH_TRITON_ASCEND) TRITON_INTERPRET=0 HMOPS_TEST_LOWERED=1 HMOPS_TEST_ALL=$(if $(QUICK),0,1) \
	  $(SUITE) tests/kernels/triton/lowered tests/kernels/triton/test_launches.py -k "$(LOWERED_TESTS)"
	$(WITH_TRITON_ASCEND) TRITON_INTERPRET=1 $(SUITE) tests/kernels/triton/test_interpreter.py \
	  -k "test_interpreter or ($(INTERPRETED_TESTS))"

$(OLDER_NUMPY)/.installed: | $(VENV)/.torch
	$(PIP) --upgrade --target $(@D) 'numpy<2.4'
	touch $@
