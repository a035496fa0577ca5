"""The types that optimizer lines can name: torch's with their keys, and the registered ones."""

import re
from collections.abc import Callable
from typing import TypeVar

from hpctrain.base.checker import NOT_NEGATIVE, Boolean, Keys, choice, number, whole_number
from hpctrain.base.errors import InputError
from hpctrain.optim.gathered.base import GatheredOptimizer


def _split_betas(given: object) -> dict[str, object]:
    betas = given.strip("()[]").split(",") if isinstance(given, str) else given
    if not isinstance(betas, list | tuple) or len(betas) != 2:
        raise InputError(f"betas must be two numbers, as in betas=0.9,0.999, not {given!r}.")
    return {"beta1": betas[0], "beta2": betas[1]}


def check_nesterov(nesterov: object, momentum: object, dampening: object) -> None:
    """Refuse what `torch.optim.SGD` would, with a message that says what to set."""
    if nesterov and (dampening or not momentum):
        raise InputError("nesterov needs a momentum above 0, such as 0.9, and no dampening.")


_COMMON = {"lr": NOT_NEGATIVE, "weight_decay": NOT_NEGATIVE}
_BETA = number(at_least=0, below=1)

ADAM = Keys(
    _COMMON | {"beta1": _BETA, "beta2": _BETA, "eps": NOT_NEGATIVE, "amsgrad": Boolean},
    {"betas": _split_betas},
)
SGD = Keys(_COMMON | {"momentum": NOT_NEGATIVE, "dampening": number(), "nesterov": Boolean})
ADAGRAD = Keys(
    _COMMON | dict.fromkeys(["lr_decay", "initial_accumulator_value", "eps"], NOT_NEGATIVE)
)
RMSPROP = Keys(
    _COMMON
    # torch takes an alpha above 1 too, and then the root of a negative average.
    | {"alpha": number(at_least=0, at_most=1), "eps": NOT_NEGATIVE}
    | {"momentum": NOT_NEGATIVE, "centered": Boolean}
)
MUON = Keys(
    _COMMON
    | {"momentum": _BETA, "nesterov": Boolean, "ns_steps": whole_number(1, below=100)}
    | {"adjust_lr_fn": choice("match_rms_adamw", "original")}
    | {"beta1": _BETA, "beta2": _BETA, "eps": NOT_NEGATIVE},
    {"betas": _split_betas},
)
LBFGS = Keys(
    dict.fromkeys(["lr", "tolerance_grad", "tolerance_change"], NOT_NEGATIVE)
    | dict.fromkeys(["max_iter", "max_eval", "history_size"], whole_number(at_least=1))
    | {"line_search_fn": choice("strong_wolfe", "none")}
)
SOAP = Keys(
    _COMMON
    | dict.fromkeys(["beta1", "beta2", "shampoo_beta"], _BETA)
    | dict.fromkeys(["nesterov", "norm_beta"], number(at_least=0, at_most=1))
    | dict.fromkeys(["width", "max_side", "ramp"], whole_number(at_least=0))
    | dict.fromkeys(["sample", "refresh"], whole_number(at_least=1))
    | {"eps": number(above=0), "join_bias": Boolean, "turn_squares": Boolean},
    {"betas": _split_betas},
)

AVERAGED = {"adam": ADAM, "adamw": ADAM, "adagrad": ADAGRAD, "rmsprop": RMSPROP, "sgd": SGD}
AVERAGED |= {"muon": MUON, "lbfgs": LBFGS, "soap": SOAP}

Subclass = TypeVar("Subclass", bound=type[GatheredOptimizer])

REGISTERED: dict[str, type[GatheredOptimizer]] = {}
_RESERVED = {*AVERAGED, "optimizer", "default_optimizer"}


def register_optimizer(name: str) -> Callable[[Subclass], Subclass]:
    """A class decorator that makes a GatheredOptimizer available as a type in optimizer lines."""
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)):
        raise InputError(f"An optimizer's name must be one word, such as 'lion', not {name!r}.")
    kind = name.lower()

    def register(subclass: Subclass) -> Subclass:
        if not (isinstance(subclass, type) and issubclass(subclass, GatheredOptimizer)):
            raise InputError(f"To be registered, {subclass!r} must subclass GatheredOptimizer.")
        # A file or notebook cell that runs again may replace its own class.
        if kind in _RESERVED or REGISTERED.get(kind, subclass).__name__ != subclass.__name__:
            raise InputError(f"The optimizer name {kind!r} is taken. Choose another.")
        REGISTERED[kind] = subclass
        return subclass

    return register
