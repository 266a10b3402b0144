# Checks of the CPU kernels that need builds of their own. Each keeps to its folder under build/.
ARM_CXX ?= aarch64-linux-gnu-g++
ARM_RUN ?= qemu-aarch64

.PHONY: neon sanitize

# Cross-compiles the kernels for Arm, then runs the vector layer's check and the backend suite on them in an emulator.
# The tests of offsets are left out, since their operands are too large to send there.
neon: build $(VENV)/.dev
	@command -v $(ARM_CXX) >/dev/null && command -v $(firstword $(ARM_RUN)) >/dev/null || \
	  { echo "make neon needs $(ARM_CXX) and $(ARM_RUN): on Debian, install g++-aarch64-linux-gnu and qemu-user"; exit 1; }
	$(BIN)/cmake -S . -B build/neon --log-level=WARNING -DCMAKE_BUILD_TYPE=Release -DHMOPS_TEST_PROGRAMS=ON \
	  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=$(ARM_CXX) \
	  -DCMAKE_EXE_LINKER_FLAGS=-static
	$(BIN)/cmake --build build/neon --parallel $(JOBS)
	$(ARM_RUN) build/neon/programs/check_vectors_neon
	HMOPS_TEST_KERNEL_SERVER="$(ARM_RUN) build/neon/programs/kernel_server_neon" \
	  $(BIN)/python -m pytest -q tests/backends -k "cpu-emulated and not test_offsets"

# Runs pytest on kernels built with AddressSanitizer and UBSan. Python itself is not, so their runtime is preloaded, and
# libstdc++ with it for the sake of exceptions. A report ends the process, so pytest must not capture it.
sanitize: PYTEST_ARGS ?= -q tests/kernels/cpu tests/backends -k cpu
sanitize: $(VENV)/.dev
	$(BIN)/cmake -S . -B build/sanitize --log-level=WARNING -DHMOPS_SANITIZE=ON -DPython_EXECUTABLE=$(BIN)/python
	$(BIN)/cmake --build build/sanitize --parallel $(JOBS)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
	  HMOPS_TEST_ALL=1 $(BIN)/python -m pytest -p tests.kernels.cpu.sanitized --capture=sys $(PYTEST_ARGS)
