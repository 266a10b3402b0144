"""CUDA graphs and NPU graphs record a stream's launches once, and replay them without running any Python."""

import torch


class GraphCaptureError(RuntimeError):
    """A call was made while a device graph was being recorded, and its replays could not be right."""


def is_capturing(device: torch.device) -> bool:
    ask = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return ask is not None and ask()


def refuse_trial_under_capture(backend: str, device: torch.device) -> None:
    """The trial waits for its result. That would fail here, and the backend be thought broken from then on."""
    if is_capturing(device):
        raise GraphCaptureError(
            f"the backend {backend} is first used inside a graph capture, where it cannot try its kernels. "
            "Run the step once before you capture it."
        )
