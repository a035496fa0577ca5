"""Files of tensors and plain values, which load without running any code."""

import hashlib
import io
import pickle
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hpctrain.base.errors import InputError

_ARRAY = "numpy array"
# Their subclasses, such as enums, would be pickled with their code.
_PLAIN = (bool, float, str, torch.dtype, type(None))


class Damaged(InputError):
    """The file is not as it was written."""


def write(state: object, path: Path) -> None:
    """Save a state. A failure to write raises the OSError that torch would otherwise hide."""
    with path.open("wb") as file:
        try:
            torch.save(storable(state), file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def require_whole(path: Path) -> None:
    """Check the file's checksums, which torch.load does not look at."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    with file, suppress(Exception):  # zipfile meets damage with errors of many types
        if zipfile.ZipFile(file).testzip() is None:
            return
    raise Damaged(f"{path} is damaged or cut short.")


def checksum(path: Path) -> str | None:
    """Return a checksum of a file. For torch's files it is made of the archive's own checksums."""
    try:
        if path.suffix == ".safetensors":
            with path.open("rb") as file:
                return hashlib.file_digest(file, "blake2b").hexdigest()[:16]
        with zipfile.ZipFile(path) as archive:
            sums = [entry.CRC for entry in archive.infolist() if "/data" in entry.filename]
    except (OSError, zipfile.BadZipFile):
        return None
    return f"{zlib.crc32(str(sums).encode()):08x}"


def read(path: Path, newest_format: int, mapped: bool = False) -> dict[str, Any]:
    """Read a file that `require_whole` has passed. If `mapped`, tensors are read only when used."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (pickle.UnpicklingError, RuntimeError):
        state = None
    if not isinstance(state, dict) or not isinstance(state.get("format"), int):
        raise Damaged(f"{path} was not written by hpctrain.")
    if state["format"] > newest_format:
        raise InputError(
            f"{path} has format {state['format']}, and this hpctrain reads up to {newest_format}. "
            "Upgrade hpctrain."
        )
    return _restored(state)


def storable(
    value: object, keep: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach
) -> object:
    """Convert a value to the types that `weights_only` loads, applying `keep` to each tensor."""
    if type(value) in _PLAIN or (type(value) is int and value.bit_length() < 1024):
        return value
    if isinstance(value, torch.Tensor):
        if type(value) in (torch.Tensor, torch.nn.Parameter) or _loads_again(value.detach()):
            return keep(value)
    elif isinstance(value, np.ndarray):
        with suppress(TypeError, ValueError):  # torch has no such type
            return {_ARRAY: torch.from_numpy(value.copy())}
    elif isinstance(value, np.generic):
        if not isinstance(item := value.item(), np.generic):
            return storable(item)
    elif isinstance(value, Mapping):
        entries = {storable(key): storable(item, keep) for key, item in value.items()}
        return Counter(entries) if isinstance(value, Counter) else entries
    elif isinstance(value, list | tuple):
        items = [storable(item, keep) for item in value]
        return items if isinstance(value, list) else tuple(items)
    elif type(value) in (complex, bytes) and _loads_again(value):
        return value
    raise InputError(
        f"The state of the model, optimizer or scheduler holds a {type(value).__name__}, which "
        "cannot be saved without pickling code. Make its state_dict give tensors and plain values."
    )


def _loads_again(value: object) -> bool:
    """Whether `weights_only` loads a value, which for rarer types depends on torch's version."""
    file = io.BytesIO()
    try:
        torch.save(value, file)
        file.seek(0)
        torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, RuntimeError, TypeError):
        return False
    return True


def _restored(value: Any) -> Any:
    if type(value) is dict:
        if value.keys() == {_ARRAY} and isinstance(value[_ARRAY], torch.Tensor):
            return value[_ARRAY].numpy()
        return {key: _restored(item) for key, item in value.items()}
    return type(value)(map(_restored, value)) if type(value) in (list, tuple) else value
