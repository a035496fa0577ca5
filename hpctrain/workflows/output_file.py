"""What `predict` and `export` ask of the file that they write."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hpctrain.data.sources.paths import find_files
from hpctrain.errors import InputError
from hpctrain.runs.folder import RunFolder


def require_target(out: Path, run: str, data: list[str] | None) -> None:
    """Refuse an `out` that would replace what it is made from."""
    with naming(out, InputError):
        if not out.exists():
            return
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out the name of a file.")
    if not out.is_file():
        raise InputError(f"{out} is not a regular file. Give --out another name.")
    if out.resolve() == RunFolder(run).model.resolve():
        raise InputError(f"{out} is the trained model itself. Give --out another name.")
    if data and any(map(out.samefile, find_files(data))):
        raise InputError(f"{out} is one of the files in --data. Write elsewhere, or remove it.")


@contextmanager
def naming(out: Path, kind: type[Exception]) -> Iterator[None]:
    """Turn the system's refusal into an error of this kind that names `out`, not its draft."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise kind(f"Cannot write {out}: {reason}.") from None
