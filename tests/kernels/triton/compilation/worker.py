"""Compiles recorded launches for one chip. It runs as a script, since the chip's environment need not have torch.

Usage: worker.py CHIP JOBS CACHE. Each line of the input is a launch, and each line of the output is its report.
"""

import hashlib
import importlib
import importlib.metadata
import inspect
import json
import math
import os
import re
import resource
import subprocess
import sys
import tempfile
import types
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend

SCRIPT = Path(__file__).resolve()
# The flags that triton-ascend passes.
A2_FEATURES = ["auto-multi-buffer", "auto-bind-sub-block", "hfusion-compile", "hivm-compile", "triton-kernel-compile"]


def load_kernel(name):
    """From the library's device code, or else from this folder, without importing the packages around them."""
    package = sys.modules.setdefault("device", types.ModuleType("device"))
    package.__path__ = [str(SCRIPT.parents[4] / "kernels" / "triton" / "device"), str(SCRIPT.parent)]
    module, function = name.split(".")
    return getattr(importlib.import_module(f"device.{module}"), function)


def to_linalg(kernel, launch, chip):
    from triton.backends.ascend.compiler import _parse_linalg_metadata
    from triton.backends.compiler import AttrsDescriptor

    target = GPUTarget("npu", chip, 0)
    backend = make_backend(target)
    options = backend.parse_options(launch["options"])
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    hints = AttrsDescriptor.from_hints({kernel.arg_names.index(name): 16 for name in launch["aligned"]})
    source = ASTSource(kernel, launch["signature"], launch["constants"], hints)
    module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
    stages, metadata = {}, {"target": target, **options.__dict__}
    backend.add_stages(stages, options)
    return _parse_linalg_metadata(stages["ttadapter"](stages["ttir"](module, metadata), metadata), metadata)[0]


def scalar_accesses(hivm):
    """All scalar loads, and the loads and stores that step through a tile: by a subscript that is not a constant.

    An innermost loop may read one index for each whole row that it moves.
    """
    for loop in re.finditer(r"^( +)scf\.for .*\n(?:\1 (?!.*scf\.for).*\n)*\1}", hivm, re.MULTILINE):
        if re.search(r"reinterpret_cast .* sizes: \[1, (?!1\]).*<gm>", loop[0]):
            hivm = hivm.replace(loop[0], re.sub(r"\[%\w+\] {DiscreteMemAccess.*?}", "[%c0]", loop[0]))
    accesses = re.findall(r"memref\.(load|store) [^\[\n]*\[([^\]]*)\].*? : memref<((?:[\d?]+x)*)", hivm)
    stepping = [at for _, at, shape in accesses if shape.replace("1x", "") and re.search(r"%(?!c\d)", at)]
    return sum(kind == "load" for kind, *_ in accesses), len(stepping)


def doubled_atomics(hivm):
    """Both vector cores run all of a mixed kernel. Most stores are kept to the first, but not gathered rows."""
    vector_half = hivm.partition("_mix_aiv(")[2]
    if first_core := re.search(r"get_sub_block_idx.*\n.*\n *(%\w+) = arith.cmpi eq", vector_half):
        vector_half = re.sub(rf"(?m)^( +)scf.if {first_core[1]} {{\n(?:\1 .*\n)*", "", vector_half)
    return len(re.findall(r"call @store_ubuf_to_gm\w+\(.*, %c1_i32\)", vector_half))


def limit_time():
    """Processor time, so that a compiler in an endless loop is stopped and one on a busy machine is not."""
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


def plan_memory(linalg, chip, options):
    import ascendnpuir

    compiler = Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile"
    flags = [f"--enable-{feature}=true" for feature in A2_FEATURES]
    flags += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += [f"--target={chip}", "--mlir-disable-threading", "--enable-memory-display", "--save-temps=t"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "k.mlir").write_text(linalg)
        command = [compiler, "k.mlir", *flags, "-o", "k"]
        environment = os.environ | {"MALLOC_PERTURB_": "165"}  # so that a read of freed memory tends to show
        run = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, preexec_fn=limit_time, check=False
        )
        log, hivm = run.stdout + run.stderr, folder / "t" / "module.hivm.opt.mlir"
        # The exit code says nothing: the last step needs CANN's hivmc, and always fails without it.
        errors = [error for error in re.findall(r"error: (.*)", log) if "External hivmc" not in error]
        if errors or not hivm.exists():
            return {"error": "; ".join(dict.fromkeys(errors)) or f"the compiler ended with status {run.returncode}"}
        peak = {}
        for plan in folder.glob("memory_info*.json"):
            for record in json.loads(plan.read_text())["Record"]:
                for buffer in record["memory_info_array"]:  # offsets are in bytes, and the extent in bits
                    space = re.search(r"address_space<(\w+)>", buffer["buffer"]).group(1)
                    peak[space] = max(peak.get(space, 0), max(buffer["offset"]) + buffer["extent"] // 8)
        loads, loops = scalar_accesses(hivm.read_text())
        slow = len(re.findall(r"linalg\.matmul .*ins\(.*xf32>\) outs", linalg))
        counts = {"retries": log.count("[NOTE]"), "scalar_loads": loads, "scalar_loops": loops, "slow_products": slow}
        return {"peak": peak, "doubled_atomics": doubled_atomics(hivm.read_text()), **counts}


def compile_for_ascend(kernel, launch, chip, cache):
    linalg = to_linalg(kernel, launch, chip)
    inputs = (
        linalg,
        chip,
        launch["options"],
        importlib.metadata.version("ascendnpu-ir"),
        inspect.getsource(plan_memory),
        inspect.getsource(scalar_accesses),
        inspect.getsource(doubled_atomics),
    )
    entry = cache / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()}.json"
    if entry.exists():
        return json.loads(entry.read_text())
    report = plan_memory(linalg, chip, launch["options"])
    if "error" in report:
        return report
    with tempfile.NamedTemporaryFile("w", dir=cache, delete=False) as draft:
        json.dump(report, draft)
    Path(draft.name).replace(entry)
    return report


def scalar_products(stages):
    """The products that got no tensor-core instruction. Each is judged alone, since a kernel may have both kinds."""
    products = re.findall(r"= (?:tt\.dot|ttng\.warp_group_dot) .*-> tensor<.*, #(\w+)>", stages["ttgir"])
    has_instruction = re.search(r"\b(mma\.sync|wgmma\.mma_async)\b", stages["ptx"])
    return sum(not (has_instruction and layout.startswith("mma")) for layout in products)


def largest_without_wgmma(ttgir):
    """Rows × columns × depth. What Hopper runs as wgmma is no longer a tt.dot."""
    shapes = re.findall(r"= tt\.dot .* : tensor<(\d+)x(\d+)xb?f16.* \* tensor<\d+x(\d+)x", ttgir)
    return max((math.prod(map(int, shape)) for shape in shapes), default=0)


def compile_for_cuda(kernel, launch, chip):
    """All the way to a binary, with the ptxas in triton's wheel. Triton keeps its own cache."""
    signature = {name: launch["signature"].get(name, "constexpr") for name in kernel.arg_names}
    hints = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in launch["aligned"]}
    target = GPUTarget("cuda", int(chip.removeprefix("sm_")), 32)
    compiled = triton.compile(ASTSource(kernel, signature, launch["constants"], hints), target, launch["options"])
    if ".tf32" in compiled.asm["ptx"]:
        return {"error": "rounds to TF32"}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    registers, spilled = (int(re.search(rf"{name}:(\d+)", usage).group(1)) for name in ("REG", "STACK"))
    peak = {"shared": compiled.metadata.shared, "registers": registers}
    report = {"peak": peak, "spilled": spilled, "slow_products": scalar_products(compiled.asm)}
    if chip == "sm_90":
        report["without_wgmma"] = largest_without_wgmma(compiled.asm["ttgir"])
    if columns := getattr(compiled.metadata, "tmem_size", 0):
        peak["tensor_memory"] = columns
    return report


def attempt(launch, chip, cache):
    kernel = load_kernel(launch["kernel"])
    try:
        if chip.startswith("sm_"):
            return compile_for_cuda(kernel, launch, chip)
        return compile_for_ascend(kernel, launch, chip, cache)
    except subprocess.CalledProcessError as error:
        return {"error": f"{error.cmd[0]} ended with status {error.returncode}: {(error.stderr or b'').decode()[:600]}"}
    except (triton.TritonError, RuntimeError) as error:
        while error.__cause__ is not None:
            error = error.__cause__
        return {"error": str(error)[-600:]}


def report_on(line, chip, cache):
    """The Ascend tools crash now and then on input that they otherwise take, so a crash is counted and tried again."""
    for crashes in range(3):
        report = attempt(json.loads(line), chip, cache)
        if not re.search(r"ended with status -(6|11)\b", report.get("error", "")):
            return report | {"crashes": crashes}
    return report


if __name__ == "__main__":
    chip, jobs, cache = sys.argv[1:]
    with ProcessPoolExecutor(int(jobs)) as pool:
        for report in pool.map(partial(report_on, chip=chip, cache=Path(cache)), sys.stdin.readlines()):
            print(json.dumps(report), flush=True)
