"""A simulated NPU, for `make test-npu-sim` and `make demo-npu-sim`. docs/reference/backends.md says what it shows."""
