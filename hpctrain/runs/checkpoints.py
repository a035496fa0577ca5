"""Writes and reads checkpoints. A file gets its final name only once it is whole."""

import re
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import monotonic
from typing import cast

import torch
from torch import Tensor

from hpctrain.base import atomic
from hpctrain.base.log import is_disk_full, logger
from hpctrain.cluster.memory import available_memory
from hpctrain.data.sources.paths import natural_key
from hpctrain.distributed.broadcast import broadcast
from hpctrain.distributed.group import Group
from hpctrain.distributed.shares import broadcast_lazily, made_whole
from hpctrain.models.scaled import State
from hpctrain.runs import saving, share_files, upgrade
from hpctrain.runs.folder import RunFolder
from hpctrain.runs.frozen_weights import FrozenWeights

_NAME = re.compile(r"step-([0-9]{9}|[1-9][0-9]{9,})\.pt")  # exactly what `save` gives
_SHARE_OF_FREE_MEMORY = 0.25  # the node's other ranks count on the rest


class Checkpoints:
    """A run's folder of checkpoints, which keeps the newest `keep`.

    Attributes:
        seconds: From the start of the latest save until it was safe on the disk.
    """

    def __init__(self, folder: Path, keep: int = 1) -> None:
        self._folder, self._keep = folder, keep
        self._publisher = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._snapshots = Snapshots()
        self._frozen = FrozenWeights(folder)
        self.seconds: float | None = None

    def paths(self) -> list[Path]:
        """Return the checkpoints' paths, the newest first. Files of other names are the user's."""
        ours = (path for path in self._folder.glob("step-*.pt") if _NAME.fullmatch(path.name))
        return sorted(ours, key=lambda path: natural_key(path.name), reverse=True)

    def newest(self, set_aside: bool = False) -> Path | None:
        """Return the newest checkpoint that is whole. With `set_aside`, rename damaged ones."""
        for path in self.paths():
            try:
                saving.require_whole(path)
                if (self._folder.parent / share_files.FOLDER).exists():
                    listed = saving.read(path, upgrade.CHECKPOINT_FORMAT, True).get("shares", {})
                    share_files.require_whole(listed, self._folder.parent)
                return path
            except saving.Damaged as damage:
                logger.warning(f"{damage} It is passed over.")
                if set_aside:
                    path.replace(path.with_suffix(".damaged"))
        return None

    def save(
        self,
        step: int,
        state: State,
        frozen: Collection[str],
        check: Callable[[], None],
        wait: bool,
    ) -> None:
        """Save a checkpoint, in the background unless `wait` is set.

        If memory is too short for a copy of the state, the file is written now and only synced in
        the background.

        `frozen` names the weights that are not trained. `check` may still forbid publishing.
        """
        self.wait()
        self._frozen_names = frozen
        target, started = self._folder / f"step-{step:09}.pt", monotonic()
        state = {"format": upgrade.CHECKPOINT_FORMAT, "shares": {}, **state}
        copy = None if wait else self._snapshots.take(state)
        if copy is None:
            self._write(state, target)
        self._pending = self._publisher.submit(self._publish, copy, target, check, started)
        if wait:
            self.wait()

    def wait(self) -> None:
        """Wait until the latest checkpoint is safe on the disk, and raise any error of its save."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def most_private(self) -> Path | None:
        """Return the file whose permissions new weights get. A user's choice holds for all."""
        model = RunFolder(self._folder.parent).model
        weights = filter(Path.exists, [*self.paths()[:1], model, *self._frozen.paths()])
        return min(weights, key=lambda path: path.stat().st_mode & 0o077, default=None)

    def _write(self, state: State, target: Path) -> None:
        self._folder.mkdir(exist_ok=True)
        for leftover in self._folder.glob(".*.partial"):
            leftover.unlink()
        like = self.most_private()
        self._partial = atomic.new_draft(target, like)
        try:
            rest = self._frozen.take_out(state, self._frozen_names, like)
            self._frozen_in_use = list(rest["frozen"].values())
            saving.write(rest, self._partial)
        except BaseException as error:
            self._partial.unlink(missing_ok=True)
            # This save would remove them anyway. The newest stays until there is a newer one.
            spare = self.paths()[max(self._keep - 1, 1) :]
            if not (is_disk_full(error) and spare):
                raise
            for old in spare:
                old.unlink()
            self._frozen.remove_unused(())
            self._write(state, target)

    def _publish(
        self, unwritten: State | None, target: Path, check: Callable[[], None], started: float
    ) -> None:
        if unwritten is not None:
            self._write(unwritten, target)
        try:
            check()
            atomic.publish(self._partial, target)
        finally:
            self._partial.unlink(missing_ok=True)
        self.seconds = monotonic() - started
        for old in [path for path in self.paths() if path != target][self._keep - 1 :]:
            old.unlink()
        self._frozen.remove_unused(self._frozen_in_use)
        share_files.remove_unused(self._folder.parent)


def read(path: Path, mapped: bool = False) -> State:
    """Read a checkpoint of any version. If `mapped`, tensors are read only when they are used."""
    saved = _read_without_shares(path, mapped)
    return saved if mapped else made_whole(saved)


def _read_without_shares(path: Path, mapped: bool = False) -> State:
    saved = upgrade.checkpoint(saving.read(path, upgrade.CHECKPOINT_FORMAT, mapped))
    saved = FrozenWeights(path.parent).put_back(saved, mapped)
    return share_files.put_back(saved, path.parent.parent)


def read_on_root(group: Group, path: Path, for_other_ranks: Callable[[State], State]) -> State:
    """Read a checkpoint on rank 0, and send the other ranks what they need of it. Collective.

    They need no best weights. `for_other_ranks` gives their part of an optimizer's state. What of
    that state lies in files of shares stays there, as `InPieces`, if all ranks see those files.
    """
    state = group.run_on_all(lambda: {} if group.rank else _read_without_shares(path))
    listed = group.bcast(state.get("shares"))
    is_seen = all(group.allgather(share_files.are_in_sight(listed, path.parent.parent)))
    unread = {"optimizers": state.pop("optimizers")} if state and is_seen else {}
    state = group.run_on_all(partial(made_whole, state)) | unread
    optimizers = list(map(for_other_ranks, state.get("optimizers", ())))
    shared = broadcast(group, {**state, "optimizers": optimizers, "best": None})
    return shared if group.rank else state


def read_in_pieces(group: Group, path: Path) -> State:
    """Read a checkpoint for a sharded model, whose ranks take its large tensors one by one."""
    state = broadcast_lazily(
        group, group.run_on_all(lambda: {} if group.rank else read(path, True))
    )
    large = {name: state.pop(name) for name in ("optimizers", "average", "best")}
    weights = state["model"].pop("weights")
    state = made_whole(state)
    return state | large | {"model": state["model"] | {"weights": weights}}


class Snapshots:
    """Copies a job's state, so that it can be written while training changes the original.

    There is one copy at a time. Each reuses the memory of the last, since fresh pages cost the
    most.
    """

    def __init__(self) -> None:
        self._copies: list[Tensor] = []

    def take(self, state: State) -> State | None:
        """Return a storable copy of the state on the host, or None if memory is short."""
        tensors: dict[Hashable, Tensor] = {}  # tied weights are copied once, and stay tied
        saving.storable(state, lambda tensor: tensors.setdefault(_identity(tensor), tensor))
        spare = dict(enumerate(self._copies))
        needed = sum(map(_bytes, tensors.values())) - sum(map(_bytes, self._copies))
        if needed > 0 and needed > _SHARE_OF_FREE_MEMORY * available_memory():
            self._copies = []
            return None
        self._copies = [_copied(t, spare.pop(n, None)) for n, t in enumerate(tensors.values())]
        copies = dict(zip(tensors, self._copies, strict=True))
        return cast(State, saving.storable(state, lambda tensor: copies[_identity(tensor)]))


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized


def _identity(tensor: Tensor) -> Hashable:
    if not _is_plain(tensor):
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()


def _form(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, tensor.layout


def _bytes(tensor: Tensor) -> int:
    return tensor.nbytes if _is_plain(tensor) else 0


def _copied(tensor: Tensor, spare: Tensor | None) -> Tensor:
    tensor = tensor.detach()
    if spare is not None and _is_plain(tensor) and _form(spare) == _form(tensor):
        return spare.copy_(tensor)
    return tensor.to("cpu", copy=True)
