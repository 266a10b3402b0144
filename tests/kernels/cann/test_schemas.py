"""The bindings against the pinned signatures of cann_ops_transformer."""

from pathlib import Path

import pytest
import torch

from tests.kernels.cann.calls import every_call
from tests.kernels.cann.doubles import DEVICE_NAMES, installed, ops_transformer_ops
from tests.kernels.cann.trace_wheel import check_parameters

LINES = Path(__file__).with_name("ops_transformer_schemas.txt").read_text().splitlines()
SCHEMAS = [torch._C.parse_schema(line) for line in LINES if line and not line.startswith("#")]
BY_NAME = {schema.name: schema for schema in SCHEMAS}


def check_call(name, args, kwargs):
    library = torch.library.Library("pinned", "DEF")
    try:
        library.define(next(line for line in LINES if line.startswith(f"{name}(")))
        with pytest.raises(NotImplementedError):  # which comes after the arguments have fitted the schema
            getattr(torch.ops.pinned, name)(*args, **kwargs)
    finally:
        library._destroy()


def test_every_call_fits_its_signature():
    called = set()

    def checked(name, double):
        def call(*args, **kwargs):
            check_call(name, args, kwargs)
            results = double(*args, **kwargs)
            assert (len(results) if isinstance(results, tuple) else 1) == len(BY_NAME[name].returns)
            called.add(name)
            return results

        return call if name in BY_NAME else double

    for chip in DEVICE_NAMES:
        with installed(chip, adapt=checked):
            every_call()
    assert called == set(BY_NAME) == set(ops_transformer_ops("A2"))
    for name, double in ops_transformer_ops("A2").items():
        check_parameters(double, BY_NAME[name])


def test_a_misspelt_keyword_would_be_caught():
    with pytest.raises(RuntimeError, match="cu_seqlen_q"):
        check_call("lightning_indexer_metadata", (64, 1, 128, 512), {"cu_seqlen_q": torch.zeros(2)})
