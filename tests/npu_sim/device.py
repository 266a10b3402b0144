"""A device "npu" in Python. Its tensors are plain Tensors, with real strides and aliasing, that live in host memory.

Importing this takes torch's one spare device type for the rest of the process.
"""

from contextlib import nullcontext
from functools import partial
from types import ModuleType, SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.npu_sim import audit

module = ModuleType("torch.npu")
vars(module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    _is_in_bad_fork=lambda: False,
    current_device=lambda: 0,
    device_count=lambda: 1,
    device=nullcontext,
    synchronize=lambda *_: audit.note_sync("synchronize"),
    manual_seed_all=lambda seed: None,
    get_rng_state=lambda *_: torch.get_rng_state(),
    set_rng_state=lambda state, *_: torch.set_rng_state(state),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    get_device_properties=lambda *_: SimpleNamespace(vector_core_num=4),
)
_setup_privateuseone_for_python_backend("npu", module)

aten = torch.ops.aten
NPU, CPU = torch.device("npu", 0), torch.device("cpu")
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_HEADER_ONLY = {"as_strided", "view", "_reshape_alias", "unfold", "set_", "is_set_to"}
_TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
_READ_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def _map(function, value):
    """Several times quicker than pytree's, and this runs thrice for every op."""
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(_map(function, item) for item in value)
    return function(value)


def _host_view(tensor):
    memory = getattr(tensor.untyped_storage(), "memory", None)
    memory = torch.UntypedStorage() if memory is None else memory
    return torch.empty(0, dtype=tensor.dtype, device=CPU).set_(
        memory, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _device_view(tensor, header=None):
    memory = tensor.untyped_storage()
    storage = None if header is None else header.untyped_storage()
    if getattr(storage, "memory", None) is not memory or storage.nbytes() != memory.nbytes():
        storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), NPU, memory.nbytes())
        storage.memory = memory  # which also keeps it alive
    header = torch._C._acc.create_empty_tensor((0,), tensor.dtype) if header is None else header
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNELS, header, storage, *layout)
    return header


def _on_host(function, args, kwargs):
    """Calls it on host views of the device's tensors, and puts its results on the device."""
    originals = {}

    def down(value):
        if isinstance(value, torch.Tensor):
            view = value if value.is_cpu else _host_view(value)
            originals[id(view)] = view, value
            return view
        return CPU if isinstance(value, torch.device) else value

    def up(value):
        if not isinstance(value, torch.Tensor):
            return value
        return originals[id(value)][1] if id(value) in originals else _device_view(value)

    results = function(*_map(down, args), **_map(down, kwargs))
    for view, tensor in originals.values():
        if view.shape != tensor.shape or view.stride() != tensor.stride():  # an `out` was resized
            _device_view(view, tensor)
    return _map(up, results)


def _tensors(*values):
    found = []
    _map(lambda value: isinstance(value, torch.Tensor) and found.append(value), values)
    return found


def as_kernel(name, function):
    """A function of CPU tensors, as one that takes and gives only the device's."""

    def kernel(*args, **kwargs):
        if any(tensor.is_cpu for tensor in _tensors(args, kwargs)):
            raise RuntimeError(f"{name} got a tensor on the host")
        return _on_host(function, args, kwargs)

    return kernel


def _run(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    if name in _HEADER_ONLY:
        return op.redispatch(_CPU_KERNELS, *args, **kwargs)
    if name == "_efficientzerotensor":  # forward mode's zeros, which have no memory to show to the device
        return aten.zeros(*args, **kwargs)
    tensors = _tensors(args, kwargs)
    if name == "copy_":
        target, source, *non_blocking = args
        waits = target.is_cpu or (source.is_cpu and not (any(non_blocking) and source.is_pinned()))
        if waits and target.numel():  # torch_npu returns at once from a copy of nothing
            audit.note_sync("a download" if target.is_cpu else "an upload")
        return _on_host(op, args, kwargs)
    if any(tensor.is_cpu and tensor.ndim for tensor in tensors):
        if name not in _TAKE_HOST_INDICES:
            raise RuntimeError(f"{op}: expected all tensors to be on the same device, but found npu:0 and cpu")
        audit.note_sync("an upload")
    if name in _TAKE_HOST_INDICES:
        if any(index is not None and index.dtype == torch.bool for index in args[1]):
            audit.note_sync("indexing by a mask")
    elif _READ_VALUES.intersection(op.tags):
        audit.note_sync(name)
    results = _on_host(op, args, kwargs)
    audit.note_op(op, tensors, _tensors(results))
    return results


def _pin_memory(tensor):
    pinned = tensor.clone()
    pinned.untyped_storage().pinned = True
    return pinned


_any_op, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_any_op.fallback(_run, "PrivateUse1")
_any_op.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")  # so torch's own ops are not cast
for _name in audit.implemented_ops() - {"_to_copy"}:  # which leaves every transfer to copy_
    # Take whole what torch_npu takes whole, and not in the pieces that torch would cut it into.
    _packet, _, _overload = _name.partition(".")
    _op = getattr(getattr(aten, _packet, None), _overload or "default", None)
    if _op is not None and not _op.is_view and not _op.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
        _aten.impl(_name, partial(_run, _op), "PrivateUse1", allow_override=True)

# A device written in Python cannot bring an allocator of pinned memory.
torch.Tensor.pin_memory = _pin_memory
torch.Tensor.is_pinned = lambda tensor: hasattr(tensor.untyped_storage(), "pinned")
