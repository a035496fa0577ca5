"""Optimizers that step, and keep the state of, only this rank's pieces of the parameters."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from hpctrain.base.errors import InputError
from hpctrain.base.torch_compat import copy_each
from hpctrain.data.sizing import in_lists
from hpctrain.distributed.group import Group
from hpctrain.distributed.shares import InPieces, Share, whole
from hpctrain.optim.builtin import FusedAdam, lie_alike, parameters_of
from hpctrain.parallel.buffer import GradientBuffer
from hpctrain.parallel.exchange import take_factor

State = dict[str, Any]

# Each value's update needs only its own gradient and state.
ELEMENTWISE = (
    FusedAdam, optim.Adam, optim.AdamW, optim.SGD, optim.RMSprop, optim.Adagrad, optim.Adadelta,
    optim.Adamax, optim.NAdam, optim.RAdam, optim.Rprop, optim.ASGD,
)  # fmt: skip
SHARED_MEMORY = (
    "shard_optimizer cannot update two parameters that share their memory. Tie weights by using "
    "one parameter twice, or set shard_optimizer to false."
)
_GATHERED_AT_ONCE = 16  # parameters


class _Piece(NamedTuple):
    """Consecutive values of one parameter, in memory order, that this rank updates."""

    number: int
    run: int
    part: slice
    values: Tensor  # what the optimizer takes for a parameter
    gradient: Tensor


class _Part(NamedTuple):
    """The state of a piece as it travels, and which of its entries belong on the device."""

    state: State
    on_device: set[str]


class OptimizerShard:
    """The part of the optimizers' work and state that belongs to this rank.

    `runs` are the ranges of the gradient buffer that this rank updates, one for each bucket.
    The optimizers stay the user's objects, with their groups and schedules. Only inside `step` do
    they hold pieces in place of parameters.
    """

    def __init__(
        self,
        group: Group,
        optimizers: Sequence[Optimizer],
        buffer: GradientBuffer,
        runs: Sequence[range],
    ) -> None:
        self._group, self._optimizers, self._buffer = group, optimizers, buffer
        self._numbers = {p: n for n, p in enumerate(buffer.parameters) if p.numel()}
        self._pieces: dict[Tensor, list[_Piece]] = {p: [] for p in self._numbers}
        for parameter, number in self._numbers.items():
            span, each = buffer.spans[number], 2 if parameter.is_complex() else 1
            for index, run in enumerate(runs):
                start, stop = max(run.start, span.start), min(run.stop, span.stop)
                if start < stop:
                    part = slice((start - span.start) // each, (stop - span.start) // each)
                    gradient = _in_memory_order(buffer.views[number])[part]
                    values = parameter.new_empty(0).detach()
                    self._pieces[parameter].append(_Piece(number, index, part, values, gradient))
        self._all = [piece for pieces in self._pieces.values() for piece in pieces]
        self._aliases = {parameter: parameter.new_empty(0) for parameter in self._numbers}
        self._states: list[dict[Tensor, State]] = []
        self._is_lent = False

    def prepare(self) -> None:
        """Take in any changes to the optimizers and parameters, before each update."""
        self._take_back()
        self._follow_parameters()

    def step(self, runs: Container[int], users: Sequence[float], factor: float) -> None:
        """Update the pieces of the used parameters in these runs, and put them in the buffer."""
        keywords = {"factor": factor} if take_factor(self._optimizers) else {}
        pieces = [piece for piece in self._all if piece.run in runs]
        for piece in pieces:
            gradient = piece.gradient if keywords else piece.gradient.mul_(factor)
            piece.values.grad = gradient.to(piece.values) if users[piece.number] else None
        for optimizer, state in zip(self._optimizers, self._states, strict=True):
            with self._holding_pieces(optimizer, state, runs):
                optimizer.step(**keywords)  # type: ignore[call-overload]
        copy_each([piece.gradient for piece in pieces], [piece.values for piece in pieces])

    def gather_state(self, everywhere: bool) -> None:
        """Give the optimizers their whole state, on all ranks or only on rank 0. Collective."""
        if not self._states:
            return
        for optimizer, state in zip(self._optimizers, self._states, strict=True):
            held = [p for p in parameters_of(optimizer) if p in self._numbers]
            for some in in_lists(held, _GATHERED_AT_ONCE):
                mine = [
                    (piece.number, piece.part.start, _on_host(state[piece.values]))
                    for parameter in some
                    for piece in self._pieces[parameter]
                    if state.get(piece.values)
                ]
                parts = defaultdict(list)
                gather = self._group.allgather if everywhere else self._group.gather
                for theirs in gather(mine) or ():
                    for number, start, its_state in theirs:
                        parts[number].append((start, its_state))
                for number, its_parts in parts.items():
                    in_order = [part for _, part in sorted(its_parts, key=lambda pair: pair[0])]
                    joined = _joined(in_order, self._buffer.views[number], to_device=everywhere)
                    optimizer.state[self._buffer.parameters[number]] = joined
        self._is_lent = not everywhere
        if everywhere:  # and so may be changed
            self._states = []

    @contextmanager
    def state_in_shares(self) -> Iterator[None]:
        """Give the optimizers a `Share` for each tensor of their state inside. Collective."""
        self._take_back()
        for optimizer, state in zip(self._optimizers, self._states, strict=True):
            held = [piece for piece in self._all if state.get(piece.values)]
            mine = {piece.number: _outline(state[piece.values]) for piece in held}
            for number, outline in chain(*(one.items() for one in self._group.allgather(mine))):
                parameter = self._buffer.parameters[number]
                if not optimizer.state.get(parameter):
                    own = {p.part.start: state[p.values] for p in self._pieces[parameter]}
                    optimizer.state[parameter] = _shares(outline, own, self._view_of(parameter))
        self._is_lent = True
        try:
            yield
        finally:
            self._take_back()

    def read_state(self) -> None:
        """Read this rank's pieces of a loaded state whose tensors are still in their files."""
        for optimizer in self._optimizers:
            for parameter in optimizer.state.keys() - self._numbers.keys():  # frozen ones
                state = optimizer.state[parameter]
                stored = {key: one for key, one in state.items() if isinstance(one, InPieces)}
                state.update({key: whole(one).to(parameter) for key, one in stored.items()})
        self._take_back()

    def _take_back(self) -> None:
        """Cut the optimizers' whole state into pieces, or drop it if it was a copy for a save."""
        if self._states and not self._is_lent:
            return
        states = []
        for optimizer in self._optimizers:
            states.append(state := defaultdict[Tensor, State](dict))
            for parameter in self._numbers.keys() & optimizer.state.keys():
                uncut, view = optimizer.state.pop(parameter), self._view_of(parameter)
                if not self._is_lent:
                    for piece in self._pieces[parameter]:
                        state[piece.values] = _cut(uncut, view, piece)
        self._states, self._is_lent = self._states or states, False  # type: ignore[assignment]

    def _follow_parameters(self) -> None:
        """Point the pieces to the parameters' memory, which other code may have replaced."""
        moved = [p for p, alias in self._aliases.items() if not p.is_set_to(alias)]
        if moved and overlap_in_memory(self._numbers):
            raise InputError(SHARED_MEMORY)
        for parameter in moved:
            values, view = parameter.detach(), self._view_of(parameter)
            if lie_alike(values, view):
                self._aliases[parameter] = values
            else:  # A copy for each step will do, as the parameter is filled from the buffer.
                values = torch.empty_like(view, dtype=parameter.dtype).copy_(values)
            for piece in self._pieces[parameter]:
                piece.values.data = _in_memory_order(values)[piece.part]

    @contextmanager
    def _holding_pieces(
        self, optimizer: Optimizer, state: dict[Tensor, State], runs: Container[int]
    ) -> Iterator[None]:
        groups, whole_state = optimizer.param_groups, optimizer.state
        parameters = [group["params"] for group in groups]
        try:
            optimizer.state = state  # type: ignore[assignment]
            for group in groups:
                pieces = (self._pieces.get(parameter, ()) for parameter in group["params"])
                group["params"] = [
                    piece.values for some in pieces for piece in some if piece.run in runs
                ]
            yield
        finally:
            optimizer.state = whole_state
            for group, its_parameters in zip(groups, parameters, strict=True):
                group["params"] = its_parameters

    def _view_of(self, parameter: Tensor) -> Tensor:
        return self._buffer.views[self._numbers[parameter]]


def overlap_in_memory(parameters: Iterable[Tensor]) -> bool:
    """Return whether two parameters overlap, so that updating one would also change the other."""
    spans = sorted(
        (p.data_ptr(), p.data_ptr() + p.nbytes) for p in parameters if p.numel() and not p.is_sparse
    )
    return any(start < stop for (_, stop), (start, _) in pairwise(spans))


def _in_memory_order(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,))


def _is_count(key: str, value: object) -> bool:
    """Return whether an entry of an optimizer's state is one number for the whole parameter."""
    return not isinstance(value, Tensor | InPieces) or key in ("step", "mu_product", "eta", "mu")


def _stride_of(dense: Tensor) -> tuple[int, ...] | None:
    return None if dense.is_contiguous() else dense.stride()


def _outline(state: State) -> State:
    """Return a piece's state with its counts on the host, and only the type of its tensors."""
    counts = _on_host({key: value for key, value in state.items() if _is_count(key, value)}).state
    return {key: getattr(value, "dtype", None) for key, value in state.items()} | counts


def _shares(outline: State, own: dict[int, State], like: Tensor) -> State:
    """Return a parameter's state. `own` has the states of this rank's pieces, by their start."""

    def share(key: str, dtype: torch.dtype) -> Share:
        pieces = [(start, state[key]) for start, state in own.items()]
        return Share(like.shape, dtype, pieces, _stride_of(like))

    return {k: share(k, v) if isinstance(v, torch.dtype) else v for k, v in outline.items()}


def _on_host(state: State) -> _Part:
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    copies = {key: value.to("cpu", copy=True) for key, value in tensors.items()}
    return _Part(state | copies, {key for key, value in tensors.items() if not value.is_cpu})


def _cut(state: State, like: Tensor, piece: _Piece) -> State:
    def cut(key: str, value: Any) -> Any:
        if _is_count(key, value):
            return value.clone() if isinstance(value, Tensor) else value
        dtype = piece.values.dtype if isinstance(value, InPieces) else value.dtype
        values = torch.empty_like(piece.gradient, dtype=dtype)
        if isinstance(value, InPieces) and value.stride == _stride_of(like):
            value.copy_into(values, piece.part.start)
            return values
        laid_out = torch.empty_like(like, dtype=dtype).copy_(whole(value))
        return values.copy_(_in_memory_order(laid_out)[piece.part])

    return {key: cut(key, value) for key, value in state.items()}


def _joined(parts: Sequence[_Part], like: Tensor, to_device: bool) -> State:
    def joined(key: str, value: Any) -> Any:
        if not _is_count(key, value):
            value = torch.cat([part.state[key] for part in parts])
            value = value.as_strided(like.shape, like.stride())
        return value.to(like.device) if to_device and key in parts[0].on_device else value

    return {key: joined(key, value) for key, value in parts[0].state.items()}
