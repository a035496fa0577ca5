"""The files in which each rank saves its share of the tensors that are divided among the ranks.

They are safetensors files in the run's folder `shares`, named by their content, so frozen or
unchanged weights are written once. A checkpoint or a `model.pt` has an outline in place of each
such tensor, and lists its files under `shares`. It is written last, and so names only whole files.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic, sleep
from typing import Any
from uuid import uuid4

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hpctrain.base import atomic
from hpctrain.distributed.broadcast import byte_view
from hpctrain.distributed.group import Group
from hpctrain.distributed.shares import InPieces, Keys, Piece, Share, replaced, with_shares
from hpctrain.models.scaled import State
from hpctrain.runs import saving, upgrade
from hpctrain.runs.folder import RunFolder
from hpctrain.runs.saving import Damaged

FOLDER = "shares"
_NAME = re.compile(r"[0-9a-f]{32}\.safetensors")
_OUTLINE = "tensor in shares"


class ShareWriter:
    """Writes one rank's shares."""

    def __init__(self, run: Path, group: Group) -> None:
        self._folder, self._group = run / FOLDER, group
        self._known_whole: set[str] = set()

    def is_seen_by_all(self, seconds: float) -> bool:
        """Return whether all ranks see a new file of rank 0's within that time. Collective.

        An older file would prove nothing, since a node's own disk may hold an earlier attempt.
        """
        mark = self._folder / self._group.bcast(f".{uuid4().hex}")
        if self._group.rank == 0:
            with suppress(OSError):  # Then no rank sees it.
                self._folder.mkdir(exist_ok=True)
                mark.touch()
        self._group.allgather(None)  # A file system may remember that a name was missing.
        deadline = monotonic() + seconds
        while not (is_seen := mark.exists()) and monotonic() < deadline:
            sleep(0.2)
        everyone = self._group.allgather(is_seen)
        if self._group.rank == 0:
            with suppress(OSError):
                mark.unlink()
                self._folder.rmdir()  # if it is empty
        return all(everyone)

    def take_out(self, state: State, frozen: Collection[str], like: Path | None) -> State:
        """Write all ranks' shares, and return the state with outlines in their place. Collective.

        `frozen` names the weights that are not trained. The files get the permissions of `like`.
        An OSError of any rank is raised on all.
        """
        sets: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)

        def outline(keys: Keys, share: Share) -> State:
            kind = f"frozen {keys[0]}" if keys[-1] in frozen else str(keys[0])
            # Weights keep their names wherever they stand, so that equal sets give equal files.
            name = "/".join(map(str, keys[1:] if kind == "optimizers" else keys[-1:]))
            sets[kind].update({f"{name}@{start}": v for start, v in share.own if len(v)})
            return {_OUTLINE: (kind, name, tuple(share.shape), share.dtype, share.stride)}

        rest = replaced(with_shares(state), lambda value: isinstance(value, Share), outline)
        try:
            mine: Any = {kind: self._write(some, like) for kind, some in sets.items() if some}
        except OSError as error:
            mine = error
        everyone = self._group.allgather(mine)
        if failure := next((one for one in everyone if isinstance(one, OSError)), None):
            raise failure
        return dict(
            rest, shares={kind: [of[kind] for of in everyone if kind in of] for kind in sets}
        )

    def _write(self, tensors: Mapping[str, Tensor], like: Path | None) -> str:
        # As bytes, since safetensors lacks some types, and refuses tied weights.
        content = _unshared({name: byte_view(values) for name, values in tensors.items()})
        name = _name_for((key, content[key]) for key in sorted(content))
        path = self._folder / name
        if not (path.exists() and (name in self._known_whole or _is_whole(path))):
            self._folder.mkdir(exist_ok=True)
            with atomic.replacing(path, like) as draft:
                mode = draft.stat().st_mode
                try:
                    save_file(content, draft)
                except SafetensorError as error:
                    code = re.search(r"os error (\d+)", str(error))
                    raise OSError(int(code[1]) if code else 0, str(error)) from None
                draft.chmod(mode)  # The library puts a file of its own in its place.
        self._known_whole.add(name)
        return name


class _ShareFiles:
    """The files of one set of tensors. Their tables of contents are read when first needed."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths
        self._places: dict[str, list[tuple[int, int, Path, str]]] | None = None

    def pieces(self, name: str, dtype: torch.dtype, start: int, stop: int) -> Iterator[Piece]:
        for first, size, path, key in self._table().get(name, ()):
            low, high = max(start, first), min(stop, first + size // dtype.itemsize)
            if low < high:
                part = slice((low - first) * dtype.itemsize, (high - first) * dtype.itemsize)
                with _opened(path) as file:
                    yield low, file.get_slice(key)[part].clone().view(dtype)

    def _table(self) -> dict[str, list[tuple[int, int, Path, str]]]:
        if self._places is None:
            self._places = defaultdict(list)
            for path in self._paths:
                with _opened(path) as file:
                    for key in file.keys():  # noqa: SIM118  # It is no dict.
                        name, _, first = key.rpartition("@")
                        (size,) = file.get_slice(key).get_shape()
                        self._places[name].append((int(first), size, path, key))
        return self._places


class _Stored(InPieces):
    def __init__(self, files: _ShareFiles, name: str, *form: Any) -> None:
        super().__init__(*form)
        self._files, self._name = files, name

    def pieces(self, start: int, stop: int) -> Iterator[Piece]:
        return self._files.pieces(self._name, self.dtype, start, stop)


def put_back(state: State, run: Path) -> State:
    """Return a stored state with an `InPieces` for each outline. No value is read yet."""
    if not state["shares"]:
        return state
    files = {kind: _ShareFiles(_paths(names, run)) for kind, names in state["shares"].items()}

    def stored(_: Keys, outline: State) -> _Stored:
        kind, *description = outline[_OUTLINE]
        return _Stored(files[kind], *description)

    return dict(replaced(state, lambda v: isinstance(v, dict) and _OUTLINE in v, stored))


def are_in_sight(listed: Mapping[str, list[str]], run: Path) -> bool:
    """Return whether this rank sees the files that a state lists under `shares`."""
    return all(map(Path.exists, _paths(names_in(listed), run)))


def without_shares(state: object) -> Any:
    """Return the part of a state that stays in the checkpoint itself."""
    return replaced(with_shares(state), lambda v: isinstance(v, Share), lambda *_: None)


def require_whole(listed: Mapping[str, list[str]], run: Path) -> None:
    """Check the files that a state lists under `shares` against their names."""
    for path in _paths(names_in(listed), run):
        if not _is_whole(path):
            raise Damaged(
                f"{path} is {'damaged' if path.exists() else 'missing'}. It holds one rank's share "
                f"of the saved tensors, so copy a run together with its folder {FOLDER}."
            )


def names_in(listed: Mapping[str, list[str]]) -> set[str]:
    return {name for names in listed.values() for name in names}


def remove_unused(run: Path) -> None:
    """Remove the files that nothing in the run names. No rank may be writing."""
    folder, in_use = RunFolder(run), set[str]()
    if not (run / FOLDER).is_dir():
        return
    for path in [*run.glob("*.pt"), *folder.checkpoints.glob("*.pt")]:  # also the user's copies
        try:
            newest = max(upgrade.MODEL_FORMAT, upgrade.CHECKPOINT_FORMAT)
            in_use |= names_in(saving.read(path, newest, mapped=True).get("shares", {}))
        except Damaged:
            continue
        except Exception:  # The file may need any of them.
            return
    for path in (run / FOLDER).glob("*"):
        if path.name.startswith(".") or (_NAME.fullmatch(path.name) and path.name not in in_use):
            path.unlink(missing_ok=True)


def _paths(names: Iterable[str], run: Path) -> list[Path]:
    if not all(_NAME.fullmatch(str(name)) for name in names):
        raise Damaged(f"A file in {run} names shares that were not written by hpctrain.")
    return [run / FOLDER / name for name in names]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise Damaged(f"Cannot read {path}: {error}. All ranks must see that folder.") from None


def _is_whole(path: Path) -> bool:
    def entries(keys: list[str]) -> Iterator[tuple[str, Tensor]]:
        for key in keys:
            with _opened(path) as file:  # anew each time, so that one tensor is mapped at once
                yield key, file.get_tensor(key)

    try:
        with _opened(path) as file:
            keys = sorted(file.keys())
        return _name_for(entries(keys)) == path.name
    except Damaged:
        return False


def _name_for(entries: Iterable[tuple[str, Tensor]]) -> str:
    found = hashlib.sha256()
    for key, values in entries:
        found.update(f"{key} {len(values)}\n".encode())
        found.update(values.numpy().data)
    return f"{found.hexdigest()[:32]}.safetensors"


def _unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    seen: set[int] = set()
    for name, values in tensors.items():
        if values.data_ptr() in seen:
            tensors[name] = values.clone()
        seen.add(values.data_ptr())
        tensors[name] = torch.from_numpy(tensors[name].numpy())  # with a storage of its own
    return tensors
