# Compile every Triton kernel, with no accelerator. ONLY is a regular expression to find in "module.kernel case dtype".
# QUICK=1 compiles only the first case that reaches each kernel, for one Ascend chip, or for sm_90 with one triton.
ASCEND_VENV ?= .venv-ascend
ASCEND_CHIPS ?= Ascend910B2 $(if $(QUICK),,Ascend910_9391)
CUDA_CHIPS ?= $(if $(QUICK),sm_90,sm_80 sm_90 sm_100)
# What torch 2.9 to 2.14 bring, at the last patch of each.
TRITONS ?= $(if $(QUICK),3.7.1,3.5.1 3.6.0 3.7.1 3.8.0)
COMPILE_KERNELS = $(BIN)/python -m tests.kernels.triton.compilation --jobs=$(JOBS)
CHOSEN = --only='$(ONLY)' $(if $(QUICK),--quick)
export ASCEND_VENV

.PHONY: ascend cuda traffic

ascend: $(ASCEND_VENV)/.installed $(VENV)/.dev
	$(BIN)/python -m pytest -q tests/kernels/triton/compilation -k 'not cuda'
	$(COMPILE_KERNELS) $(CHOSEN) $(ASCEND_CHIPS)

# The fused kernels leave no register to spare, so QUICK=1 also takes every model's to the oldest triton on every chip.
cuda: $(VENV)/.dev $(TRITONS:%=build/triton-%/.installed) $(if $(QUICK),build/triton-3.5.1/.installed)
	$(BIN)/python -m pytest -q tests/kernels/triton/compilation -k cuda
	$(COMPILE_KERNELS) $(CHOSEN) $(TRITONS:%=--triton=build/triton-%) $(CUDA_CHIPS)
	$(if $(QUICK),$(COMPILE_KERNELS) --only='^fused.*-v[34].* bfloat16' --triton=build/triton-3.5.1 sm_80 sm_90 sm_100)

# Counts launches and bytes at model sizes, and fails if one has risen. WRITE=1 records the new counts.
traffic: $(VENV)/.dev
	$(BIN)/python -m tests.kernels.triton.traffic --only='$(ONLY)' $(if $(WRITE),--write)

build/triton-%/.installed: | $(VENV)/.torch
	$(PIP) --no-deps --no-compile --upgrade --target $(@D) triton==$*
	touch $@

# triton-ascend and triton both install a module named triton. The first needs pybind11 without saying so.
$(ASCEND_VENV)/.installed:
	$(PYTHON) -m venv $(ASCEND_VENV)
	$(ASCEND_VENV)/bin/python -m pip install --quiet triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11
	touch $@
