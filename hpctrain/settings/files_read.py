"""The small files that the user's code reads while it is imported and built, such as a config file.

A run records their digests, and never their content. Weights and large files are left out: the run
replaces pretrained weights with its own, and a digest of a large file would slow every load.
"""

import hashlib
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from hpctrain.base.errors import InputError
from hpctrain.settings.importing import is_installed

Digests = dict[str, str]  # by a file's absolute path

_MOST_BYTES = 1 << 20
_WEIGHTS_AND_CODE = {".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".py", ".pyc"}
_OF_THE_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr/share", "/usr/lib")
_HOME = os.environ.get("HOME", "")
_OPENED: ContextVar[dict[Path, bool] | None] = ContextVar("opened", default=None)


@contextmanager
def recording(setting: str, digests: Digests) -> Iterator[None]:
    """Add the user's files that are read inside the block, and not written there, to `digests`."""
    _listen()
    was_written: dict[Path, bool] = {}
    token = _OPENED.set(was_written)
    try:
        yield
    except FileNotFoundError as error:
        if not isinstance(error.filename, str):
            raise
        raise InputError(
            f"The code of the {setting} reads {Path(error.filename).absolute()}, which is "
            "missing. Put the file there, or work in the folder that the code expects."
        ) from error
    finally:
        _OPENED.reset(token)
        for path in was_written:
            if not was_written[path] and _is_the_users(path) and (digest := _digest_of(path)):
                digests[str(path)] = digest


def require_unchanged(recorded: Mapping[str, str], read_now: Mapping[str, str]) -> None:
    """Refuse a recorded file that has changed or is missing. Its content may have moved."""
    for name, digest in recorded.items():
        namesakes = {p: d for p, d in read_now.items() if Path(p).name == Path(name).name}
        if name not in namesakes and digest in namesakes.values():
            continue
        others = sorted(namesakes.keys() - recorded.keys()) if name not in namesakes else []
        path = Path(others[0] if others else name)
        if read_now.get(str(path), _digest_of(path)) != digest:
            state = "has changed since training" if path.exists() else "is missing"
            raise InputError(
                f"The run's code reads {path}, which {state}. Put back the file that the run was "
                "trained with. To train with another, set another out, with init_from."
            )


@cache
def _listen() -> None:
    sys.addaudithook(_note_opening)  # Python cannot remove a hook.


def _note_opening(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or (was_written := _OPENED.get()) is None:
        return
    file, _, flags = arguments
    if isinstance(file, int) or _is_importing_a_library(sys._getframe().f_back):
        return
    with suppress(OSError, TypeError, ValueError):  # `open` itself says what is wrong
        path = Path(os.fsdecode(file)).absolute()
        was_written[path] = was_written.get(path) or bool(flags & (os.O_WRONLY | os.O_RDWR))


def _is_importing_a_library(frame: FrameType | None) -> bool:
    """Return whether the innermost module that is being imported is an installed one.

    The search ends at hpctrain's own call, since a library may have called that while it was run.
    """
    while frame and not frame.f_globals.get("__name__", "").startswith("hpctrain."):
        if frame.f_code.co_name == "<module>":
            return is_installed(Path(frame.f_code.co_filename))
        frame = frame.f_back
    return False


def _is_the_users(path: Path) -> bool:
    """Return false for weights, code, and the files of libraries, with their caches and logins."""
    is_hidden = str(path).startswith(f"{_HOME}/.") or path.name.startswith(".")
    is_of_the_system = any(map(path.is_relative_to, _OF_THE_SYSTEM)) or is_installed(path)
    return not (is_hidden or is_of_the_system or path.suffix in _WEIGHTS_AND_CODE)


def _digest_of(path: Path) -> str | None:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= _MOST_BYTES:
            return hashlib.sha256(path.read_bytes()).hexdigest()
    return None
