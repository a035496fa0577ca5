"""Sets torch's global switches for the setting `precision`, for the length of a job."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from hpctrain.base.torch_compat import widening_under_autocast

# What the CPU's autocast computes in float32, and a GPU's leaves in half precision. There, most of
# these have no kernel for it, and an FFT has one only for float16 and powers of two.
_NEED_FLOAT32 = ("fft_", "stft", "linalg_", "polar", "view_as_complex")


@contextmanager
def arithmetic(precision: str | None, device: torch.device) -> Iterator[None]:
    """Make an accelerator compute as `precision` says, and put torch's switches back afterwards."""
    with ExitStack() as at_the_end:
        switches = _tf32_switches(device)
        # cuDNN's convolutions use TF32 unless told not to. They follow the products here, so a
        # caller who has allowed TF32 for those keeps it.
        allows = precision == "tf32" or any(map(_allows_tf32, switches[:1]))
        for switch in switches:
            at_the_end.callback(_allow_tf32, switch, _allows_tf32(switch))
            _allow_tf32(switch, allows)
        if precision in ("bfloat16", "float16") and device.type != "cpu":
            at_the_end.enter_context(widening_under_autocast(_NEED_FLOAT32, device))
        yield


def has_tf32(device: torch.device) -> bool:
    """Return whether `precision tf32` changes anything on this device."""
    return bool(_tf32_switches(device))


def uses_tf32(device: torch.device) -> bool:
    """Return whether the device may now multiply float32 with 10 bits."""
    return any(map(_allows_tf32, _tf32_switches(device)))


def _tf32_switches(device: torch.device) -> list[Any]:
    """Return the objects that have `allow_tf32`, the one for matrix products first."""
    backends = torch.backends
    by_type: dict[str, list[Any]] = {
        "cuda": [backends.cuda.matmul, backends.cudnn],
        "xpu": [backends.mkldnn],
    }
    return [one for one in by_type.get(device.type, []) if _allows_tf32(one) is not None]


def _allows_tf32(switch: Any) -> bool | None:
    """Return None if this torch lacks the switch, or the caller uses `fp32_precision` instead."""
    try:
        return switch.allow_tf32
    except (AttributeError, RuntimeError):
        return None


def _allow_tf32(switch: Any, allows: bool | None) -> None:
    if _allows_tf32(switch) != allows:
        switch.allow_tf32 = allows
