import sys

# The simulated device takes over the process, so these tests run only under `make test-npu-sim`.
collect_ignore_glob = [] if "tests.npu_sim.plugin" in sys.modules else ["test_*.py"]
