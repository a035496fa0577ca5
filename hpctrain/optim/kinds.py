"""The kinds of optimizer that a line can name, and their keys. Importing loads no torch or MPI."""

import re
from collections.abc import Mapping
from typing import Any

from hpctrain._options import Keys, Value
from hpctrain.errors import InputError
from hpctrain.optim.gathered import GatheredOptimizer
from hpctrain.optim.gathered.registry import REGISTERED
from hpctrain.optim.gathered.torch_keys import AVERAGED, check_nesterov

DEFAULT_KIND = "adam"
LOSS_KEY = "loss_function"
_LOSSES = ("mse", "mae", "huber", "cross_entropy", "bce")


def kind_names() -> list[str]:
    return [*AVERAGED, *REGISTERED]


def gathered_class(kind: str) -> type[GatheredOptimizer] | None:
    """The class of a gathered kind, or None for a kind that averages its gradients."""
    return REGISTERED.get(kind)


def uses_jacobian(kind: str) -> bool:
    """Whether the kind fits signed errors, which makes its loss the squared error."""
    return kind in REGISTERED and REGISTERED[kind].uses_jacobian


def keys_of(kind: str) -> Keys:
    """The keys that a line of this kind takes."""
    if kind not in kind_names():
        choices = ", ".join(kind_names())
        raise InputError(f"There is no optimizer type {kind!r}. The choices are: {choices}.")
    own = AVERAGED[kind] if kind in AVERAGED else REGISTERED[kind]._keys()
    return Keys({**own.rules, LOSS_KEY: _loss_name}, own.aliases)


def check_together(kind: str, options: Mapping[str, Value], loss_function: str | None) -> None:
    """Refuse values that are each valid but do not go together."""
    if uses_jacobian(kind) and loss_function not in (None, "mse"):
        raise InputError(
            f"{kind} minimizes squared errors, so its {LOSS_KEY} must be mse, not {loss_function}."
        )
    if kind == "sgd":
        check_nesterov(*(options.get(key) for key in ("nesterov", "momentum", "dampening")))
    if subclass := gathered_class(kind):
        arguments: dict[str, Any] = dict(options)
        try:
            subclass(**arguments)
        except ValueError as error:
            raise InputError(str(error)) from None


def _loss_name(key: str, given: Any) -> str:
    text = str(given)
    if text.lower() in _LOSSES:
        return text.lower()
    if re.fullmatch(r"[^\s=,#!]+:[A-Za-z_][\w.]*", text):
        return text
    raise InputError(f"{key} must be {', '.join(_LOSSES)} or module:name, not {given!r}.")
