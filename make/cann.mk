# Tests read torch_npu's op schemas and shape functions out of its wheel. It is never installed, since without CANN
# it breaks `import torch`; so one platform's wheel serves them all. Without it those tests skip, except in CI.
TORCH_NPU_VERSION := 2.13.0
TORCH_NPU_STAMP := build/torch_npu/$(TORCH_NPU_VERSION)

.PHONY: torch-npu-wheel

test torch-npu-wheel: $(TORCH_NPU_STAMP)

$(TORCH_NPU_STAMP): | $(VENV)/.torch
	rm -rf $(@D)
	-$(BIN)/python -m pip download --quiet --no-deps --dest $(@D) \
		--platform manylinux_2_28_x86_64 --python-version 3.11 torch-npu==$(TORCH_NPU_VERSION) && touch $@
