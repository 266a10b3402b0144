# The property tests at length, on fresh random examples. `make test` runs the same ones seeded and briefly.
EXAMPLES ?= 2000
KERNEL_PROPERTIES := -q tests/testing/test_properties.py::test_kernels tests/testing/test_direct_calls.py

.PHONY: test-long test-long-rules test-long-kernels test-long-sanitized

test-long: test-long-rules test-long-kernels test-long-sanitized
test-long-rules test-long-kernels test-long-sanitized: export HMOPS_TEST_EXAMPLES = $(EXAMPLES)

# Derivatives, transforms, laws and the fallback, which do not depend on the instruction set.
test-long-rules: build $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses=$(JOBS) -q tests/testing/test_properties.py tests/testing/test_laws.py \
	  -k "not test_kernels"

# On every instruction set that the machine has, or on HMOPS_CPU_ISA alone.
test-long-kernels: build $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses=$(JOBS) $(KERNEL_PROPERTIES)

test-long-sanitized:
	$(MAKE) sanitize PYTEST_ARGS="$(KERNEL_PROPERTIES)"
