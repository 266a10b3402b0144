"""A simulated NPU, for `make test-npu-sim` and `make demo-npu-sim`. docs/backends.md says what it shows."""
