# Ascend's path on a simulated NPU; docs/reference/backends.md says what that shows. EVERY=N runs one in N of the backend and
# transform tests, and all of the simulation's own. QUICK=1 stands for EVERY=7.
EVERY ?= $(if $(QUICK),7,1)

.PHONY: demo-npu-sim step-npu-sim test-npu-sim

demo-npu-sim: build torch-npu-wheel $(VENV)/.dev
	$(BIN)/python -m tests.npu_sim.demo

step-npu-sim: build torch-npu-wheel $(VENV)/.dev
	echo deepseek_v4 deepseek_v32 | OMP_NUM_THREADS=1 xargs -n 1 -P $(JOBS) \
	  $(BIN)/python -m tests.npu_sim.step --steps=$(if $(QUICK),1,2)

test-npu-sim: build torch-npu-wheel $(VENV)/.dev
	HMOPS_TEST_ALL=1 $(BIN)/python -m pytest -p tests.npu_sim.plugin --every=$(EVERY) --numprocesses=$(JOBS) --dist=worksteal -q \
	  tests/npu_sim tests/backends tests/transforms
