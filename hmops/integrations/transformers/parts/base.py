"""A *part* is a forward on hmops for one kind of stock module, such as a router.

A module is patched by giving it a class that derives from the part and then from its stock class. That adds no state,
and survives copying and pickling. The class keeps the stock name, by which transformers, accelerate and FSDP's wrap
policies find layers.
"""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from hmops.integrations.transformers.model_parallel import redirect

AnyPart = TypeVar("AnyPart", bound="Part")

_classes: dict[tuple[type, type], type] = {}


class Part(nn.Module):
    # The names of all the parameters, buffers and children that the forward accounts for, if it replaces the stock one.
    holds: ClassVar[set[str]] = set()
    may_hold: ClassVar[set[str]] = set()
    can_be_cut = True  # whether it serves context parallelism

    if TYPE_CHECKING:  # the stock class has the rest

        def __getattr__(self, name: str) -> Any: ...

    @classmethod
    def fits(cls, module: nn.Module) -> bool:
        return not cls.holds or contents(module) - cls.may_hold == cls.holds

    @classmethod
    def objection(cls, module: Any) -> str | None:
        """Why it cannot serve a module that fits."""
        return None

    @classmethod
    def run_trial(cls, module: Any, draw: Callable[..., Tensor]) -> list[Tensor]:
        """What the trial compares, from a call of the module, stock or patched, on inputs from `draw(*shape)`."""
        raise NotImplementedError

    @classmethod
    def shrink(cls, stand_in: Any) -> None:
        """Make a trial's copy of the module, whose tensors are on the meta device, small enough to fill."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The class is made at run time, so no pickle can name it."""
        return new_module, (part_of(self), stock_class(self)), self.__getstate__()


def new_module(part: type[Part], stock: type[nn.Module]) -> nn.Module:
    return object.__new__(patched_class(part, stock))


def contents(module: nn.Module) -> set[str]:
    held = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False), *module.named_children()
    return {name for name, _ in held}


def part_of(module: nn.Module) -> type[Part] | None:
    return getattr(type(module), "_part", None)


def find_part(module: nn.Module, part: type[AnyPart]) -> AnyPart | None:
    """The module itself if it has that part, or else the first within it, as in a wrapper."""
    for inner in module.modules():
        if isinstance(inner, part):
            return inner
    return None


def stock_class(module: nn.Module) -> type[nn.Module]:
    """What it was before it was patched or sharded."""
    kinds: Any = type(module).__mro__
    return next(kind for kind in kinds if not issubclass(kind, (Part, FSDPModule)))


def patched_class(part: type[Part], stock: type[nn.Module]) -> type[nn.Module]:
    if (part, stock) in _classes:
        return _classes[part, stock]
    members: dict[str, Any] = {"__module__": part.__module__, "_part": part}
    if issubclass(stock, PreTrainedModel):
        # transformers looks a model's features up by its module, and its inputs by the signature of its forward.
        members |= {"__module__": stock.__module__, "forward": _by_keyword(stock.forward)}
    return _classes.setdefault((part, stock), type(stock.__name__, (part, stock), members))


def _by_keyword(stock: Callable[..., Any]) -> Callable[..., Any]:
    names = tuple(inspect.signature(stock).parameters)[1:]

    @functools.wraps(stock)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (current := part_of(self)) is None:  # accelerate's wrapper keeps calling this after `unpatch`
            return stock(self, *args, **kwargs)
        return current.forward(self, **dict(zip(names[: len(args)], args, strict=True)), **kwargs)

    return forward


def is_dispatched(module: nn.Module) -> bool:
    """Whether `device_map` wrapped the forward of the module's class. The wrapper calls `_old_forward`."""
    return getattr(vars(module).get("_old_forward"), "__func__", None) is type(module).forward


def set_part(module: nn.Module, part: type[Part] | None) -> None:
    """None gives the module its stock class back."""
    if part is part_of(module):
        return
    kind = patched_class(part, stock_class(module)) if part else stock_class(module)
    if isinstance(module, FSDPModule):  # whose class stays outermost
        kind = type(type(module).__name__, (FSDPModule, kind), {"__deepcopy__": vars(type(module))["__deepcopy__"]})
    if is_dispatched(module):
        vars(module)["_old_forward"] = MethodType(kind.forward, module)
    object.__setattr__(module, "__class__", kind)  # a wrapper may hand its attributes on to what it wraps
    redirect(module)
