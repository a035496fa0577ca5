"""Which parameter of a module's `forward` each input field reaches."""

import inspect
from collections.abc import Sequence
from inspect import Parameter, Signature
from itertools import takewhile

from torch import nn

from hpctrain.base.errors import InputError, listing
from hpctrain.base.torch_compat import uncompiled

_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def short_name(field: str) -> str:
    """Return a field's name without the groups that it lies in."""
    return field.rpartition("/")[2]


def signature_of(module: nn.Module) -> Signature | None:
    try:
        return inspect.signature(uncompiled(module).forward)
    except ValueError:  # A traced module has none.
        return None


def keywords_for(module: nn.Module, fields: Sequence[str], has_objective: bool) -> tuple[str, ...]:
    """Return the parameter of each input, or nothing if passing them in order does the same.

    An objective may pass further arguments, and may keep the last inputs to itself.
    """
    if (signature := signature_of(module)) is None:
        return ()
    parameters, names = signature.parameters, list(map(short_name, fields))
    named = {name for name, one in parameters.items() if one.kind in _BY_NAME}
    in_order = [name for name, one in parameters.items() if one.kind <= one.POSITIONAL_OR_KEYWORD]
    misplaced = [
        name
        for place, name in enumerate(names)
        if name in named and in_order[place : place + 1] != [name]
    ]
    if not misplaced or len(set(names)) < len(names):
        return ()
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    if has_objective and not takes_any:
        leading = list(takewhile(named.__contains__, names))
        if named.isdisjoint(names[len(leading) :]):
            return tuple(leading)
    bind = signature.bind_partial if has_objective else signature.bind
    try:
        bind(**dict.fromkeys(names))
    except TypeError:
        optional = [name for name in misplaced if parameters[name].default is not Parameter.empty]
        if optional:
            raise InputError(
                f"The input {optional[0]} has the name of a parameter of the model, and by its "
                f"place would not reach it. The model takes {listing(parameters)}. Name all "
                "inputs like its parameters, or list them in its order."
            ) from None
        return ()
    return tuple(names)
