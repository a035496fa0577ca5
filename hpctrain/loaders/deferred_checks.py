"""Checks of tensors' values that are put off, since reading a value makes a GPU wait."""

from collections.abc import Callable
from contextvars import ContextVar

import torch
from torch import Tensor

Refusal = Callable[[], object]  # raises an InputError, and may read any value to word it

_put_off: ContextVar["PutOff | None"] = ContextVar("put_off", default=None)


def refuse_if(is_wrong: Tensor | bool, refusal: Refusal) -> None:
    """Call `refusal` if `is_wrong`: at once, or later if this happens inside a `PutOff`.

    The caller must be able to go on with the wrong values until then.
    """
    if isinstance(is_wrong, Tensor) and (later := _put_off.get()):
        later.checks.append((is_wrong, refusal))
    elif is_wrong:
        refusal()


def assume(fact: Tensor, expected: bool) -> bool:
    """Return `fact`. Inside a `PutOff` return `expected`, as a check that fails if it is wrong."""
    if later := _put_off.get():
        later.checks.append((fact != expected, lambda: None))
        return expected
    return bool(fact)


class PutOff:
    """A context that collects the checks of `refuse_if`, so that all are read at once."""

    def __init__(self) -> None:
        self.checks: list[tuple[Tensor, Refusal]] = []

    def __enter__(self) -> None:
        self.checks = []
        self._token = _put_off.set(self)

    def __exit__(self, *_: object) -> None:
        _put_off.reset(self._token)

    def any_failed(self) -> Tensor | bool:
        """Return whether any check has failed, without reading from the device."""
        if not self.checks:
            return False
        return torch.stack([is_wrong for is_wrong, _ in self.checks]).any()

    def first_error(self) -> Exception | None:
        """Return the error of the first check that has failed."""
        try:
            for is_wrong, refusal in self.checks:
                if is_wrong:
                    refusal()
        except Exception as error:
            return error
        return None
