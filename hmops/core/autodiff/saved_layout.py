"""How the `(outputs, saved)` of a `custom_vjp`'s forward go into a primitive's slots, and come out again."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hmops.core.signature import Rule, as_tuple
from hmops.core.torch_glue.torch_internals import making_fake_tensors, shares_storage, tree_flatten
from hmops.kernels.interface import Spec

OUTPUTS = tuple(f"y{i}" for i in range(8))
RESIDUALS = tuple(f"saved{i}" for i in range(16))


class Slot(NamedTuple):
    """A saved tensor is this argument, output or residual, viewed in this shape."""

    name: str
    shape: tuple[int, ...]


@dataclass
class Layout:
    op: str
    specs: dict[str, Spec]  # of the outputs and residuals that are in use
    leaves: list[Any]  # of `saved`: Slots and constants
    structure: Any  # of `saved`, or None if it is unknown
    read_by_backward: set[str]
    is_known_to_repeat: bool = False

    @property
    def reruns(self) -> bool:
        return self.structure is None

    @contextmanager
    def refusing_randomness(self, device: torch.device, is_compiled: bool) -> Iterator[None]:
        """Watch `fwd` once, if anything relies on its giving the same results each time."""
        if self.is_known_to_repeat or not (self.reruns or is_compiled):
            yield
            return
        before = _random_states(device)
        yield
        if not all(map(torch.equal, before, _random_states(device))):
            cause = "backward cannot run it again" if self.reruns else "compiled code cannot merge or repeat its calls"
            raise RuntimeError(
                f"{self.op}: fwd draws random numbers, so {cause}. Make them, or a seed, an argument of the op."
            )
        self.is_known_to_repeat = True

    def pack(self, args: dict[str, Any], results: Any) -> dict[str, Tensor]:
        """What `fwd` has really returned, by slot. Backward will go by this layout, so the two must agree."""
        outputs, saved = _split(results, "fwd")
        expected = sum(name in self.specs for name in OUTPUTS)
        if len(outputs) != expected:
            raise RuntimeError(
                f"{self.op}: fwd gave {len(outputs)} outputs, but shapes gave {expected}. "
                "Like fwd, it must return (outputs, saved)."
            )
        slots = dict(zip(OUTPUTS, outputs, strict=False))
        if self.reruns:
            return slots
        leaves, structure = _flatten(saved)
        if structure != self.structure:
            raise RuntimeError(f"{self.op}: fwd saved {_outline(structure)}, expected {_outline(self.structure)}")
        for position, (leaf, described) in enumerate(zip(leaves, self.leaves, strict=True)):
            if not isinstance(described, Slot):
                self._check_constant(position, leaf, described)
            elif not isinstance(leaf, Tensor):
                found = type(leaf).__name__
                raise RuntimeError(f"{self.op}: leaf {position} of saved is a {found}, expected a Tensor")
            elif described.name in RESIDUALS:
                slots[described.name] = leaf
            elif not _is_reshaped(leaf, (args | slots).get(described.name)) or leaf.shape != described.shape:
                raise RuntimeError(
                    f"{self.op}: leaf {position} of saved is not {described.name} itself, as shapes says. "
                    "Give an output, or any other tensor that is no argument, a hmops.Spec of its own."
                )
        return slots

    def _check_constant(self, position: int, found: Any, expected: Any) -> None:
        try:
            is_same = not isinstance(found, Tensor) and bool(
                found == expected or repr(found) == repr(expected) == "nan"
            )
        except RuntimeError:  # from comparing the tensors inside an object that is no pytree
            is_same = False
        if not is_same:
            raise RuntimeError(
                f"{self.op}: leaf {position} of saved is {found!r}, expected {expected!r}. A constant must follow "
                "from the shapes and options, and a tensor must lie in tuples, lists or dicts."
            )

    def unpack(self, values: dict[str, Any]) -> Any:
        return self.structure.unflatten(
            values[leaf.name].detach().contiguous().view(leaf.shape) if isinstance(leaf, Slot) else leaf
            for leaf in self.leaves
        )

    def check_saves_like(self, of_one_sample: "Layout") -> None:
        if not self.read_by_backward <= of_one_sample.read_by_backward:
            raise RuntimeError(f"{self.op}: fwd must save the same tensors for many samples as for one")


class Layouts:
    """Each call's Layout, from the user's `shapes` or else from running `fwd` on fake tensors."""

    def __init__(self, op: str, fwd: Callable[..., Any], shapes: Callable[..., Any] | None, names: Sequence[str]):
        self.op, self.fwd, self.names = op, fwd, names
        self.shapes = shapes and Rule(op, shapes, names)
        self._cached = functools.lru_cache(maxsize=1024, typed=True)(self._find)

    def of(self, specs: dict[str, Any]) -> Layout:
        args = [tuple(specs[name]) if isinstance(specs[name], list) else specs[name] for name in self.names]
        is_symbolic = any(isinstance(number, (torch.SymInt, torch.SymFloat)) for number in _numbers(args))
        return self._find(*args) if is_symbolic else self._cached(*args)

    def _find(self, *values: Any) -> Layout:
        args = {name: list(v) if type(v) is tuple else v for name, v in zip(self.names, values, strict=True)}
        if self.shapes is None:
            with making_fake_tensors(_numbers(values)):
                fakes = {name: _empty(arg) if isinstance(arg, Spec) else arg for name, arg in args.items()}
                return self._describe(fakes, self._run_on_fakes(fakes), "fwd", _is_reshaped)
        results = self.shapes(args)
        if isinstance(results, Spec):
            return Layout(self.op, {OUTPUTS[0]: _spec(results)}, [], None, set(self.names))
        return self._describe(args, results, "shapes", lambda leaf, source: leaf is source)

    def _run_on_fakes(self, fakes: dict[str, Any]) -> Any:
        try:
            return self.fwd(**fakes)
        except ValueError:  # its own complaint about the arguments
            raise
        except Exception as error:
            raise TypeError(
                f"fwd failed on fake tensors, with {type(error).__name__}: {error}\n"
                "If it needs real data, as Triton and NumPy do, give custom_vjp its `shapes`."
            ) from error

    def _describe(self, args: dict[str, Any], results: Any, source: str, is_same: Callable[[Any, Any], bool]) -> Layout:
        """`results` hold fake tensors or Specs. `is_same(leaf, tensor)` tells whether a saved leaf is that tensor."""
        outputs, saved = _split(results, source)
        known = args | dict(zip(OUTPUTS, outputs, strict=False))
        specs = {name: _spec(output) for name, output in zip(OUTPUTS, outputs, strict=False)}
        leaves, structure = _flatten(saved)
        free = iter(RESIDUALS)
        for position, leaf in enumerate(leaves):
            if not isinstance(leaf, (Tensor, Spec)):
                continue
            name = next((name for name, tensor in known.items() if is_same(leaf, tensor)), None) or next(free, None)
            if name is None:
                raise TypeError(f"{source} saves more than {len(RESIDUALS)} tensors beside its arguments and outputs")
            if name in RESIDUALS:
                specs[name] = _spec(leaf)
            leaves[position] = Slot(name, tuple(leaf.shape))
        if any(spec.dtype.is_complex for spec in (*args.values(), *specs.values()) if isinstance(spec, (Tensor, Spec))):
            raise TypeError("an input or output is complex, expected real tensors in an op with derivatives")
        return Layout(self.op, specs, leaves, structure, {leaf.name for leaf in leaves if isinstance(leaf, Slot)})


def _random_states(device: torch.device) -> list[Tensor]:
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_device]


def _split(results: Any, source: str) -> tuple[tuple[Any, ...], Any]:
    if not isinstance(results, (tuple, list)) or len(results) != 2:
        raise TypeError(f"{source} must return the pair (outputs, saved)")
    outputs, kind = as_tuple(results[0]), Spec if source == "shapes" else Tensor
    if not 1 <= len(outputs) <= len(OUTPUTS) or not all(isinstance(output, kind) for output in outputs):
        raise TypeError(f"{source} must give as its outputs a {kind.__name__}, or a tuple of up to {len(OUTPUTS)}")
    if len(outputs) == 1 and not isinstance(results[0], kind):  # else bwd's `cotangents[0]` would be a row
        raise TypeError(f"{source} must give a single output bare, not in a tuple. Its cotangent comes bare too")
    return outputs, results[1]


def _flatten(saved: Any) -> tuple[list[Any], Any]:
    """A shape is one constant, whether it is a Spec's tuple or a tensor's `torch.Size`."""

    def is_leaf(node: Any) -> bool:
        is_shape = isinstance(node, tuple) and all(isinstance(size, (int, torch.SymInt)) for size in node)
        return is_shape or isinstance(node, Spec)

    return tree_flatten(saved, is_leaf=is_leaf)


def _outline(structure: Any) -> str:
    return repr(structure.unflatten([...] * structure.num_leaves)).replace("Ellipsis", "...")


def _is_reshaped(leaf: Any, tensor: Any) -> bool:
    """Whether `leaf` is `tensor`, or all of it viewed in another shape."""
    if not isinstance(leaf, Tensor) or not isinstance(tensor, Tensor) or not shares_storage(leaf, tensor):
        return False
    is_whole = leaf.numel() == tensor.numel() and leaf.storage_offset() == tensor.storage_offset()
    return leaf is tensor or bool(
        is_whole and leaf.dtype == tensor.dtype and leaf.is_contiguous() and tensor.is_contiguous()
    )


def _numbers(args: Sequence[Any]) -> list[Any]:
    return [n for arg in args for n in (arg.shape if isinstance(arg, Spec) else arg if type(arg) is tuple else [arg])]


def _spec(described: Tensor | Spec) -> Spec:
    return Spec(tuple(described.shape), described.dtype)


def _empty(spec: Spec) -> Tensor:
    return torch.empty(spec.shape, dtype=spec.dtype, device=spec.device)
