"""The plain values that callbacks set, such as a dropout rate, for other ranks and for a resume."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from hpctrain.parallel.variables import Path, Variables


class Knobs:
    """Notes which variables callbacks have set, among all that can be reached from `roots`."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = roots
        self._turned: dict[Path, None] = {}  # a set that keeps its order
        self._variables: Variables | None = None

    @contextmanager
    def watching(self, looks_anew: bool) -> Iterator[dict[Path, object]]:
        """Gives a dict that afterwards holds what was set inside.

        Finding the variables costs more than reading them, so step callbacks reuse those found.
        """
        if looks_anew or not self._variables:
            self._variables = Variables(self._roots)
        turned: dict[Path, object] = {}
        before = self._variables.read()
        yield turned
        values, has_new_objects = self._variables.changes_since(before)
        turned.update(values)
        self._turned.update(dict.fromkeys(values))
        if has_new_objects:
            self._variables = None

    def turn(self, values: Mapping[Path, object]) -> None:
        if values:
            Variables(self._roots).set(values)
            self._turned.update(dict.fromkeys(values))

    def state_dict(self) -> list[tuple[Path, object]]:
        """Their values as they are now, since other code may have changed them further."""
        return list(Variables(self._roots).get(self._turned).items()) if self._turned else []

    def load_state_dict(self, saved: Sequence[tuple[Path, Any]]) -> None:
        self.turn(dict(saved))
