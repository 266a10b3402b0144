"""Runs the kernels on the CPU as Huawei's compiler has rewritten them. `make test-lowered` sets up what it needs."""
