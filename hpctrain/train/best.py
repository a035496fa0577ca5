"""The best weights so far, which rank 0 keeps."""

import tempfile
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from hpctrain.models.scaled import State


class BestInMemory:
    """Keeps a copy of the best weights on the CPU."""

    def __init__(self) -> None:
        self._weights: State | None = None

    def keep(self, weights: State) -> None:
        self._weights = {
            name: value.to("cpu", copy=True) if isinstance(value, Tensor) else deepcopy(value)
            for name, value in weights.items()
        }

    def weights(self) -> State | None:
        return self._weights


class BestOnDisk(BestInMemory):
    """Keeps the best weights in a file without a name, so that a killed job leaves nothing."""

    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self._folder = folder
        self._file: IO[bytes] | None = None

    def keep(self, weights: State) -> None:
        """Write the weights to the file, or keep them in memory if the disk is full."""
        self._forget()
        try:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            torch.save({n: w for n, w in weights.items() if isinstance(w, Tensor)}, self._file)
            self._file.flush()
            # Extra state may be of types that are never loaded from a file.
            super().keep({n: None if isinstance(w, Tensor) else w for n, w in weights.items()})
        except (OSError, RuntimeError):  # torch reports a full disk as either
            self._forget()
            super().keep(weights)

    def weights(self) -> State | None:
        if self._file is None:
            return super().weights()
        self._file.seek(0)
        tensors = torch.load(self._file, map_location="cpu", weights_only=True)
        return (super().weights() or {}) | tensors

    def _forget(self) -> None:
        if self._file:
            with suppress(OSError):  # closing tries to write again
                self._file.close()
        self._file = self._weights = None
