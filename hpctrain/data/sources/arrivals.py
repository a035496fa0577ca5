"""Watches folders and patterns for files that are new and no longer being written."""

import glob
import os
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from time import monotonic, sleep, time
from typing import NamedTuple

from hpctrain.data.sources.file_states import FileState, is_open_for_writing, state_of
from hpctrain.data.sources.paths import SHARD_NAME, is_data
from hpctrain.data.sources.source import natural_key

QUIET_SECONDS = 5.0
_CLOCK_SKEW_SECONDS = 120.0  # between this host and a file server
_REVISITS_PER_LOOK = 64


class Arrival(NamedTuple):
    """A file that seems whole.

    Attributes:
        is_quiet: Whether it has stopped changing. A shard of `ShardWriter` is offered before that.
    """

    path: str
    state: FileState
    is_quiet: bool


class Arrivals:
    """Offers each file under some paths until it is set aside, and again whenever it changes.

    A look that finds nothing costs one listing, and a few calls of `stat` for earlier files.
    """

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = list(paths)
        self._seen: defaultdict[str, set[str]] = defaultdict(set)  # the names in each folder
        self._named: set[str] = set()  # files that a path names or matches, whatever they hold
        self._pending: dict[str, tuple[FileState | None, float]] = {}  # with when it was first so
        self._aside: OrderedDict[str, FileState | None] = OrderedDict()

    def look(self) -> list[Arrival]:
        """Return the files that may be taken in now, in natural order."""
        for path in (*self._unseen(), *self._changed()):
            self._pending[path] = None, 0.0
        arrivals = map(self._arrival, sorted(self._pending, key=natural_key))
        return [one for one in arrivals if one]

    def settle(self) -> None:
        """Wait once for the files that have only just been written, so that a look offers them."""
        if len(self.look()) < len(self._pending):
            sleep(QUIET_SECONDS)

    def present(self) -> list[str]:
        """Return all files of data that a first look would find, whether whole or not."""
        return [path for path in self._unseen() if path in self._named or is_data(Path(path))]

    def set_aside(self, path: str, state: FileState | None, is_final: bool = False) -> None:
        """Offer a file again only once its state differs, or with `is_final` never."""
        folder, name = os.path.split(path)
        self._seen[folder].add(name)
        self._pending.pop(path, None)
        if not is_final:
            self._aside[path] = state

    def _unseen(self) -> Iterator[str]:
        for given in self._paths:
            is_plain = os.path.lexists(given)
            for match in [given] if is_plain else glob.glob(given, recursive=True):  # noqa: PTH207
                folder, name = os.path.split(match.rstrip("/"))
                if name in self._seen[folder] and match not in self._seen:
                    continue
                if Path(match).is_dir() and not is_data(Path(match)):
                    yield from self._unseen_in(match.rstrip("/"))
                elif name not in self._seen[folder]:
                    self._seen[folder].add(name)
                    self._named.add(path := f"{folder}/{name}")
                    yield path

    def _unseen_in(self, folder: str) -> list[str]:
        with suppress(OSError):
            names, seen = os.listdir(folder), self._seen[folder]  # noqa: PTH208
            if not seen.issuperset(names):
                new = [name for name in names if name not in seen]
                seen.update(new)
                return [f"{folder}/{name}" for name in new if not name.startswith(".")]
        return []

    def _changed(self) -> list[str]:
        """Look again at the files that were set aside longest ago, and return the changed ones."""
        found = []
        for path in list(islice(self._aside, _REVISITS_PER_LOOK)):
            self._aside.move_to_end(path)
            if state_of(path) != self._aside[path]:
                del self._aside[path]
                found.append(path)
        return found

    def _arrival(self, path: str) -> Arrival | None:
        state, (before, since) = state_of(path), self._pending[path]
        if state is None or not (path in self._named or is_data(Path(path))):
            self.set_aside(path, state)
            return None
        if state != before:
            self._pending[path] = state, (since := monotonic())
        age = time() - state.modified / 1e9 - _CLOCK_SKEW_SECONDS
        is_quiet = max(age, monotonic() - since) >= QUIET_SECONDS
        if is_written_whole(path) or (is_quiet and not is_open_for_writing(path)):
            return Arrival(path, state, is_quiet)
        return None


def is_written_whole(path: str) -> bool:
    """Return whether a file has the name that `ShardWriter` gives a shard once it is complete."""
    return bool(SHARD_NAME.fullmatch(os.path.basename(path)))  # noqa: PTH119
