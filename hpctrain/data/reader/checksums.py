"""A checksum for each block of data that streams, which tells a touched file from a changed one.

Taking them reads the data once. They are kept in the user's cache, and taken again only for the
files whose size or times have changed since.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from hpctrain.base import atomic
from hpctrain.base.collectives import Communicator, run_on_all, run_on_root
from hpctrain.base.errors import InputError
from hpctrain.base.version import __version__
from hpctrain.data.order import RULES_BY_VERSION
from hpctrain.data.reader.catalog import Catalog
from hpctrain.data.reader.digests import checksum, digest
from hpctrain.data.reader.reading import Table
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.windows import with_frames
from hpctrain.data.sizing import ceil_div, share
from hpctrain.data.sources.scan import ScannedFile
from hpctrain.data.sources.source import Stamp, changed, require_unchanged, stamps_now

FEWEST_CACHED_BYTES = 2**28  # Less is read in a moment.

# These shape the blocks, and so the digests that runs have stored. They are not the job's own.
_BUDGET, _RULES = 2**28, RULES_BY_VERSION[2]

_UNKNOWN = -1
_BLOCKS_PER_TURN = 1024  # On each rank. After a turn, the cache has what was read so far.
_MOST_TURNS = 64


@dataclass
class ChecksumPass:
    """A pass over all values for their checksums, which its caller may stop early.

    Attributes:
        should_stop: Asked before each block, on each rank.
        was_stopped: Whether checksums are missing because some rank was told to stop.
        has_cached_more: Whether this rank stored new checksums, which a later job need not take.
    """

    should_stop: Callable[[], bool] = lambda: False
    was_stopped: bool = False
    has_cached_more: bool = False


class Checksums:
    """The checksums of a catalog's blocks, as far as they have been taken."""

    def __init__(self, catalog: Catalog) -> None:
        outputs = {name: with_frames(output, None) for name, output in catalog.outputs.items()}
        rows = Selection.first(len(catalog))
        self._table = Unchecked(catalog, rows, outputs, _BUDGET, rules=_RULES)
        self._files, self._edges = catalog.files, self._table.blocks.edges
        self._owners = catalog.file_edges.searchsorted(self._edges[:-1], "right") - 1
        self._sums = np.full(len(self._edges) - 1, _UNKNOWN)
        # For each touched file: its latest stamps, and the blocks that were compared under them.
        self._compared: dict[str, tuple[tuple[Stamp, ...], set[int]]] = {}

    def take(self, rows: Selection, comm: Communicator, this_pass: ChecksumPass) -> None:
        """Take the missing checksums of the blocks that hold these rows. Collective."""
        blocks = self._blocks_of(rows)
        run_on_all(comm, partial(self._require_as_scanned, _my_share(blocks, comm)))
        if (self._sums[blocks] == _UNKNOWN).any():
            self._complete(blocks, comm, this_pass)

    def digest_of(self, rows: Selection) -> str:
        """Return the digest of the blocks that hold these rows, after a whole `take` of them."""
        return digest(self._sums[self._blocks_of(rows)])

    def vouches_for(self, file: ScannedFile, rows: Iterable[np.ndarray]) -> bool:
        """Return whether rows that were just read are known to be as they were at first.

        False means that the file was touched and the rows are still the same, but that this read
        may have met a writer. If they differ, it raises DataChanged.
        """
        if (now := stamps_now(file.stamps)) == file.stamps:
            return True
        pairs = list(zip(file.stamps, now, strict=True))
        require_unchanged(old for old, new in pairs if old.size != new.size)
        stamps, compared = self._compared.get(file.path, ((), set()))
        if stamps != now:
            _, compared = self._compared[file.path] = now, set()
        blocks = np.unique(self._edges.searchsorted(np.concatenate(list(rows)), "right") - 1)
        new_blocks = sorted(set(blocks.tolist()) - compared)
        if not all(map(self._is_as_before, new_blocks)):
            raise changed(next(old.path for old, new in pairs if old != new))
        compared.update(new_blocks)
        return not new_blocks

    def _blocks_of(self, rows: Selection) -> np.ndarray:
        return np.flatnonzero(np.diff(rows.positions_of(self._edges)))

    def _require_as_scanned(self, blocks: np.ndarray) -> None:
        numbers, firsts = np.unique(self._owners[blocks], return_index=True)
        for number, some in zip(numbers.tolist(), np.split(blocks, firsts)[1:], strict=True):
            self.vouches_for(self._files[number], [self._edges[some]])

    def _is_as_before(self, block: int) -> bool:
        with suppress(InputError):
            return self._sums[block] != _UNKNOWN and self._sums[block] == self._checksum(block)
        return False

    def _checksum(self, block: int) -> int:
        found = 0
        for values in self._table.read(*self._edges[block : block + 2].tolist()).values():
            found = checksum(values, found)
        return found

    def _complete(self, blocks: np.ndarray, comm: Communicator, this_pass: ChecksumPass) -> None:
        cache = self._cache(comm)
        if cache and (kept := run_on_root(comm, partial(cache.read, self._owners))) is not None:
            self._sums = np.where(self._sums == _UNKNOWN, kept, self._sums)
        if not len(missing := blocks[self._sums[blocks] == _UNKNOWN]):
            return
        turns = min(ceil_div(len(missing), _BLOCKS_PER_TURN * comm.size), _MOST_TURNS)
        for turn in np.array_split(missing, turns):
            read = partial(self._first_checksums, _my_share(turn, comm), this_pass.should_stop)
            mine = run_on_all(comm, read)
            self._sums[turn] = [one for theirs in comm.allgather(mine) for one in theirs]
            is_known = self._sums[turn] != _UNKNOWN
            if cache and comm.rank == 0 and is_known.any():
                this_pass.has_cached_more |= cache.write(self._sums)
            if not is_known.all():
                this_pass.was_stopped = True
                return

    def _first_checksums(self, blocks: np.ndarray, should_stop: Callable[[], bool]) -> list[int]:
        try:
            return [_UNKNOWN if should_stop() else self._checksum(n) for n in blocks.tolist()]
        finally:
            for number in np.unique(self._owners[blocks]).tolist():
                require_unchanged(self._files[number].stamps)

    def _cache(self, comm: Communicator) -> "_Cache | None":
        if len(self._table) * self._table.blocks.row_bytes < FEWEST_CACHED_BYTES:
            return None
        mine = self._files[comm.rank :: comm.size]
        states = np.empty(len(self._files), "S64")
        for rank, theirs in enumerate(comm.allgather(run_on_all(comm, partial(_states, mine)))):
            states[rank :: comm.size] = theirs
        what = __version__, [file.path for file in self._files], self._table.outputs
        return _Cache(hashlib.sha256(ascii(what).encode() + self._edges.data).hexdigest(), states)


class Unchecked(Table):
    """A table that reads whatever the files hold now."""

    def _vouches_for(self, file: ScannedFile, rows: Iterable[np.ndarray]) -> bool:
        return True


class _Cache:
    """The checksums of one data set between jobs. Without the cache, starting is only slower."""

    def __init__(self, key: str, states: np.ndarray) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        self._path, self._states = home / "hpctrain/checksums" / f"{key}.npz", states

    def read(self, owners: np.ndarray) -> np.ndarray | None:
        """Return the stored checksums of unchanged files. `owners` has each block's file."""
        errors = (OSError, RuntimeError, ValueError, KeyError, EOFError, BadZipFile)
        with suppress(*errors), np.load(self._path.expanduser()) as kept:
            return np.where((kept["states"] == self._states)[owners], kept["sums"], _UNKNOWN)
        return None

    def write(self, sums: np.ndarray) -> bool:
        """Store the checksums, and return whether that worked."""
        with suppress(OSError, RuntimeError):  # The latter is for a user without a home.
            path = self._path.expanduser()
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with atomic.replacing(path) as draft, draft.open("wb") as file:
                np.savez(file, states=self._states, sums=sums)
            return True
        return False


def _my_share(blocks: np.ndarray, comm: Communicator) -> np.ndarray:
    mine = share(len(blocks), comm.rank, comm.size)
    return blocks[mine.start : mine.stop]


def _states(files: list[ScannedFile]) -> list[str]:
    """Return a digest of each file that any write changes, even one that puts its time back."""
    found = []
    for file in files:
        state = hashlib.sha256()
        for path in _parts_of(file):
            status = path.stat()
            state.update(f"{path!a} {status.st_size} {status.st_mtime_ns} ".encode())
            state.update(f"{status.st_ctime_ns}\n".encode())
        found.append(state.hexdigest())
    return found


def _parts_of(file: ScannedFile) -> Iterable[Path]:
    """Yield the files that hold a shard's values. A store has them in its arrays' folders."""
    arrays = sorted({column.storage.path for group in file.groups for column in group.columns})
    for path in (Path(stamp.path) for stamp in file.stamps):
        yield path
        if path.is_dir():
            for folder in [path / name for name in arrays if (path / name).is_dir()] or [path]:
                yield from sorted(part for part in folder.rglob("*") if part.exists())
