"""What holds for DeepSeek-V4 alone: pickles name these classes, and `patch` gives it all of them or none."""

from collections.abc import Iterator

from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

from hmops.integrations.transformers._experts import Experts
from hmops.integrations.transformers._layers import StreamLayer
from hmops.integrations.transformers._part import contents, part_of, patched_class, stock_class
from hmops.integrations.transformers._routers import HashRouter, TopKRouter
from hmops.integrations.transformers._streams import HyperConnection, HyperHead
from hmops.integrations.transformers._survey import Survey, sentence
from hmops.integrations.transformers._trial import DIFFERS

DeepseekV4TopKRouter = patched_class(TopKRouter, stock.DeepseekV4TopKRouter)
DeepseekV4HashRouter = patched_class(HashRouter, stock.DeepseekV4HashRouter)
DeepseekV4Experts = patched_class(Experts, stock.DeepseekV4Experts)
DeepseekV4HyperConnection = patched_class(HyperConnection, stock.DeepseekV4HyperConnection)
DeepseekV4HyperHead = patched_class(HyperHead, stock.DeepseekV4HyperHead)
DeepseekV4DecoderLayer = patched_class(StreamLayer, stock.DeepseekV4DecoderLayer)

_IN_A_LAYER: dict[str, tuple[type, ...]] = {
    ".attn_hc": (stock.DeepseekV4HyperConnection,),
    ".ffn_hc": (stock.DeepseekV4HyperConnection,),
    ".mlp.gate": (stock.DeepseekV4TopKRouter, stock.DeepseekV4HashRouter),
    ".mlp.experts": (stock.DeepseekV4Experts,),
    "": (stock.DeepseekV4DecoderLayer,),
}


def refusals(survey: Survey) -> Iterator[str]:
    """What keeps any DeepSeek-V4 in the model from getting one of these classes."""
    for name, classes in _required(survey):
        try:
            module = survey.model.get_submodule(name)
        except AttributeError:
            yield f"the model has no {name}"
            continue
        if stock_class(module) not in classes:
            expected = " or ".join(kind.__name__ for kind in classes)
            yield f"{name} is a {type(module).__name__}, expected {expected}, not sharded, quantised or wrapped"
        elif (verdict := survey.verdicts.get(module)) == DIFFERS:
            yield f"this transformers computes DeepSeek-V4 differently from hmops, in {name}"
        elif isinstance(verdict, str):
            yield sentence(name, verdict)
        elif stock.DeepseekV4DecoderLayer in classes and contents(module) != StreamLayer.holds:
            yield f"{name} holds {sorted(contents(module))}, expected {sorted(StreamLayer.holds)}"


def _required(survey: Survey) -> Iterator[tuple[str, tuple[type, ...]]]:
    for base, prefix in survey.names.items():
        if isinstance(base, stock.DeepseekV4Model) and part_of(base) is None:
            yield f"{prefix}.hc_head".lstrip("."), (stock.DeepseekV4HyperHead,)
            for index in range(len(getattr(base, "layers", ())) or 1):  # with none, the first is reported missing
                for path, classes in _IN_A_LAYER.items():
                    yield f"{prefix}.layers.{index}{path}".lstrip("."), classes
