# Context, expert and tensor parallelism on two, three and four gloo ranks, and the torchrun example.
.PHONY: test-parallel

test-parallel: build $(VENV)/.dev
	HMOPS_TEST_PARALLEL=1 $(BIN)/python -m pytest -q tests/parallel
