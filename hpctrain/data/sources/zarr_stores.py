"""The two places where a Zarr store keeps its files: a folder, or a zip file."""

import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from hpctrain.data.sources.source import Stamp, note_part

_MARKS = ("zarr.json", ".zgroup", ".zarray")


class FolderStore:
    """A store in a folder. The time of each file that is read counts for the store's stamp."""

    def __init__(self, path: str) -> None:
        self._path = path

    @staticmethod
    def recognises(entry: Path | os.DirEntry[str]) -> bool:
        return entry.is_dir() and any(Path(entry, name).exists() for name in _MARKS)

    def open_root(self, zarr: Any) -> Any:
        return zarr.open(Path(self._path), mode="r")

    def close(self) -> None:
        """Do nothing, since no file stays open."""

    def has(self, key: str) -> bool:
        return Path(self._path, key).exists()

    def read(self, key: str) -> bytes | None:
        """Return a file's content, or None if the store lacks it."""
        try:
            with open(f"{self._path}/{key}", "rb", buffering=0) as file:  # noqa: PTH123
                content = file.readall()
                note_part(self._path, os.fstat(file.fileno()))
                return content
        except FileNotFoundError:
            self.note_read(key)
            return None

    def note_read(self, key: str) -> None:
        """Note when a file was changed. For a missing one, its folder tells when it went."""
        for part in (Path(key), *Path(key).parents):
            with suppress(FileNotFoundError):
                note_part(self._path, Path(self._path, part).stat())
                break


class ZipStore:
    """A store in a zip file, at its top or in one folder, as `zip -r` leaves it."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._opened: Any = None

    @staticmethod
    def recognises(entry: Path | os.DirEntry[str]) -> bool:
        if not (entry.name.lower().endswith(".zip") and entry.is_file()):
            return False
        with suppress(OSError, BadZipFile):
            return ZipStore(os.fspath(entry))._archive()[1] is not None
        return entry.name.lower().endswith(".zarr.zip")

    def open_root(self, zarr: Any) -> Any:
        folder = self._archive()[1] or ""
        self._opened = zarr.storage.ZipStore(self._path, mode="r")
        return zarr.open(self._opened, mode="r", path=folder.rstrip("/"))

    def close(self) -> None:
        if self._opened is not None:
            self._opened.close()
            self._opened = None

    def has(self, key: str) -> bool:
        archive, folder = self._archive()
        return f"{folder}{key}" in archive.NameToInfo

    def read(self, key: str) -> bytes | None:
        """Return a file's content, or None if the store lacks it."""
        archive, folder = self._archive()
        with suppress(KeyError):
            return archive.read(f"{folder}{key}")
        return None

    def note_read(self, key: str) -> None:
        """Do nothing, since any change shows in the zip file's own stamp."""

    def _archive(self) -> tuple[ZipFile, str | None]:
        return _open_archive(Stamp.of(self._path), os.getpid())


@lru_cache(maxsize=16)
def _open_archive(stamp: Stamp, process: int) -> tuple[ZipFile, str | None]:
    """Return an open zip file and the store's folder in it, if there is one.

    The list of members may be long, so it is kept between reads. Each process has its own, since
    forks would share the position in the file.
    """
    archive = ZipFile(stamp.path)
    tops = {name.partition("/")[0] + "/" for name in archive.NameToInfo} - {"__MACOSX/"}
    for folder in ["", *tops] if len(tops) == 1 else [""]:
        if any(folder + mark in archive.NameToInfo for mark in _MARKS):
            return archive, folder
    return archive, None
