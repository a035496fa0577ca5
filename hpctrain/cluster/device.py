"""The declared type for what a rank computes on, and its two kinds: CPU and accelerator.

Tensors and modules take a `torch.device`. Anything else that differs between devices is asked of
`device_of(torch_device)`, so that no other module has to know a vendor.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hpctrain.base.errors import InputError
from hpctrain.base.torch_compat import new_process_group

# The types of GPU that `auto` takes, each with torch's class for its collective library. To torch,
# AMD's GPUs are of the type cuda, and their RCCL is NCCL.
_LIBRARIES = {"cuda": "ProcessGroupNCCL", "xpu": "ProcessGroupXCCL"}

# The GPU that `choose_device` has last made the current one. torch starts with the first.
_our_index = 0


class Device(ABC):
    """A device's name, memory, random generator and collective library.

    A `Device` holds no state of its own, so it can be made wherever it is needed.

    Attributes:
        torch_device: What tensors and modules are moved to.
    """

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device

    @abstractmethod
    def name(self) -> str:
        """Return the name of the hardware's model."""

    @abstractmethod
    def unique_id(self) -> str | None:
        """Return what tells this device from all others, or None if sharing it is no concern."""

    @abstractmethod
    def peak_memory(self) -> int | None:
        """Return the most bytes that torch has held there, or None if it uses the host's memory."""

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seed the device's default random generator, and no other."""

    @abstractmethod
    def generator_state(self) -> Tensor:
        """Return the state of the default random generator, as bytes on the host."""

    @abstractmethod
    def set_generator_state(self, state: Tensor) -> None:
        """Put the default random generator back to a `generator_state`."""

    @abstractmethod
    def process_group(self, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
        """Return a new process group of the collective library for this device. Collective."""

    def total_memory(self) -> int | None:
        """Return the bytes that the device has, or None if it uses the host's memory."""
        return None

    def deterministic(self) -> AbstractContextManager[None]:
        """Return a context in which an operation gives the same bits each time, or raises."""
        return _deterministic_algorithms()


class Cpu(Device):
    """The host's processor, with Gloo for collectives."""

    def name(self) -> str:
        with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
            for line in lines:
                if line.startswith(("model name", "CPU part")):
                    return line.partition(":")[2].strip()
        return torch.backends.cpu.get_cpu_capability()

    def unique_id(self) -> None:
        return None

    def peak_memory(self) -> None:
        return None

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def generator_state(self) -> Tensor:
        return torch.get_rng_state()

    def set_generator_state(self, state: Tensor) -> None:
        torch.set_rng_state(state)

    def process_group(self, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
        return torch.distributed.ProcessGroupGloo(store, rank, size, timeout)

    def deterministic(self) -> AbstractContextManager[None]:
        if torch.get_num_threads() == 1:  # which has only one order of operations
            return nullcontext()
        return super().deterministic()


class Accelerator(Device):
    """A GPU of any vendor, with that vendor's library for collectives.

    `torch.accelerator` has no generators, and in torch 2.6 no memory statistics or stream contexts.
    Those come from the device's own module, whose functions torch names alike for all vendors.
    """

    def __init__(self, torch_device: torch.device) -> None:
        super().__init__(torch_device)
        self._module = torch.get_device_module(torch_device)

    def name(self) -> str:
        return self._module.get_device_name(self.torch_device)

    def unique_id(self) -> str | None:
        properties = self._module.get_device_properties(self.torch_device)
        return str(properties.uuid) if hasattr(properties, "uuid") else None

    def total_memory(self) -> int | None:
        return getattr(self._module.get_device_properties(self.torch_device), "total_memory", None)

    def peak_memory(self) -> int:
        return self._module.max_memory_reserved(self.torch_device)

    def seed(self, seed: int) -> None:
        self._module.manual_seed(seed)  # A rank's GPU is the current one: see `choose_device`.

    def generator_state(self) -> Tensor:
        return self._module.get_rng_state(self.torch_device)

    def set_generator_state(self, state: Tensor) -> None:
        self._module.set_rng_state(state, self.torch_device)

    def process_group(self, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
        return new_process_group(_LIBRARIES[self.torch_device.type], store, rank, size, timeout)


CPU = Cpu(torch.device("cpu"))


def device_of(torch_device: torch.device) -> Device:
    """Return the `Device` behind a `torch.device`."""
    return CPU if torch_device.type == "cpu" else Accelerator(torch_device)


def choose_device(setting: str, local_rank: int | None) -> Device:
    """Return the device that the setting `device` gives this rank, and make it the current one.

    Unless the setting has a number, `local_rank` picks the GPU, and None keeps the current one.
    """
    global _our_index
    kind, _, number = setting.partition(":")
    if kind == "cpu" or (kind == "auto" and gpu_type() not in _LIBRARIES):
        return CPU
    kind = str(gpu_type()) if kind == "auto" else kind
    if not (gpus := _count_gpus(kind)) and setting == "auto":
        return CPU
    _require_usable(setting, kind, int(number or 0), gpus)
    if number or local_rank is not None:
        index = _our_index = int(number) if number else gpu_of(local_rank or 0, gpus)
    else:
        index = torch.accelerator.current_device_index()
    torch.accelerator.set_device_index(index)
    return Accelerator(torch.device(kind, index))


def gpu_of(local_rank: int, visible: int) -> int:
    """Return a rank's GPU index. Ranks that see the same GPUs take different ones."""
    return local_rank % visible


def gpu_type() -> str | None:
    """Return the type of accelerator that torch was built for, if any."""
    found = torch.accelerator.current_accelerator()
    return None if found is None or found.type == "cpu" else found.type  # cpu: torch 2.6's none


def has_collective_library(device_type: str | None) -> bool:
    """Return whether torch can sum tensors between such GPUs without the host."""
    return device_type in _LIBRARIES and hasattr(torch.distributed, _LIBRARIES[device_type])


def has_caller_chosen() -> bool:
    """Return whether the host program has made another GPU the current one, as by `set_device`."""
    return _is_gpu_started() and torch.accelerator.current_device_index() != _our_index


def devices_in_use() -> list[Device]:
    """Return the CPU, and the current GPU if this process has started to use it."""
    if not _is_gpu_started():
        return [CPU]
    index = torch.accelerator.current_device_index()
    return [CPU, Accelerator(torch.device(str(gpu_type()), index))]


def _is_gpu_started() -> bool:
    kind = gpu_type()
    return kind is not None and getattr(torch.get_device_module(kind), "is_initialized", bool)()


def _count_gpus(kind: str) -> int:
    is_there = kind == gpu_type() and torch.accelerator.is_available()
    return torch.accelerator.device_count() if is_there else 0


def _require_usable(setting: str, kind: str, index: int, gpus: int) -> None:
    if not gpus:
        raise InputError(
            f"device is {setting}, but torch sees no GPU of that type. Ask for some with "
            f"--gpus-per-node, check that torch is built for {kind}, or set device to auto."
        )
    if index >= gpus:
        raise InputError(
            f"device is {setting}, but the last GPU that torch sees is {kind}:{gpus - 1}. "
            f"Set device to {kind}, which gives each rank its own."
        )


@contextmanager
def _deterministic_algorithms() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    cudnn = torch.backends.cudnn
    benchmarked, cudnn.benchmark = cudnn.benchmark, False
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        cudnn.benchmark = benchmarked
