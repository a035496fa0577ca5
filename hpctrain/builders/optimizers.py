"""A run's numbered optimizers, and which parameters each one updates."""

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any
from urllib.parse import unquote

from torch import Tensor, nn
from torch.optim import Optimizer, SparseAdam

from hpctrain.base.errors import InputError, listing, near_choices
from hpctrain.base.log import logger
from hpctrain.builders import subjects
from hpctrain.builders.rates import rate_parameter, warn_of_unsuited_rate
from hpctrain.distributed.group import Group
from hpctrain.models.scaled import State
from hpctrain.optim.assigned import Assigned, class_name
from hpctrain.optim.builtin import make_averaged, parameters_of
from hpctrain.optim.named import is_named
from hpctrain.optim.spec_parser import (
    CLOSURE_KEY,
    OptimizerLine,
    gathered_class,
    is_gathered,
    parse_optimizers,
)
from hpctrain.parallel.distributed_optimizer import DistributedOptimizer
from hpctrain.settings.definitions import Settings
from hpctrain.settings.run_spec import RunSpec
from hpctrain.settings.user_code import find
from hpctrain.settings.values import is_object

# A module says which optimizer updates it through this attribute.
INDEX_ATTRIBUTE = "optimizer_index"
_FOREIGN = "The optimizer holds parameters that are not the model's. Make it anew."

# An optimizer line, an optimizer object, or a factory of one.
Choice = Any


def optimizer_choices(spec: RunSpec) -> dict[int, Choice]:
    """Return the optimizers that the user has asked for, by their numbers."""
    given = spec["optimizer"]
    if "optimizer" in spec.objects:
        items = given if isinstance(given, list | tuple) else [given]
        return {
            n: parse_optimizers(i)[0] if isinstance(i, str) else i for n, i in enumerate(items, 1)
        }
    if is_object(given):
        find("optimizer", given)  # refuses, and says what to pass
    return {line.index: line for line in parse_optimizers(given)}


def imported_choices(spec: RunSpec) -> dict[int, Choice]:
    """Return the same, with the code that their lines name imported. Only training needs that."""
    with spec.code.in_use():
        return {number: _imported(choice) for number, choice in optimizer_choices(spec).items()}


def _imported(choice: Choice) -> Choice:
    if not (isinstance(choice, OptimizerLine) and is_named(choice.kind)):
        return choice
    factory = find("optimizer", unquote(choice.kind))
    if is_gathered(factory):
        if choice.loss_function:
            raise InputError(f"To give {choice.kind} a loss_function, use register_optimizer.")
        return partial(factory, **choice.options)
    # The line identifies the run, and a project may move to another folder.
    return replace(choice, kind=choice.kind.rpartition("/")[2], factory=factory)


def needs_jacobian(choices: Mapping[int, Choice]) -> bool:
    """Return whether any optimizer needs the derivative of each output by itself."""
    kinds = (
        gathered_class(c.kind) if isinstance(c, OptimizerLine) else getattr(c, "func", c)
        for c in choices.values()
    )
    return any(getattr(kind, "uses_jacobian", False) for kind in kinds)


def runs_own_code(spec: RunSpec) -> bool:
    """Return whether an optimizer's line names a type or a loss of the user's."""
    lines = [one for one in optimizer_choices(spec).values() if isinstance(one, OptimizerLine)]
    kinds = filter(None, (gathered_class(line.kind) for line in lines))
    is_own_type = any(not kind.__module__.startswith("hpctrain.") for kind in kinds)
    return is_own_type or any(":" in f"{line.kind} {line.loss_function}" for line in lines)


def main_loss(spec: RunSpec, choices: Mapping[int, Choice]) -> object:
    """Return the loss that is reported: the setting, or else the one that all optimizers name."""
    named = {getattr(choice, "loss_function", None) for choice in choices.values()}
    return (named.pop() or "mse") if spec["loss"] == "mse" and len(named) == 1 else spec["loss"]


def build_optimizers(
    spec: RunSpec,
    choices: Mapping[int, Choice],
    model: nn.Module,
    of_loss: Mapping[str, Tensor],
    group: Group,
    updates: int | None,
) -> list[Assigned]:
    """Make the optimizers, each with its part of the model's parameters. Collective.

    The first that is not an object already also gets the loss's parameters, `of_loss`.
    """
    owned = _assign(choices, model, spec.settings.optimizer_of)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has no trainable parameters.")
    made_here = (number for number, one in choices.items() if not isinstance(one, Optimizer))
    offered = owned | {number: {**owned[number], **of_loss} for number in islice(made_here, 1)}
    gathered = subjects.gathered_optimizers(choices, offered, spec.settings, group, updates)
    built = []
    for number, choice in choices.items():
        if is_gathered(choice):
            optimizer = gathered.get(number)
        else:
            parameters = list(offered[number].values())
            optimizer = _build(choice, parameters, spec.settings)
        if optimizer is None:
            if not offered[number] and group.rank == 0:
                logger.warning(f"Optimizer {number} has no parameters, and so no effect.")
            continue
        if isinstance(optimizer, SparseAdam):
            raise InputError(
                "SparseAdam needs sparse gradients, which ranks cannot share. Use adam."
            )
        _require_holding(optimizer, number, owned)
        if is_line := isinstance(choice, OptimizerLine):
            name = _described(choice, optimizer)
            if group.rank == 0:
                warn_of_unsuited_rate(choice, spec.settings, updates)
        else:
            name = class_name(optimizer)
        count = sum(parameter.numel() for parameter in owned[number].values())
        description = name if len(choices) == 1 else f"{number} {name}, on {count:,} parameters"
        built.append(Assigned(optimizer, choice.loss_function if is_line else None, description))
    return subjects.couple_filters(built, updates) if gathered else built


def learned_by(loss: nn.Module | None, model: nn.Module) -> dict[str, Tensor]:
    """Return the loss's own parameters, without those of a network inside it."""
    if loss is None:
        return {}
    found: dict[str, Tensor] = dict(loss.named_parameters("loss", recurse=False))
    for name, child in loss.named_children():
        if isinstance(child, nn.ParameterList | nn.ParameterDict):
            found |= child.named_parameters(f"loss.{name}")
    of_model = set(model.parameters())
    return {name: parameter for name, parameter in found.items() if parameter not in of_model}


def check_ownership(named: Mapping[str, Tensor], assigned: list[Assigned], group: Group) -> None:
    """Refuse optimizers that hold foreign parameters, and warn of parameters that none holds.

    `named` has the parameters of the model and of the loss.
    """
    held = {parameter for one in assigned for parameter in parameters_of(one.optimizer)}
    if not held <= set(named.values()):
        raise InputError(_FOREIGN)
    idle = [
        name
        for name, parameter in named.items()
        if parameter.requires_grad and parameter not in held
    ]
    if idle and group.rank == 0:
        logger.warning(
            f"The loss has parameters that no optimizer updates: {listing(idle, 4)}. To train "
            "them, pass an optimizer that holds them. Otherwise freeze them."
        )


def _described(line: OptimizerLine, optimizer: Optimizer) -> str:
    """Return a line without `optimizer N`, and with the rate where users might expect another."""
    words, rate = str(line).split(maxsplit=2)[2], optimizer.param_groups[0].get("lr")
    shows_rate = line.takes_lr and rate is not None and (line.kind == "soap" or line.factory)
    return f"{words} lr={rate:g}" if shows_rate else words


def _build(choice: Choice, parameters: list[Tensor], settings: Settings) -> Optimizer | None:
    """Make one of torch's optimizers, or return None if it would have nothing to update."""
    if not parameters:
        return None
    if isinstance(choice, OptimizerLine) and choice.factory:
        return _from_named_code(choice, parameters, settings)
    if isinstance(choice, OptimizerLine):
        defaults: State = {"lr": settings.lr} if choice.takes_lr else {}
        return make_averaged(choice.kind, parameters, defaults | choice.options)
    if isinstance(choice, Optimizer):
        given = choice.optimizer if isinstance(choice, DistributedOptimizer) else choice
        return _with_state_in_place(given)
    kind = getattr(choice, "func", choice)
    if (
        isinstance(kind, type)
        and rate_parameter(kind)
        and "lr" not in getattr(choice, "keywords", {})
    ):
        made = choice(parameters, lr=settings.lr)
    else:
        made = choice(parameters) if callable(choice) else choice
    if not isinstance(made, Optimizer):
        raise InputError(
            f"optimizer must be a name, an optimizer or a factory of one, not {made!r}."
        )
    return _with_state_in_place(made)


def _from_named_code(
    line: OptimizerLine, parameters: list[Tensor], settings: Settings
) -> Optimizer:
    """Call the class or function that a line names, with the line's keys as keywords."""
    assert line.factory is not None
    keywords: State = dict(line.options)
    wants_closure = keywords.pop(CLOSURE_KEY, False)
    if line.takes_lr and rate_parameter(line.factory):
        keywords["lr"] = settings.lr
    try:
        made = line.factory(parameters, **keywords)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot make the optimizer {line.kind}: {str(error).rstrip('.')}. It gets a list of "
            "the parameters and the line's keywords. If it needs more, such as parameter groups, "
            "name a function of your own that makes it."
        ) from None
    if not isinstance(made, Optimizer):
        raise InputError(f"{line.kind} must give a torch optimizer, not a {type(made).__name__}.")
    if wants_closure:
        vars(made)["needs_closure"] = True
    return made


def _with_state_in_place(optimizer: Optimizer) -> Optimizer:
    """Move the state of the user's optimizer to the device to which its parameters have moved."""
    if any(
        isinstance(value, Tensor) and key != "step" and value.device != parameter.device
        for parameter in parameters_of(optimizer)
        for key, value in optimizer.state.get(parameter, {}).items()
    ):
        optimizer.load_state_dict(optimizer.state_dict())  # torch knows where each entry belongs
    return optimizer


def _require_holding(
    optimizer: Optimizer, number: int, owned: Mapping[int, Mapping[str, Tensor]]
) -> None:
    """Refuse an object or a factory that has chosen other parameters than those of its number."""
    held = set(parameters_of(optimizer))
    if left_out := [n for n, p in owned[number].items() if p.requires_grad and p not in held]:
        raise InputError(_unowned(left_out))
    for other in owned.keys() - {number}:
        if shared := [name for name, parameter in owned[other].items() if parameter in held]:
            raise InputError(_shared(shared[0], sorted([number, other])))


def _assign(
    choices: Mapping[int, Choice], model: nn.Module, patterns: Mapping[str, int]
) -> dict[int, dict[str, Tensor]]:
    """Return each optimizer's parameters. Every trainable parameter must have exactly one."""
    claims = _claims(choices, model, patterns)
    serves_all = len(choices) == 1 and not claims
    owned: dict[int, dict[str, Tensor]] = {number: {} for number in choices}
    unowned = []
    for name, parameter in model.named_parameters():
        numbers = list(choices) if serves_all else sorted(claims.get(parameter, ()))
        if len(numbers) > 1:
            raise InputError(_shared(name, numbers))
        if numbers and numbers[0] not in choices:
            raise InputError(
                f"The parameter {name} asks for optimizer {numbers[0]}, and the run has only "
                f"{listing(choices)}. Add the line `optimizer {numbers[0]}`."
            )
        if numbers:
            owned[numbers[0]][name] = parameter
        elif parameter.requires_grad:
            unowned.append(name)
    if unowned:
        raise InputError(_unowned(unowned))
    return owned


def _claims(
    choices: Mapping[int, Choice], model: nn.Module, patterns: Mapping[str, int]
) -> dict[Tensor, set[int]]:
    """Return the numbers of the optimizers that claim each parameter.

    The setting `optimizer_of`, given as `patterns`, replaces what the modules themselves say. Its
    pattern `*` stands for the parameters that nothing else claims.
    """
    parts: dict[str, list[Tensor]] = {n: list(m.parameters()) for n, m in model.named_modules()}
    parts |= {name: [parameter] for name, parameter in model.named_parameters()}
    claimed = [(parameters_of(s), n) for n, s in choices.items() if isinstance(s, Optimizer)]
    if any(set(model.parameters()).isdisjoint(held) for held, _ in claimed) and len(choices) == 1:
        raise InputError(_FOREIGN)
    for pattern, number in patterns.items():
        if pattern == "*":
            continue
        if not (names := [name for name in parts if fnmatchcase(name, pattern)]):
            raise InputError(
                f"optimizer_of names {pattern!r}, which is no part of the model. "
                f"{near_choices(pattern, filter(None, parts))}"
            )
        claimed += [(parts[name], number) for name in names]
    if not patterns:
        claimed += _claims_of_modules(model)
    claims: dict[Tensor, set[int]] = {}
    for parameters, number in claimed:
        for parameter in parameters:
            claims.setdefault(parameter, set()).add(number)
    if "*" in patterns:
        for parameter in model.parameters():
            claims.setdefault(parameter, {patterns["*"]})
    return claims


def _claims_of_modules(model: nn.Module) -> list[tuple[list[Tensor], int]]:
    """Return the parameters of each module that names an optimizer, with that number."""
    claimed: list[tuple[list[Tensor], int]] = []
    for name, module in model.named_modules():
        if isinstance(index := getattr(module, INDEX_ATTRIBUTE, None), Integral):
            claimed.append((list(module.parameters()), int(index)))
        elif index is not None:
            raise InputError(
                f"The {INDEX_ATTRIBUTE} of {name or 'the model'} must be an optimizer's number, "
                f"not {index!r}."
            )
    return claimed


def _shared(name: str, numbers: list[int]) -> str:
    return f"The parameter {name} has optimizers {listing(numbers)}. Keep one."


def _unowned(names: list[str]) -> str:
    return (
        f"No optimizer updates {listing(names, 4)}. Give each trainable parameter one, through "
        f"optimizer_of or its module's {INDEX_ATTRIBUTE}, or freeze it."
    )
