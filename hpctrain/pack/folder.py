"""The output folder: new shards are staged out of sight, then replace an earlier pack's."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py

from hpctrain.base import atomic
from hpctrain.base.errors import InputError, listing
from hpctrain.data.sources.paths import REPLACING, SHARD_NAME, is_data

SIGNATURE = {"written_by": "hpctrain pack"}


class OutputFolder:
    """The folder for the shards. It is refused if they would harm or mix with other data there."""

    def __init__(self, path: Path, sources: Sequence[Path]) -> None:
        self.path = path
        self._swap = path / REPLACING
        if path.exists() and not path.is_dir():
            raise InputError(f"--out {path} is a file, but it must be a folder.")
        if self._swap.exists():
            raise self._busy()
        # Unlike `Path.resolve`, this passes over a loop of links, which opening then names.
        at_risk = set(map(os.path.realpath, [path, *self._earlier_shards()]))
        for source in sources:
            if at_risk.intersection(map(os.path.realpath, [source, *source.glob("*")])):
                raise InputError(f"Packing into {path} would change {source}. Give another --out.")

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Lend a hidden folder. If the block fails, nothing is left of the attempt."""
        created = [folder for folder in [self.path, *self.path.parents] if not folder.exists()]
        staging = atomic.partial_name(self.path / "pack")
        try:
            staging.mkdir(0o700, parents=True)  # The shards get their permissions at the end.
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            for folder in created:
                with suppress(OSError):  # It holds shards.
                    folder.rmdir()

    def replace_shards(self, staged: Sequence[Path]) -> int:
        """Move all old shards out, then all new ones in, and return how many were old."""
        try:
            self._swap.mkdir()  # Also a lock, on any file system.
        except FileExistsError:
            raise self._busy() from None
        moved: list[tuple[Path, Path]] = []
        try:
            old = self._earlier_shards()
            _hand_down_permissions(old, staged)
            # The first shard goes first and comes last, so that readers see any set between as
            # one with a gap.
            for shards, folder in ((old, self._swap), (staged[::-1], self.path)):
                for shard in shards:
                    moved.append((shard, folder / shard.name))
                    shard.rename(folder / shard.name)
        except BaseException:
            for origin, destination in reversed(moved):
                with suppress(FileNotFoundError):
                    destination.rename(origin)
            self._swap.rmdir()
            raise
        for left_by_a_killed_pack in self.path.glob(".pack.*.partial"):
            shutil.rmtree(left_by_a_killed_pack, ignore_errors=True)
        shutil.rmtree(self._swap)
        return len(old)

    def _earlier_shards(self) -> list[Path]:
        """Return the shards of an earlier pack, and refuse other files that training would read."""
        visible = sorted(path for path in self.path.glob("*") if not path.name.startswith("."))
        files = [path for path in visible if SHARD_NAME.fullmatch(path.name) or is_data(path)]
        if foreign := [path.name for path in files if not _was_packed(path)]:
            raise InputError(
                f"{self.path} holds {listing(foreign, most=3)}, which pack did not write and "
                "training would mix with the new shards. Give another --out."
            )
        return files

    def _busy(self) -> InputError:
        return InputError(
            f"Another pack is replacing the shards in {self.path}, or was killed while it did. "
            f"If none is running, delete {self._swap} and pack again."
        )


def _hand_down_permissions(old: Sequence[Path], new: Sequence[Path]) -> None:
    """Give all new shards the permissions of the most private old one, since rows move about."""
    if old:
        model = min(old, key=lambda shard: (shard.stat().st_mode & 0o044).bit_count())
        for shard in new:
            atomic.copy_permissions(model, shard)


def _was_packed(path: Path) -> bool:
    if path.is_symlink() or not SHARD_NAME.fullmatch(path.name):
        return False
    with suppress(OSError), h5py.File(path, "r", locking=False) as file:
        return all(str(file.attrs.get(key)) == value for key, value in SIGNATURE.items())
    return False
