import torch

from hmops.testing import check_backends
from hmops.testing._flat import FlatCall, gradients
from tests.kernels.cpu.products import threads

THREAD_COUNTS = (1, 2, 5)


def check_on_threads(op, *args, **kwargs):
    """Right on each number of threads, and the same bits on every run at one."""
    call = FlatCall(op, args, kwargs)

    def results():
        leaves = call.leaves(call.tensors)
        outputs = call(*leaves)
        return *outputs, *gradients(outputs, leaves, [output.detach() for output in outputs])

    for count in THREAD_COUNTS:
        with threads(count):
            check_backends(op, args, kwargs, backends=["cpu"], variants=False)
            torch.testing.assert_close(results(), results(), rtol=0, atol=0)
