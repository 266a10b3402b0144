"""A device's workers, and the rows that each would own."""

import torch

_CORE_COUNTS = {"npu": "vector_core_num", "cuda": "multi_processor_count"}


def shard_size(tokens: int, workers: int) -> int:
    """Worker i owns the rows from i times this."""
    return max(1, -(-tokens // workers))


def default_workers(device: torch.device) -> int:
    if device.type == "cpu":
        return torch.get_num_threads()
    if device.type not in _CORE_COUNTS:
        return 1
    module = torch.get_device_module(device.type)
    if not module.is_available():
        raise ValueError(f"num_workers is None, expected a count, as there is no {device} to ask")
    return int(getattr(module.get_device_properties(device), _CORE_COUNTS[device.type]))
