"""Checks of tensors' values that can wait, since each read of a GPU's value drains its queue."""

from collections.abc import Callable
from contextvars import ContextVar

import torch
from torch import Tensor

Refusal = Callable[[], object]  # raises an InputError, and may read any value to word it

_put_off: ContextVar["PutOff | None"] = ContextVar("put_off", default=None)


def refuse_if(is_wrong: Tensor | bool, refusal: Refusal) -> None:
    """At once, or inside a `PutOff` later. The caller must be able to go on until then."""
    if isinstance(is_wrong, Tensor) and (later := _put_off.get()):
        later.checks.append((is_wrong, refusal))
    elif is_wrong:
        refusal()


class PutOff:
    """Collects the checks that are made inside it."""

    def __init__(self) -> None:
        self.checks: list[tuple[Tensor, Refusal]] = []

    def __enter__(self) -> None:
        self.checks = []
        self._token = _put_off.set(self)

    def __exit__(self, *_: object) -> None:
        _put_off.reset(self._token)

    def any_failed(self) -> Tensor | bool:
        return bool(self.checks) and torch.stack([is_wrong for is_wrong, _ in self.checks]).any()

    def first_error(self) -> Exception | None:
        try:
            for is_wrong, refusal in self.checks:
                if is_wrong:
                    refusal()
        except Exception as error:
            return error
        return None
