"""From a launch to a function for this CPU, by way of Huawei's compiler.

triton-ascend's front end makes linalg. bishengir then legalises bfloat16, and decomposes and normalises the ops, in its
HFusion dialect. We take the code just before it becomes HIVM, which is the chip's own, and lower that with LLVM.
"""

import ctypes
import functools
import hashlib
import importlib.metadata
import inspect
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import ascendnpuir

from tests.kernels.triton.compilation import worker
from tests.kernels.triton.compilation.check import ROOT

CHIP = "Ascend910B2"
CACHE = ROOT / "build" / "lowered"
RUNTIME = Path(__file__).with_name("runtime.c")
VENDOR_TOOLS = Path(ascendnpuir.__file__).parent / "bin"
TO_LLVM = """
    execution-engine-convert-hfusion-to-upstream execution-engine-convert-hivm-to-upstream annotation-lowering
    decompose-tensor-concat convert-elementwise-to-linalg empty-tensor-to-alloc-tensor
    one-shot-bufferize=allow-return-allocs-from-loops convert-bufferization-to-memref convert-linalg-to-loops
    expand-strided-metadata lower-affine convert-scf-to-cf arith-expand=include-bf16 convert-math-to-llvm
    finalize-memref-to-llvm=use-generic-functions convert-func-to-llvm convert-cf-to-llvm convert-index-to-llvm
    convert-arith-to-llvm reconcile-unrealized-casts
""".split()  # noqa: SIM905
# The vendor's lowering for the CPU has no atomics, and its vnot returns a mask unchanged. One thread needs no barrier.
FOR_THE_CPU = {
    r"hfusion.atomic_rmw ins\((%\S+) : (.*?)\) outs\((%\S+) : (.*?)\) atomic_kind = <add>.*": (
        r"linalg.add ins(\1, \3 : \2, \4) outs(\3 : \4)"
    ),
    r"%(\w+) = hfusion.elemwise_unary {fun = #hfusion.unary_fn<vnot>} ins\((%\S+) : (tensor<\w+>)\).*": (
        r"%ones\1 = arith.constant dense<-1> : \3\n%\1 = arith.xori \2, %ones\1 : \3"
    ),
    r"(gpu|hfusion).barrier\b.*": "",
}
_loaded = {}


def _tool(*command, text=None):
    run = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if run.returncode:
        raise RuntimeError(f"{Path(command[0]).name} ended with status {run.returncode}: {run.stderr[:2000]}")
    return run.stdout


def front_end(kernel, launch, tries=3):
    """Its tool crashes now and then on input that it otherwise takes."""
    try:
        return worker.to_linalg(kernel, launch, CHIP)
    except subprocess.CalledProcessError as error:
        if error.returncode > 0 or tries == 1:
            raise
        return front_end(kernel, launch, tries - 1)


def _rewritten(linalg, options, folder):
    """The compiler has no flag to stop at this stage, so we stop it once it has printed the code."""
    (folder / "k.mlir").write_text(linalg)
    flags = [f"--enable-{part}-compile=true" for part in ("triton-kernel", "hfusion", "hivm")]  # the rest act later
    flags += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += [f"--target={CHIP}", "--mlir-disable-threading", "--mlir-print-ir-before=convert-hfusion-to-hivm"]
    command, log = [VENDOR_TOOLS / "bishengir-compile", "k.mlir", *flags, "-o", "k"], ""
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True, preexec_fn=worker.limit_time) as run:
        for line in run.stderr:
            log += line
            if line == "}\n" and "IR Dump Before" in log:
                run.kill()
                return log.partition("IR Dump Before")[2].partition("\n")[2]
    raise RuntimeError(f"bishengir-compile ended with status {run.returncode}: {log[:2000]}")


def _link(hfusion, library):
    for pattern, replacement in FOR_THE_CPU.items():
        hfusion = re.sub(pattern, replacement, hfusion)
    code = _tool(VENDOR_TOOLS / "bishengir-opt", *(f"--{name}" for name in TO_LLVM), text=hfusion)
    # The vendor's attributes, on the module, the function and its parameters, mean nothing to LLVM.
    code = re.sub(r"(?m)^module attributes .*", "module {", code)
    code = re.sub(r"(llvm.func @\w+\(%.*?\)) attributes .*", lambda head: re.sub(r" {.*?}", "", head[1]) + " {", code)
    code = _tool("mlir-translate-19", "--mlir-to-llvmir", "--allow-unregistered-dialect", text=code)
    _tool("llc-19", "-O0", "-relocation-model=pic", "-filetype=obj", "-o", library.with_suffix(".o"), text=code)
    _tool(os.environ.get("CC", "cc"), "-shared", library.with_suffix(".o"), "-lm", "-o", library)


@functools.cache
def _recipe():
    versions = [importlib.metadata.version(package) for package in ("triton-ascend", "ascendnpu-ir")]
    return versions, Path(__file__).read_text(), inspect.getsource(worker.to_linalg)


def _cached(name, inputs, make):
    """The file that `make` writes from `inputs`. It appears whole, since several processes share the cache."""
    path = CACHE / f"{name}-{hashlib.sha256(repr((inputs, _recipe())).encode()).hexdigest()[:20]}"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            make(draft := Path(folder) / "draft")
            draft.replace(path)
    return path


@functools.cache
def runtime():
    def make(library):
        _tool(os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC", RUNTIME, "-o", library)

    return ctypes.CDLL(_cached("runtime", RUNTIME.read_text(), make), ctypes.RTLD_GLOBAL)


def function_for(kernel, description):
    """`description` is a launch, as the compile check records it."""
    key, name, launch = (kernel.cache_key, description), kernel.__name__, json.loads(description)
    if key not in _loaded:
        linalg = _cached(f"{name}-linalg", key, lambda draft: draft.write_text(front_end(kernel, launch))).read_text()
        inputs = linalg, launch["options"]
        library = _cached(name, inputs, lambda draft: _link(_rewritten(*inputs, draft.parent), draft))
        runtime()
        _loaded[key] = getattr(ctypes.CDLL(library), name)
    return _loaded[key]
