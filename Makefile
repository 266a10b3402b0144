# Every target does its own set-up, in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
ISAS = runnable
PIP := $(BIN)/python -m pip install --quiet

.PHONY: demo test test-all lint build clean

# The demo needs only the instruction set that it will run on. The tests need all that the machine has.
demo: ISAS = fastest
demo: build
	$(BIN)/python -m hmops demo

# `make ascend` and `make cuda` run the tests that this leaves out.
test: build $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses=$(JOBS) --dist=worksteal -q --ignore=tests/kernels/triton/compilation

# Also the combinations marked `repeats`, every op under each compiled transform, and more drawn examples.
test-all: export HMOPS_TEST_ALL = 1
test-all: test

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Compiles the CPU kernels into the checkout, which `python -m hmops` and the tests then import.
build: $(VENV)/.torch
	$(BIN)/cmake -S . -B build/cpu -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE=$(BIN)/python \
	  -DHMOPS_ISAS=$(ISAS) --log-level=WARNING
	$(BIN)/cmake --build build/cpu --parallel $(JOBS)
	$(BIN)/cmake --install build/cpu --prefix .

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(PIP) --constraint requirements-dev.txt torch numpy cmake
	touch $@

$(VENV)/.dev: requirements-dev.txt | $(VENV)/.torch
	$(PIP) --requirement requirements-dev.txt
	touch $@

clean:
	rm -rf build dist kernels/cpu/*.so

include $(wildcard make/*.mk)
