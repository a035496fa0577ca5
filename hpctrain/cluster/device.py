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
from hpctrain.base.torch_compat import nccl_options

# The one type of accelerator that jobs run on. To torch, AMD's GPUs are of this type too.
_GPU_TYPE = "cuda"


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
        """Return what tells this device from all others, or None if ranks are meant to share it."""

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
    """A GPU, with NCCL for collectives.

    `torch.accelerator` has no generators, and in torch 2.6 no memory statistics or stream contexts.
    Those come from the device's own module, whose functions torch names alike for all vendors.
    """

    def __init__(self, torch_device: torch.device) -> None:
        super().__init__(torch_device)
        self._module = torch.get_device_module(torch_device)

    def name(self) -> str:
        return self._module.get_device_name(self.torch_device)

    def unique_id(self) -> str:
        return str(self._module.get_device_properties(self.torch_device).uuid)

    def peak_memory(self) -> int:
        return self._module.max_memory_reserved(self.torch_device)

    def seed(self, seed: int) -> None:
        self._module.manual_seed(seed)  # A rank's GPU is the current one: see `choose_device`.

    def generator_state(self) -> Tensor:
        return self._module.get_rng_state(self.torch_device)

    def set_generator_state(self, state: Tensor) -> None:
        self._module.set_rng_state(state, self.torch_device)

    def process_group(self, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
        return torch.distributed.ProcessGroupNCCL(store, rank, size, nccl_options(timeout))


CPU = Cpu(torch.device("cpu"))


def device_of(torch_device: torch.device) -> Device:
    """Return the `Device` behind a `torch.device`."""
    return CPU if torch_device.type == "cpu" else Accelerator(torch_device)


def choose_device(setting: str, local_rank: int) -> Device:
    """Return the device that the setting `device` gives this rank, and make it the current one."""
    gpus = 0 if setting == "cpu" else _count_gpus()
    if setting == _GPU_TYPE and not gpus:
        raise InputError(
            "device is cuda, but torch sees no GPU. Ask for one with --gpus-per-task=1, "
            "check that torch is a CUDA build, or set device to cpu."
        )
    if not gpus:
        return CPU
    index = gpu_of(local_rank, gpus)
    torch.accelerator.set_device_index(index)
    return Accelerator(torch.device(_GPU_TYPE, index))


def gpu_of(local_rank: int, visible: int) -> int:
    """Return a rank's GPU index. Ranks that see the same GPUs take different ones."""
    return local_rank % visible


def devices_in_use() -> list[Device]:
    """Return the CPU, and the current GPU if this process has started to use it."""
    if torch.cuda.is_initialized():
        return [CPU, Accelerator(torch.device(_GPU_TYPE))]
    return [CPU]


def has_amd_gpus() -> bool:
    """Return whether the GPUs that torch sees are AMD's."""
    return bool(torch.version.hip) and _count_gpus() > 0


def _count_gpus() -> int:
    # The device's own module can count without starting the driver, so forking stays safe.
    module = torch.get_device_module(_GPU_TYPE)
    return module.device_count() if module.is_available() else 0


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
