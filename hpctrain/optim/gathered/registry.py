"""The names under which optimizer lines find gathered optimizers."""

import re
from collections.abc import Callable
from typing import TypeVar

from hpctrain.errors import InputError
from hpctrain.optim.gathered.base import GatheredOptimizer
from hpctrain.optim.gathered.torch_keys import AVERAGED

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
