"""A folder of checkpoints, of which any that has its name is whole."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from hpctrain import atomic
from hpctrain.data.sources.paths import natural_key
from hpctrain.log import logger
from hpctrain.runs import saving

FORMAT = 1


class Checkpoints:
    """The newest `keep` stay."""

    def __init__(self, folder: Path, keep: int = 1) -> None:
        self._folder, self._keep = folder, keep
        self._publisher = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def paths(self) -> list[Path]:
        """The newest first."""
        return sorted(self._folder.glob("step-*.pt"), key=lambda p: natural_key(p.name))[::-1]

    def newest(self, set_aside: bool = False) -> tuple[Path, bytes] | None:
        """The newest that is whole. With `set_aside`, damaged ones are renamed."""
        for path in self.paths():
            try:
                return path, saving.read_checked(path)
            except saving.Damaged as damage:
                logger.warning(f"{damage} It is passed over.")
                if set_aside:
                    path.replace(path.with_suffix(".damaged"))
        return None

    def save(self, step: int, state: Mapping[str, object], check: Callable[[], None]) -> None:
        """Write now, and sync in the background. `check` may still forbid publishing."""
        self.wait()
        self._folder.mkdir(exist_ok=True)
        for leftover in self._folder.glob(".*.partial"):
            leftover.unlink()
        target = self._folder / f"step-{step:09}.pt"
        partial = atomic.partial_name(target)
        try:
            saving.write({"format": FORMAT, **state}, partial)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise
        self._pending = self._publisher.submit(self._publish, partial, target, check)

    def wait(self) -> None:
        """Until the latest checkpoint is safe on the disk. Raises what kept it from that."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _publish(self, partial: Path, target: Path, check: Callable[[], None]) -> None:
        try:
            check()
            atomic.publish(partial, target)
        finally:
            partial.unlink(missing_ok=True)
        for old in [path for path in self.paths() if path != target][self._keep - 1 :]:
            old.unlink()
