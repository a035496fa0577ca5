"""The names of fields in the settings: which of them mean one field, and how they are replaced."""

from collections.abc import Mapping, Sequence
from typing import Any

from hpctrain.base.errors import InputError
from hpctrain.base.options import as_list
from hpctrain.data.sources.indexing import split_index
from hpctrain.settings.definitions import Settings

# The settings that give options to some of the inputs, targets and weights.
FIELD_OPTIONS = ("constants", "pad", "concatenate", "lengths")
_WHOLE = slice(None)


def field_key(name: str) -> tuple[str, list[object]]:
    """Return a value that is equal for all spellings of a field, such as `z[:,0]` and `z[:, 0]`."""
    array, index = split_index(name) or (name, ())
    items: list[object] = [_plain(item) if isinstance(item, slice) else item for item in index]
    # After an ellipsis, a last colon decides which axes the items before it stand for.
    while items and (items[-1] is ... or (items[-1] == _WHOLE and ... not in items)):
        items.pop()
    return array.strip("/"), items


def fed_inputs(settings: Settings) -> dict[int, int]:
    """Return the position of each input that is a target too, with the position of that target."""
    if not settings.window:
        return {}
    targets = list(map(field_key, settings.targets))
    return {
        index: targets.index(field_key(name))
        for index, name in enumerate(settings.inputs)
        if name not in settings.constants and field_key(name) in targets
    }


def with_options_respelt(settings: Settings) -> Settings:
    """Spell the fields in `constants` and the like as the inputs, targets and weights do."""
    used = [*settings.inputs, *settings.targets, *settings.weights]

    def spellings(name: str) -> list[str]:
        if name in used:
            return [name]
        return [other for other in used if field_key(other) == field_key(name)] or [name]

    changes: dict[str, object] = {}
    for option in FIELD_OPTIONS:
        names = getattr(settings, option)
        origins = {new: old for old in names for new in spellings(old)}
        if origins.keys() == set(names):
            continue
        if isinstance(names, dict):
            changes[option] = {new: names[old] for new, old in origins.items()}
        else:
            changes[option] = list(origins)
    return settings.model_copy(update=changes)


def with_other_inputs(trained: Mapping[str, Any], given: Mapping[str, object]) -> dict[str, object]:
    """Add to `given` what follows from its `inputs`, which stand for those of a trained run.

    A new input keeps the old one's options, and is fed back if the old one was.
    """
    old, new = trained["inputs"], list(map(str, as_list(given.get("inputs"))))
    if len(new) != len(old) or new == old:
        return dict(given)
    names = dict(zip(old, new, strict=True))
    changes: dict[str, object] = {}
    others = [*trained["targets"], *trained["weights"]]
    if trained["window"]:
        require_same_places(old, new)
        targets = [_target_for(name, names) for name in trained["targets"]]
        changes["targets"], others = targets, [*targets, *trained["weights"]]
    for option in FIELD_OPTIONS:
        fields = trained.get(option, [])
        origins = {names.get(name, name): name for name in fields}
        origins |= {name: name for name in fields if name in others}
        if isinstance(fields, dict):
            changes[option] = {name: fields[origin] for name, origin in origins.items()}
        else:
            changes[option] = list(origins)
    return changes | dict(given)


def _plain(item: slice) -> slice:
    if item.step not in (None, 1):
        return item
    return slice(item.start or None, item.stop)


def require_same_places(old: Sequence[str], new: Sequence[str]) -> None:
    """Refuse the inputs of training in another order, since they stand for those by place."""
    keys = list(map(field_key, old))
    if keys != (moved := list(map(field_key, new))) and all(key in moved for key in keys):
        raise InputError(
            f"The model takes its inputs in the order {' '.join(old)}. Give inputs in that order."
        )


def _target_for(target: str, names: Mapping[str, str]) -> str:
    """Return a target's name in data whose inputs have the new `names`."""
    array, items = field_key(target)
    for old, new in names.items():
        if field_key(old) == (array, items):
            return new
    # Another part of an input's array moves with it, so that their shared values are still seen.
    for old, new in names.items():
        if field_key(old)[0] == array:
            return target.replace(array, field_key(new)[0], 1)
    return target
