"""The plain values that training changes, such as a step counter or an annealed temperature.

No state dict shows these values. They are saved with the weights all the same, and those that a
callback sets are also sent to the other ranks.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from hpctrain.base.torch_compat import uncompiled_name
from hpctrain.models.state import saved_buffers
from hpctrain.parallel.variables import Path, Variables, is_dense

Pairs = list[tuple[Path, object]]

_MOST_BUFFER_BYTES = 1 << 26
# A model that trains on in another run still differs from a new one in what earlier runs changed.
_CHANGED_EARLIER: WeakKeyDictionary[nn.Module, list[Path]] = WeakKeyDictionary()


class TrainedValues:
    """Records which variables training has changed, among all that can be reached from `roots`.

    Make it before training begins. `model` is the root under the name "model".
    """

    def __init__(self, model: nn.Module, roots: Mapping[str, object]) -> None:
        self._model, self._roots = model, roots
        self._paths = dict.fromkeys(_CHANGED_EARLIER.get(model, ()))  # a set that keeps its order
        self._at_start = Variables(roots)
        self._first_objects = self._at_start.read()
        self._first_values = self._at_start.plain_values()
        self._first_buffers = dict(model.named_buffers())
        self._best_values: dict[Path, object] = {}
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
        self._record(values)
        if has_new_objects:
            self._variables = None

    def note_changes(self, counters: Iterable[Path]) -> None:
        """Record what the steps have changed. Call it in training mode, as a mode may set values.

        A value beside a cache is taken for the cache's key, unless it is among the `counters`.
        """
        self._record([*self._at_start.changed_apart_from_caches(self._first_objects), *counters])

    def untouched(self) -> set[Path]:
        """Return the variables that training has left as they were."""
        now = self._at_start.plain_values()
        same = {path for path, value in self._first_values.items() if now.get(path) == value}
        return same - self._paths.keys()

    def set_values(self, values: Mapping[Path, object]) -> None:
        if values:
            Variables(self._roots).write(values)
            self._record(values)

    def current(self) -> Pairs:
        """Return the changed variables with their present values, as far as they may be stored."""
        values = Variables(self._roots).get(self._paths) if self._paths else {}
        return self.without_secrets(values.items())

    def keep_as_best(self, values: Iterable[tuple[Path, object]] | None = None) -> None:
        """Keep the given values, or else all the present ones, to go with the best weights."""
        self._best_values = dict(
            Variables(self._roots).plain_values() if values is None else values
        )

    def best(self) -> Pairs:
        """Return what the changed variables of the model and the loss were at the best epoch."""
        values = self._first_values | self._best_values
        paths = (path for path in self._paths if path[0] in ("model", "criterion"))
        return [(path, values[path]) for path in paths if path in values]

    def without_secrets(self, values: Iterable[tuple[Path, object]]) -> Pairs:
        """Leave out new text, as a value or as a key, unless the user's code spells it out."""
        words = self._at_start.words

        def is_harmless(value: object) -> bool:
            if isinstance(value, tuple):
                return all(map(is_harmless, value))
            return not isinstance(value, str) or value in words

        return [
            (path, value)
            for path, value in values
            if is_harmless(value) and (path in self._first_values or is_harmless(path[-1]))
        ]

    def fixed_buffers(self) -> dict[str, Tensor]:
        """Return the model's buffers outside its state dict, which may have been drawn at random.

        Those that training has replaced are caches, and are left out.
        """
        saved = saved_buffers(self._model)
        return {
            uncompiled_name(name): buffer
            for name, buffer in self._model.named_buffers()
            if name not in saved
            and buffer is self._first_buffers.get(name)
            and is_dense(buffer)
            and buffer.nbytes <= _MOST_BUFFER_BYTES
        }

    def _record(self, paths: Iterable[Path]) -> None:
        self._paths.update(dict.fromkeys(paths))
        _CHANGED_EARLIER[self._model] = [path for path in self._paths if path[0] == "model"]


def restore_values(model: nn.Module, values: Pairs) -> None:
    """Give a loaded model the values that training had left it with."""
    if values:
        Variables({"model": model}).write(dict(values))
        _CHANGED_EARLIER[model] = [path for path, _ in values]
