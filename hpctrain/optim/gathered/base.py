"""The base class of optimizers that update from each rank's gradients, gathered on one rank."""

import copy
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from keyword import iskeyword
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from hpctrain.base.checker import POSITIVE, Keys, Value, checked, rule_like
from hpctrain.base.collectives import Communicator, Team, run_on_all, run_on_root
from hpctrain.base.errors import InputError, require_at_least
from hpctrain.optim.gathered import rows

Parameters = TypeVar("Parameters")
Contribution = TypeVar("Contribution")
Result = TypeVar("Result")


class GatheredOptimizer(ABC):
    """Gathers every rank's gradients on the root, updates there, and broadcasts the parameters.

    `comm` is an mpi4py communicator, or None for one rank without MPI. A subclass names its
    hyperparameters in `initialize_defaults`, may check them in `set_hyperparameter` and
    `validate`, and moves the parameters in `update`. What it keeps in the dict `state` is saved.
    """

    uses_jacobian: ClassVar[bool] = False
    """Whether `step` takes predictions' Jacobian rows and errors instead of loss gradients."""
    lr: float | None = None
    _checked_keys: ClassVar[Keys] = Keys({})
    _team: Team | None = None  # If set, all its ranks call `update`, and each does a share.

    def __init__(
        self,
        comm: Communicator | None = None,
        *,
        root: int = 0,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        **hyperparameters: object,
    ) -> None:
        ranks = 1 if comm is None else comm.size
        if root not in range(ranks):
            raise InputError(f"root must be a rank from 0 to {ranks - 1}, not {root!r}.")
        self.comm, self.root = comm, int(root)
        self.clip_norm = None if clip_norm is None else checked("clip_norm", POSITIVE, clip_norm)
        self.clip_value = (
            None if clip_value is None else checked("clip_value", POSITIVE, clip_value)
        )
        self.state: dict[str, Any] = {}
        self._size = 0
        self.initialize_defaults()
        given = [(_key(name), value) for name, value in hyperparameters.items()]
        for key, value in self._keys().read(type(self).__name__, given).items():
            self.set_hyperparameter(key, value)
        self.validate()

    @abstractmethod
    def initialize_defaults(self) -> None:
        """Set one attribute for each hyperparameter, which makes it a key of that type."""

    def set_hyperparameter(self, key: str, value: Value) -> None:
        """Take one value that the user gave. It already has its default's type."""
        setattr(self, f"{key}_" if iskeyword(key) else key, value)

    def validate(self) -> None:  # noqa: B027 (not every subclass has something to check)
        """Raise InputError if the hyperparameters, now all set, cannot be used."""

    @abstractmethod
    def update(
        self, parameters: np.ndarray, gradients: np.ndarray, losses: np.ndarray, weights: np.ndarray
    ) -> np.ndarray | None:
        """Change the n parameters in place, or return new ones. Only the root calls this.

        All arrays are float64. `gradients` is m by n: the rows of the ranks that take part, in
        rank order. `losses` and `weights` have one value for each row.
        """

    def prepare(self, sizes: Sequence[int], updates_per_epoch: int | None = None) -> None:
        """Say how many parameters each layer has, before the first step. Collective."""

        def plan(_: object) -> None:
            require_at_least(1, updates_per_epoch=updates_per_epoch)
            for size in sizes:
                require_at_least(0, size=size)
            layers = [int(size) for size in sizes if size]
            if not layers:
                raise InputError("prepare needs the size of at least one layer with parameters.")
            self._require_size(sum(layers))
            self._plan(layers, updates_per_epoch)
            self._size = sum(layers)

        self._through_root(lambda: None, plan)

    def step(
        self,
        parameters: Parameters,
        gradients: ArrayLike | None,
        loss: ArrayLike | None,
        update_flag: bool = True,
        count: float | None = None,
        *,
        weights: ArrayLike | None = None,
    ) -> Parameters:
        """Update the flat array `parameters` in place on every rank, and return it. Collective.

        `gradients` is one vector or m rows. `loss` is a number or m signed errors, reference
        minus prediction. `count` is how many samples the gradients stand for, by default one for
        each row; m Jacobian rows always stand for m. `weights` multiplies each row's share.
        A rank whose flag is off, or that has no rows, may pass None for `gradients` and `loss`.
        Only the root's parameters count. If no rank takes part, nothing changes anywhere.
        """

        def contribute() -> tuple[int, rows.GradientRows | None]:
            size = len(rows.writable_view(parameters))
            if not update_flag:
                return size, None
            jacobian = self.uses_jacobian
            return size, rows.checked_rows(size, gradients, loss, count, weights, jacobian)

        def combine(parts: list[tuple[int, rows.GradientRows | None]]) -> np.ndarray | None:
            if len(sizes := sorted({size for size, _ in parts})) > 1:
                raise InputError(f"Every rank must pass as many parameters, not {sizes}.")
            self._require_size(sizes[0])
            active = [part for _, part in parts if part is not None]
            return self._updated(rows.writable_view(parameters), active) if active else None

        updated = self._through_root(contribute, combine)
        if updated is not None:
            rows.writable_view(parameters)[:] = updated
        return parameters

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of what a resumed run needs besides the keys. Only the root's matters."""
        saved = {"kind": type(self).__name__, "size": self._size, "state": self.state}
        return copy.deepcopy(saved | ({} if self.lr is None else {"lr": float(self.lr)}))

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go on from `state_dict()`, before or after `prepare`. Only the root needs to."""
        if saved.get("kind") != type(self).__name__:
            raise InputError(
                f"The saved state belongs to {saved.get('kind')}, not to {type(self).__name__}. "
                "Use the optimizer that saved it, or start afresh."
            )
        if "lr" in saved:
            self.lr = saved["lr"]
        if self._team or self._is_root:
            if saved["size"]:
                self._require_size(saved["size"])
                self._size = saved["size"]
            self.state = copy.deepcopy(saved["state"])

    @classmethod
    def _keys(cls) -> Keys:
        """Return the keys that `initialize_defaults` sets, and those for clipping."""
        probe = cls.__new__(cls)
        probe.state = {}
        probe.initialize_defaults()
        rules = {
            _key(name): rule_like(default)
            for name, default in vars(probe).items()
            if not name.startswith("_") and isinstance(default, Value | None)
        }
        clipping = {"clip_norm": POSITIVE, "clip_value": POSITIVE}
        return Keys({**rules, **cls._checked_keys.rules, **clipping}, cls._checked_keys.aliases)

    @property
    def _is_root(self) -> bool:
        return self.comm is None or self.comm.rank == self.root

    def _through_root(
        self,
        contribute: Callable[[], Contribution],
        combine: Callable[[list[Contribution]], Result],
    ) -> Result:
        """Every rank contributes, the root combines, and every rank gets the result."""
        comm = self.comm
        if comm is None or comm.size == 1:
            return combine([contribute()])
        mine = run_on_all(comm, contribute, _naming_the_rank)
        if self._team:
            everyone = comm.allgather(mine)
            return comm.bcast(run_on_all(comm, lambda: combine(everyone), _as_it_is), self.root)
        gathered = comm.gather(mine, self.root) or []
        return run_on_root(comm, lambda: combine(gathered), self.root, _as_it_is)

    def _gather_state(self) -> None:  # noqa: B027
        """Bring a team's state to the root, for `state_dict`. Collective."""

    def _plan(self, layers: list[int], updates_per_epoch: int | None) -> None:  # noqa: B027
        """Do the root's part of `prepare`."""

    def _require_size(self, size: int) -> None:
        if self._size and size != self._size:
            raise InputError(
                f"This optimizer is set up for {self._size:,} parameters, not {size:,}. "
                "Make a new one for another model."
            )

    def _updated(self, current: np.ndarray, parts: list[rows.GradientRows]) -> np.ndarray:
        if not np.isfinite(current).all():
            raise InputError("NaN or infinity in parameters. Check how they were initialized.")
        gathered = rows.joined(parts)
        clip = rows.clip_errors if self.uses_jacobian else rows.clip_mean
        clip(gathered, self.clip_norm, self.clip_value)
        working = current.astype(np.float64)
        returned = self.update(working, *gathered)
        self._size = len(current)
        with np.errstate(over="ignore"):
            updated = np.asarray(working if returned is None else returned, dtype=current.dtype)
        if updated.shape != current.shape:
            raise InputError(f"update must return shape {current.shape}, not {updated.shape}.")
        if not np.isfinite(updated).all():
            raise InputError(
                f"{type(self).__name__}'s update gave NaN or infinity, so the parameters were left "
                "unchanged. Standardize the data or take smaller steps."
            )
        return updated


def _as_it_is(rank: int, error: BaseException) -> Exception:
    """Return the error itself if it survives pickling, and otherwise one with its message."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _naming_the_rank(rank: int, error: BaseException) -> Exception:
    if isinstance(error, InputError):
        return InputError(f"On rank {rank}: {error}")
    return _as_it_is(rank, error)


def _key(name: str) -> str:
    """Return the key for an attribute or argument, such as `lambda` for `lambda_`."""
    return name[:-1] if name.endswith("_") and iskeyword(name[:-1]) else name
