"""The plain values that callbacks set, such as a dropout rate, for other ranks and for a resume."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from hpctrain.parallel.variables import Path, Variables


class CallbackValues:
    """Records which variables callbacks have set, among all that can be reached from `roots`."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = roots
        self._paths: dict[Path, None] = {}  # a set that keeps its order
        self._variables: Variables | None = None

    @contextmanager
    def watching(self, looks_anew: bool) -> Iterator[dict[Path, object]]:
        """Yield a dict that, after the block, holds the variables that were set inside it.

        Finding the variables costs more than reading them, so step callbacks reuse those found.
        """
        if looks_anew or not self._variables:
            self._variables = Variables(self._roots)
        changed: dict[Path, object] = {}
        before = self._variables.read()
        yield changed
        values, has_new_objects = self._variables.changes_since(before)
        changed.update(values)
        self._paths.update(dict.fromkeys(values))
        if has_new_objects:
            self._variables = None

    def set_values(self, values: Mapping[Path, object]) -> None:
        if values:
            Variables(self._roots).set(values)
            self._paths.update(dict.fromkeys(values))

    def state_dict(self) -> list[tuple[Path, object]]:
        """Return the recorded variables' current values, which other code may have changed."""
        return list(Variables(self._roots).get(self._paths).items()) if self._paths else []

    def load_state_dict(self, saved: Sequence[tuple[Path, Any]]) -> None:
        self.set_values(dict(saved))
