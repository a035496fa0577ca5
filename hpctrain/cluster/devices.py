"""Which device a rank computes on."""

import torch

from hpctrain.base.errors import InputError


def choose_device(setting: str, local_rank: int) -> torch.device:
    gpus = torch.cuda.device_count() if setting != "cpu" and torch.cuda.is_available() else 0
    if setting == "cuda" and not gpus:
        raise InputError(
            "device is cuda, but torch sees no GPU. Ask for one with --gpus-per-task=1, "
            "check that torch is a CUDA build, or set device to cpu."
        )
    if not gpus:
        return torch.device("cpu")
    device = torch.device("cuda", gpu_of(local_rank, gpus))
    torch.cuda.set_device(device)
    return device


def gpu_of(local_rank: int, visible: int) -> int:
    """Ranks that see the same GPUs take different ones. A rank that sees one takes it."""
    return local_rank % visible
