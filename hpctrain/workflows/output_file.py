"""Checks of the file that `predict` or `export` is about to write."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hpctrain.base.errors import InputError
from hpctrain.data.sources.paths import find_files
from hpctrain.runs.folder import RunFolder


def is_zarr(out: Path) -> bool:
    """Return whether the name asks for a Zarr store, the only output that is a folder."""
    return out.suffix.lower() == ".zarr"


def require_target(out: Path, run: str, data: list[str] | None, is_folder: bool = False) -> None:
    """Refuse an `out` that is no file, that is among the data, or whose name a run needs."""
    with naming(out, InputError):
        if out.is_symlink() and not out.exists():
            raise InputError(f"{out} is a link that leads nowhere. Remove it, or write elsewhere.")
        if out.resolve() == RunFolder(run).model.resolve():
            raise InputError(f"{out} is the trained model itself. Give --out another name.")
        if _belongs_to_a_run(out.resolve()):
            raise InputError(f"{out} is where a run keeps its own files. Give --out another name.")
        if not out.exists():
            return
    if out.is_dir() and not (is_folder or is_zarr(out)):
        raise InputError(f"{out} is a folder. Give --out the name of a file.")
    if not (out.is_file() or out.is_dir()):
        raise InputError(f"{out} is not a regular file. Give --out another name.")
    if data and any(map(out.samefile, find_files(data))):
        raise InputError(f"{out} is one of the files in --data. Write elsewhere, or remove it.")


def require_replaceable(
    out: Path, kind: str, is_of_kind: Callable[[Path], bool], is_folder: bool = False
) -> None:
    """Refuse an `out` that holds anything but an earlier output of this kind.

    Call it before the work, and again before publishing, since a file may appear in between.
    """
    with naming(out, InputError):
        if not out.exists() or (out.is_file() and not out.stat().st_size):
            return
        if is_folder and out.is_dir() and (not any(out.iterdir()) or is_of_kind(out)):
            return
        if not is_folder and out.is_file() and is_of_kind(out):
            return
    raise InputError(
        f"{out} exists, and is not known to be {kind}. Give --out another name, or remove it."
    )


def _belongs_to_a_run(path: Path) -> bool:
    """Whether a run has written this path or will, as it does its model when it finishes."""
    run, above = RunFolder(path.parent), RunFolder(path.parent.parent)
    if path.parent == above.checkpoints and above.identity.exists():
        return True
    own = (run.config, run.metrics, run.summary, run.comparison, run.model, run.report)
    return path in (*own, run.identity, run.checkpoints) and run.identity.exists()


@contextmanager
def naming(out: Path, kind: type[Exception]) -> Iterator[None]:
    """Turn the system's refusal into an error of this kind that names `out`, not its draft."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise kind(f"Cannot write {out}: {reason}.") from None
