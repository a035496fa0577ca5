"""The user's correction of a model's outputs, such as rain that is not negative."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hpctrain.base.errors import InputError, listing, near_choices

Constraint = Callable[[dict[str, Any], dict[str, Any]], object]


class _Fields(dict[str, Any]):
    def __missing__(self, name: str) -> None:
        raise InputError(f"The constraint asks for {name!r}. {near_choices(str(name), self)}")


def constrained(
    constraint: Constraint,
    outputs: Sequence[Any],
    output_names: Sequence[str],
    inputs: Sequence[Any],
    input_names: Sequence[str],
) -> list[Any]:
    """Return the outputs as the constraint corrects them. Those that it leaves out stay."""
    given = {name: one for name, one in zip(output_names, outputs, strict=False) if one is not None}
    corrected = constraint(_copies(given.items()), _copies(zip(input_names, inputs, strict=False)))
    if not isinstance(corrected, Mapping) or not corrected.keys() <= given.keys():
        found = f"a {type(corrected).__name__}"
        if isinstance(corrected, Mapping):
            found = listing(map(str, corrected))
        raise InputError(
            f"The constraint must return a dict with any of the outputs {listing(given)}, and it "
            f"returns {found}."
        )
    changed = list(outputs)
    for name, values in corrected.items():
        if isinstance(before := given[name], Tensor):
            _require_like(name, values, before)
            values = values.to(before.dtype)
        changed[output_names.index(name)] = values
    return changed


def _copies(fields: Iterable[tuple[str, Any]]) -> _Fields:
    """Copy the tensors, so that a constraint may work in place."""
    return _Fields({name: v.clone() if isinstance(v, Tensor) else v for name, v in fields})


def _require_like(name: str, values: object, before: Tensor) -> None:
    if isinstance(values, Tensor) and (torch.jit.is_tracing() or values.shape == before.shape):
        return
    found = list(values.shape) if isinstance(values, Tensor) else f"a {type(values).__name__}"
    raise InputError(
        f"The constraint gets {name} as a tensor of shape {list(before.shape)}, and returns "
        f"{found}. Keep the shape."
    )
