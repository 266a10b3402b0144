# What a release must pass beyond `make test`.
TORCH_VERSIONS ?= 2.9.1 2.10.0 2.14.1

.PHONY: install-test test-torch-versions

install-test: $(VENV)/.dev
	PYTHON=$(BIN)/python bash .ci/install-test

# One binary of the kernels serves every torch, so each environment needs only torch and pytest.
test-torch-versions: build $(TORCH_VERSIONS:%=.venv-torch-%/.ready)
	for version in $(TORCH_VERSIONS); do \
	  .venv-torch-$$version/bin/python -m pytest --numprocesses=$(JOBS) --dist=worksteal -q \
	    tests/transforms tests/core tests/ops -k "not triton" || exit 1; \
	done

.venv-torch-%/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile torch==$* numpy pytest pytest-xdist
	touch $@
