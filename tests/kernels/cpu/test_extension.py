"""Loading, and the binding."""

import importlib.util
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import hmops
from hmops.kernels import cpu
from hmops.kernels.cpu import extension
from hmops.kernels.cpu.extension import native
from tests.kernels.cpu.products import threads

CPU = torch.device("cpu")


@pytest.fixture
def reloading(monkeypatch):
    """The next question loads the kernels anew, and so does the first after the test."""

    def forget():
        extension.load.cache_clear()
        extension.supported_isas.cache_clear()

    forget()
    yield monkeypatch
    monkeypatch.undo()
    forget()
    extension.load()


def test_every_primitive_has_a_kernel():
    """A tangent may run on its rule."""
    built_in = [primitive for primitive in hmops.core.primitive.registry.values() if primitive.is_built_in]
    assert {p.name for p in built_in if not p.is_tangent} <= set(cpu.kernels()) <= {p.name for p in built_in}


def test_the_widest_instruction_set_is_the_default(reloading):
    reloading.delenv("HMOPS_CPU_ISA", raising=False)
    expected = {"AVX2": "avx2", "AVX512": "avx512"}.get(torch.backends.cpu.get_cpu_capability())
    assert cpu.current_isa().removesuffix("bf16") == (expected or cpu.supported_isas()[0])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_bfloat16_products_are_found_and_are_the_default_on_amd():
    info = Path("/proc/cpuinfo").read_text()
    assert ("avx512bf16" in cpu.supported_isas()) == ("avx512_bf16" in info)
    assert (cpu.supported_isas()[0] == "avx512bf16") == ("avx512_bf16" in info and "AuthenticAMD" in info)


@pytest.mark.parametrize("isa", cpu.supported_isas())
def test_the_environment_can_choose_an_instruction_set(reloading, isa):
    reloading.setenv("HMOPS_CPU_ISA", isa)
    assert cpu.current_isa() == isa
    assert native.swiglu is importlib.import_module(f"hmops.kernels.cpu._{isa}").swiglu


def test_an_instruction_set_that_the_machine_lacks_is_refused(reloading):
    reloading.setenv("HMOPS_CPU_ISA", "mmx")
    assert cpu.unavailable(CPU) == f"cannot use HMOPS_CPU_ISA=mmx: this machine has {', '.join(cpu.supported_isas())}"
    assert cpu.current_isa() is None


def test_a_missing_build_says_how_to_make_one(reloading):
    reloading.setattr(extension, "_is_built", lambda name: False)
    assert cpu.unavailable(CPU).startswith("is not compiled")
    assert cpu.supported_isas() == ()


def test_other_devices_are_declined():
    assert cpu.unavailable(torch.device("meta")) == "runs on cpu tensors, not meta"


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(1, 2, device="meta"), "on the cpu"),
        (torch.ones(1, 2).double(), "dtype"),
        (torch.ones([1] * 6), "axes"),
    ],
)
def test_the_binding_refuses_tensors_that_it_cannot_read(x, message):
    assert extension.load() is None
    with pytest.raises(ValueError, match=message):
        native.swiglu(x, None, torch.empty(1, 1))


def test_a_freed_storage_is_not_read():
    x = torch.ones(2, 8)
    x.untyped_storage().resize_(0)  # as FSDP does to a parameter between its uses
    with hmops.backend("cpu"), pytest.raises(ValueError, match="storage"):
        hmops.swiglu(x)


def test_scratch_that_cannot_be_had_is_a_memory_error():
    """The op refuses so many iterations, so the kernel is called directly."""
    x = torch.ones(1, 2, 2)
    assert extension.load() is None
    with pytest.raises(MemoryError):
        extension.native.sinkhorn_backward(x, x, 2**62, 1e-6, torch.empty_like(x))


def test_python_threads_can_call_at_once():
    batches = list(torch.randn(4, 512, 4, 4))
    barrier = threading.Barrier(len(batches))

    def run(logits):
        barrier.wait()
        with hmops.backend("cpu"):
            return hmops.sinkhorn(logits)

    with threads(2), ThreadPoolExecutor(len(batches)) as pool:
        results = list(pool.map(run, batches))
    assert torch.equal(torch.cat(results), hmops.sinkhorn(torch.cat(batches)))


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="lists threads as Linux does")
def test_kernels_run_on_the_threads_that_torch_keeps():
    logits = torch.randn(8192, 4, 4)
    with threads(3), hmops.backend("cpu"):
        logits.exp()
        before = set(os.listdir("/proc/self/task"))
        hmops.sinkhorn(logits)
        assert set(os.listdir("/proc/self/task")) <= before
