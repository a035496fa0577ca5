"""Frozen weights, which lie beside the checkpoints in files that are named by their content.

A checkpoint has None in their place, and under `frozen` the digest of the file for each of its sets
of weights. Weights that change or are unfrozen give another digest, so no file is ever outdated.
"""

import hashlib
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from hpctrain.base import atomic
from hpctrain.base.errors import InputError
from hpctrain.base.torch_compat import uncompiled_name
from hpctrain.distributed.broadcast import byte_view
from hpctrain.models.scaled import State
from hpctrain.runs import saving, upgrade

_NAME = re.compile(r"frozen-[0-9a-f]{32}\.pt")
_LEAST_BYTES = 1 << 20  # Less is not worth a second file.


def frozen_names(model: nn.Module) -> set[str]:
    """Return the stored names of the parameters that are not trained."""
    parameters = model.named_parameters(remove_duplicate=False)
    return {uncompiled_name(name) for name, values in parameters if not values.requires_grad}


class FrozenWeights:
    """The files of frozen weights in a run's folder of checkpoints."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._known_whole: set[Path] = set()

    def paths(self) -> list[Path]:
        return [path for path in self._folder.glob("frozen-*.pt") if _NAME.fullmatch(path.name)]

    def take_out(self, checkpoint: State, names: Collection[str], like: Path | None) -> State:
        """Return the checkpoint without the named weights, once those are safe on the disk.

        Their files get the permissions of the file `like`.
        """
        digests, rest = {}, _sets_of_weights(checkpoint)
        for kind, weights in rest.items():
            frozen = {n: w for n, w in (weights or {}).items() if n in names and _is_dense(w)}
            if sum(values.nbytes for values in frozen.values()) >= _LEAST_BYTES:
                digests[kind] = self._store(frozen, like)
                rest[kind] = weights | dict.fromkeys(frozen)
        return _with_sets_of_weights(checkpoint, rest) | {"frozen": digests}

    def put_back(self, checkpoint: State, mapped: bool = False) -> State:
        """Return a checkpoint of this folder with its frozen weights in their places."""
        sets, found = _sets_of_weights(checkpoint), {}
        for kind, digest in checkpoint["frozen"].items():
            if digest not in found:
                found[digest] = self._read(digest, mapped)
            sets[kind] = sets[kind] | found[digest]
        return _with_sets_of_weights(checkpoint, sets)

    def remove_unused(self, in_use: Collection[str]) -> None:
        """Remove the files that neither the digests `in_use` nor any checkpoint here names."""
        ours = set(self.paths())
        unused = ours - set(map(self._path, in_use))
        if not unused:
            return
        for path in set(self._folder.glob("*.pt")) - ours:  # also copies that the user keeps
            try:
                saved = saving.read(path, upgrade.CHECKPOINT_FORMAT, mapped=True)
            except saving.Damaged:
                continue
            except Exception:  # The file may need any of them.
                return
            unused -= set(map(self._path, saved.get("frozen", {}).values()))
        for path in unused:
            path.unlink(missing_ok=True)

    def _path(self, digest: str) -> Path:
        return self._folder / f"frozen-{digest}.pt"

    def _store(self, weights: dict[str, Tensor], like: Path | None) -> str:
        digest = _digest_of(weights)
        path = self._path(digest)
        if path not in self._known_whole:
            with suppress(InputError):
                saving.require_whole(path)
                self._known_whole.add(path)
        if not (path in self._known_whole and path.exists()):
            with atomic.replacing(path, like) as partial:
                saving.write({"format": upgrade.CHECKPOINT_FORMAT, "weights": weights}, partial)
            self._known_whole.add(path)
        if like:
            atomic.copy_permissions(like, path)
        return digest

    def _read(self, digest: str, mapped: bool) -> State:
        path = self._path(digest)
        if not _NAME.fullmatch(f"frozen-{digest}.pt"):
            raise InputError(f"A checkpoint in {self._folder} was not written by hpctrain.")
        try:
            saving.require_whole(path)
        except InputError as error:
            raise InputError(
                f"{error} It holds the frozen weights of the checkpoints beside it. Put it back, "
                "and copy the folder of checkpoints only as a whole."
            ) from None
        weights: State = saving.read(path, upgrade.CHECKPOINT_FORMAT, mapped)["weights"]
        return weights


def _sets_of_weights(checkpoint: State) -> State:
    trained = checkpoint["model"]["weights"]
    return {"model": trained, "best": checkpoint["best"], "average": checkpoint["average"]}


def _with_sets_of_weights(checkpoint: State, sets: State) -> State:
    return checkpoint | sets | {"model": checkpoint["model"] | {"weights": sets["model"]}}


def _is_dense(values: object) -> bool:
    """Whether a value is an ordinary tensor, all of which its shape, type and bytes describe."""
    if not isinstance(values, Tensor) or type(values) not in (Tensor, nn.Parameter):
        return False
    return values.layout == torch.strided and not values.is_quantized


def _digest_of(weights: dict[str, Tensor]) -> str:
    found = hashlib.sha256()
    for name, values in weights.items():
        found.update(f"{name} {list(values.shape)} {values.dtype}\n".encode())
        found.update(byte_view(values).numpy().data)
    return found.hexdigest()[:32]
