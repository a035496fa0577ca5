"""Keeps the ranks' copies of the model the same, and stops the run where they cannot be."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpctrain.base.errors import RunError, listing
from hpctrain.base.log import logger
from hpctrain.base.torch_compat import is_sharded
from hpctrain.distributed.broadcast import (
    broadcast,
    broadcast_parameters,
    digest,
    require_same_layout,
)
from hpctrain.distributed.group import Group
from hpctrain.models.state import saved_buffers, set_buffer
from hpctrain.optim.builtin import parameters_of
from hpctrain.parallel.callback_edits import Edits, JobObjects
from hpctrain.parallel.module_buffers import ModuleBuffers
from hpctrain.parallel.trained_values import TrainedValues
from hpctrain.parallel.variables import Path

# Ranks with other processors or thread counts may round an update differently. Gaps up to so
# many roundings of a parameter's largest value, and never more than this share of it, are closed.
_ROUNDINGS, _LARGEST_SHARE = 256, 1e-4

_Form = tuple[torch.Size, torch.dtype, bool]  # the last says whether the parameter is trained


class NamedTensors(Protocol):
    """Further values for the parameters, such as their moving average."""

    def named(self) -> Mapping[str, Tensor]: ...


def copy_from_rank_0(group: Group, module: nn.Module) -> None:
    """Give every rank the parameters and buffers of rank 0. Collective."""
    parameters = dict(module.named_parameters())
    require_same_layout(group, parameters)
    broadcast_parameters(group, _replicated(parameters))
    _share_buffers(group, module)


class Replicas:
    """The objects of a job that must be the same on all ranks.

    Args:
        modules: The model under the prefix "", and what else is trained.
        others: The user's functions and objects that bear on a step, and the schedulers.

    Attributes:
        unsent: The attributes whose changes by callbacks could not be sent to the other ranks.
    """

    def __init__(
        self,
        group: Group,
        modules: Mapping[str, nn.Module],
        optimizers: Sequence[Optimizer],
        others: Sequence[object],
        average: NamedTensors | None,
    ) -> None:
        self.others, self._average = others, average
        self._group, self._modules, self._optimizers = group, modules, optimizers
        self.buffers = ModuleBuffers(group, nn.ModuleList(modules.values()))
        self.unsent: list[str] = []
        self._has_warned = False

    def named_parameters(self) -> dict[str, nn.Parameter]:
        named = (module.named_parameters(prefix) for prefix, module in self._modules.items())
        return dict(chain.from_iterable(named))

    def sync_first_step(self) -> None:
        """Give all ranks rank 0's parameters, and warn if they differed. Collective.

        Some layers set their own parameters from the first batch that they see.
        """
        if self._group.size == 1:
            return
        if (names := self._realign()) and self._group.rank == 0:
            logger.warning(
                f"The model has set {listing(names, 4)} from its first batch, differently on each "
                "rank. All go on from rank 0's values, so the result depends on the number of "
                "ranks. To avoid that, call the model on a batch before training."
            )

    def require_same(self) -> None:
        """Stop the run if the ranks' parameters differ by more than rounding. Collective."""
        if names := self._realign():
            raise RunError(
                f"The ranks' weights have drifted apart, in {listing(names, 4)}. The model, the "
                "loss or the optimizer changes them from one rank's rows or random numbers. Make "
                "that change the same on all ranks, or make it in a callback."
            )

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Let every rank change the model by itself inside. This is not collective."""
        parameters = self.named_parameters()
        forms = _forms(parameters)
        yield
        self._adopt_replacements(parameters, forms)

    @contextmanager
    def relaying(self, trained_values: TrainedValues, is_after_epoch: bool) -> Iterator[None]:
        """Repeat on all ranks what rank 0 does inside to the job's objects. Collective."""
        group, parameters = self._group, self.named_parameters()
        forms = _forms(parameters)
        roots = list(self._modules.values())
        objects = JobObjects(roots, self._optimizers, self.others) if group.size > 1 else None
        before = objects.marks() if objects and group.rank == 0 else []
        changed: dict[Path, object] = {}
        if group.rank:
            yield
        else:
            with trained_values.watching(is_after_epoch) as changed:
                yield

        def find_edits() -> Edits | None:
            self._adopt_replacements(parameters, forms)
            return objects.edits_since(before) if objects else None

        found = group.run_on_all(lambda: None if group.rank else find_edits())
        edits, changed = broadcast(group, (found, changed))
        if edits:
            self.unsent += [name for name in edits.unsent if name not in self.unsent]
        if objects and group.rank:
            if edits:
                objects.apply(edits)
            trained_values.set_values(changed)

    def _adopt_replacements(
        self,
        known: Mapping[str, nn.Parameter],
        forms: Mapping[str, _Form],
    ) -> None:
        """Put each replaced parameter back with the new values, since the optimizers hold it."""
        held = {parameter for one in self._optimizers for parameter in parameters_of(one)}
        old_ones = set(known.values())
        for name, parameter in self.named_parameters().items():
            if (
                parameter not in old_ones
                and name in forms
                and _form(parameter)[:2] == forms[name][:2]
            ):
                known[name].data = parameter.data
                known[name].requires_grad_(parameter.requires_grad)
                self._put_in_place_of(parameter, known[name])
        now = self.named_parameters()
        remaining, before = set(now.values()), {known[name]: form for name, form in forms.items()}
        has_lost_some = not (old_ones & held) <= remaining
        for name, parameter in now.items():
            shape, dtype, was_trainable = before.get(parameter, (None, None, False))
            is_alike = (parameter.shape, parameter.dtype) == (shape, dtype)
            if not is_alike and (parameter in held or (parameter.requires_grad and has_lost_some)):
                raise RunError(
                    f"A callback has added or reshaped the parameter {name}, which the optimizer "
                    "cannot take in. Make that change before training, or train on in a new run "
                    "with init_from."
                )
            if parameter.requires_grad and not was_trainable and parameter not in held:
                self._warn_once(
                    f"No optimizer holds {name}, which a callback has added or unfrozen."
                )

    def _put_in_place_of(self, new: nn.Parameter, old: nn.Parameter) -> None:
        for module in chain.from_iterable(root.modules() for root in self._modules.values()):
            for name, parameter in list(module.named_parameters("", False, False)):
                if parameter is new:
                    setattr(module, name, old)

    def _warn_once(self, words: str) -> None:
        if not self._has_warned and self._group.rank == 0:
            logger.warning(words)
        self._has_warned = True

    def _realign(self) -> list[str]:
        """Give all ranks rank 0's parameters, and name those that differed beyond rounding."""
        if (group := self._group).size == 1:
            return []
        averages = self._average.named().items() if self._average else ()
        parameters = {**self.named_parameters(), **{f"{n} (average)": v for n, v in averages}}
        parameters = _replicated(parameters)
        mine = {name: digest(parameter) for name, parameter in parameters.items()}
        first = group.bcast(mine)
        differing = group.allgather([name for name in first if mine.get(name) != first[name]])
        far_apart = []
        for name in sorted(set(chain.from_iterable(differing))):
            ours = parameters[name].detach()
            theirs = broadcast(group, ours).to(ours.device)
            if any(group.allgather(not _are_close(ours, theirs))):
                far_apart.append(name)
            ours.copy_(theirs)
        return far_apart


def _replicated(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: one for name, one in tensors.items() if not is_sharded(one)}


def _forms(parameters: Mapping[str, Tensor]) -> dict[str, _Form]:
    return {name: _form(parameter) for name, parameter in parameters.items()}


def _form(parameter: Tensor) -> _Form:
    return parameter.shape, parameter.dtype, parameter.requires_grad


def _share_buffers(group: Group, module: nn.Module) -> None:
    if group.size == 1:
        return
    ours, saved = dict(module.named_buffers()), saved_buffers(module)
    for name, values in broadcast(group, ours).items():
        # An unsaved buffer that has another shape here is a cache, made for this rank's rows.
        if group.rank and (name in saved or (name in ours and ours[name].shape == values.shape)):
            set_buffer(module, name, values)


def _are_close(ours: Tensor, theirs: Tensor) -> bool:
    if not (ours.is_floating_point() or ours.is_complex()):
        return torch.equal(ours, theirs)
    share = min(_ROUNDINGS * torch.finfo(ours.dtype).eps, _LARGEST_SHARE)
    allowed = share * theirs.abs().nan_to_num(0, 0).max().item()
    return torch.allclose(ours, theirs, rtol=0, atol=allowed, equal_nan=True)
