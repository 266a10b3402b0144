# The property tests at length, on fresh random examples. `make test` runs the same ones seeded and briefly.
EXAMPLES ?= 2000
ISAS ?= $(shell $(BIN)/python -c "from hmops.kernels.cpu.extension import supported_isas; print(*supported_isas())")
KERNEL_PROPERTIES := -q tests/testing/test_properties.py::test_kernels tests/testing/test_direct_calls.py

.PHONY: test-long test-long-rules test-long-kernels test-long-sanitized

test-long: test-long-rules test-long-kernels test-long-sanitized
test-long-rules test-long-kernels test-long-sanitized: export HMOPS_TEST_EXAMPLES = $(EXAMPLES)

# Derivatives, transforms, laws and the fallback, which do not depend on the instruction set.
test-long-rules: build $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses=$(JOBS) -q tests/testing/test_properties.py tests/testing/test_laws.py \
	  -k "not test_kernels"

test-long-kernels: build $(VENV)/.dev
	isas="$(ISAS)"; test -n "$$isas" && for isa in $$isas; do \
	  echo "$$isa"; HMOPS_CPU_ISA=$$isa $(BIN)/python -m pytest --numprocesses=$(JOBS) $(KERNEL_PROPERTIES) || exit 1; \
	done

test-long-sanitized:
	$(MAKE) sanitize PYTEST_ARGS="$(KERNEL_PROPERTIES)"
