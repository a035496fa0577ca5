"""Settings, together with the Python objects that stand in for some of them."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeGuard

from hpctrain.base.errors import InputError
from hpctrain.optim.factors import WarmedUp
from hpctrain.settings.checking import NAMING_CODE, make_settings
from hpctrain.settings.definitions import Settings
from hpctrain.settings.user_code import Code

if TYPE_CHECKING:
    from hpctrain.runs.file_record import FileRecord

Callback = Callable[..., object]
_MAY_BE_OBJECTS = (*NAMING_CODE, "optimizer", "schedule", "metrics")
# Runs store these descriptions, so a class that is renamed keeps its first name there.
_STORED_NAMES = {"ScaledModel": "Network"}


@dataclass(frozen=True)
class RunSpec:
    """What a user asks for.

    Attributes:
        objects: The Python objects, by the name of the setting that holds their description.
        descriptions: What those objects were built with, from before any training.
        code: Where the code that the settings name comes from.
        started: When `max_time` began to count, by `time.monotonic`.
        should_continue: A sweep's say, from an epoch's record, in whether the run goes on.
        check_identity: A sweep's check, on rank 0, that the run compares with its other trials.
        earlier_files: What the model that a trainer goes on with has been trained on.
    """

    settings: Settings
    objects: Mapping[str, object] = field(default_factory=dict)
    transform: Callback | None = None
    collate_fn: Callback | None = None
    step_callbacks: Sequence[Callback] = ()
    epoch_callbacks: Sequence[Callback] = ()
    train_callbacks: Sequence[Callback] = ()
    descriptions: Mapping[str, object] = field(default_factory=dict)
    code: Code = field(default_factory=Code)
    started: float | None = None
    should_continue: Callable[[dict[str, Any]], bool] | None = None
    check_identity: Callable[[dict[str, Any]], None] | None = None
    earlier_files: "FileRecord | None" = None

    def __post_init__(self) -> None:
        hooks = [*self.step_callbacks, *self.epoch_callbacks, *self.train_callbacks]
        for hook in (*hooks, *filter(None, (self.transform, self.collate_fn))):
            if not callable(hook):
                raise InputError(
                    f"Callbacks, transform and collate_fn must be functions, not {hook!r}."
                )

    @classmethod
    def of(cls, given: Mapping[str, object], **others: Any) -> "RunSpec":
        """Check what the user gave, which `subjects.with_presets` has already completed."""
        return cls(make_settings(with_objects_described(given)), _objects_in(given), **others)

    def __getitem__(self, name: str) -> Any:
        """Return the object that was given for a setting, or else the setting's value."""
        return self.objects.get(name, getattr(self.settings, name))

    def changed(self, **settings: object) -> "RunSpec":
        return replace(self, settings=self.settings.model_copy(update=settings))

    def with_paths(self, **data: object) -> "RunSpec":
        """Copy data that is given as paths into the settings, so that the run can be repeated."""
        given = {name: value for name, value in data.items() if value is not None}
        found = make_settings({name: value for name, value in given.items() if are_paths(value)})
        return self.changed(**{name: getattr(found, name) for name in given})


def with_objects_described(given: Mapping[str, object]) -> dict[str, object]:
    """Return the given settings, with each Python object replaced by its description."""
    return {**given, **{name: description_of(one) for name, one in _objects_in(given).items()}}


def _objects_in(given: Mapping[str, object]) -> dict[str, object]:
    return {name: given[name] for name in _MAY_BE_OBJECTS if _is_object(given.get(name))}


def are_paths(data: object) -> TypeGuard[str | os.PathLike[str] | Sequence[str | os.PathLike[str]]]:
    items = data if isinstance(data, list | tuple) else [data]
    return all(isinstance(item, str | os.PathLike) for item in items)


def _is_object(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_is_object, value))
    return not isinstance(value, str | int | float | None)


def description_of(value: object, with_text: bool = False) -> str:
    """Return the text that stands for an object in the settings.

    Text that was passed to code other than torch's may be a secret, and is left out by default.
    """
    return f"<{_describe(value, with_text)}>"


def holds_text(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return not all(isinstance(item, int | float | None) for item in items)


def _describe(value: Any, with_text: bool) -> str:
    """Describe an object alike in every process, with the options that change the result."""
    if isinstance(value, list | tuple | dict):
        return ", ".join(_describe(item, with_text) for item in value)
    if isinstance(value, WarmedUp | str):
        return str(value)
    if isinstance(value, partial):
        shown = _plain(value.keywords, with_text or _is_of_torch(value.func))
        return f"{_describe(value.func, with_text)}{shown}"
    name = getattr(value, "__qualname__", type(value).__name__).replace("<locals>.", "")
    if hasattr(value, "param_groups"):
        return f"{name}{_plain(value.defaults, with_text or _is_of_torch(value))}"
    return _STORED_NAMES.get(name, name)


def _is_of_torch(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).startswith(("torch.nn.", "torch.optim."))


def _plain(options: Mapping[str, object], with_text: bool) -> str:
    shown = (
        f"{key}={'...' if holds_text(value) and not with_text else value}"
        for key, value in options.items()
        if isinstance(value, int | float | str | tuple) and value
    )
    return f"({', '.join(shown)})"
