# Compile every Triton kernel, with no accelerator. ONLY is a regular expression to find in "module.kernel case dtype".
# QUICK=1 compiles only the first case that reaches each kernel, for one Ascend chip.
ASCEND_VENV ?= .venv-ascend
ASCEND_CHIPS ?= Ascend910B2 $(if $(QUICK),,Ascend910_9391)
CUDA_CHIPS ?= sm_90
COMPILE_KERNELS = $(BIN)/python -m tests.kernels.triton.compilation --jobs=$(JOBS) --only='$(ONLY)' $(if $(QUICK),--quick)
export ASCEND_VENV

.PHONY: ascend cuda

ascend: $(ASCEND_VENV)/.installed $(VENV)/.dev
	$(BIN)/python -m pytest -q tests/kernels/triton/compilation -k 'not cuda'
	$(COMPILE_KERNELS) $(ASCEND_CHIPS)

cuda: $(VENV)/.dev
	$(BIN)/python -m pytest -q tests/kernels/triton/compilation -k cuda
	$(COMPILE_KERNELS) $(CUDA_CHIPS)

# triton-ascend and triton both install a module named triton. The first needs pybind11 without saying so.
$(ASCEND_VENV)/.installed:
	$(PYTHON) -m venv $(ASCEND_VENV)
	$(ASCEND_VENV)/bin/python -m pip install --quiet triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11
	touch $@
