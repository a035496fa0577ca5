"""Decides which columns become x, y, w and ids."""

from collections import Counter
from collections.abc import Sequence

from hpctrain.errors import InputError, listing
from hpctrain.pack.source import Choice, Source

ROLES = {"x": "inputs", "y": "targets", "w": "weights", "ids": "ids"}


def choose(sources: Sequence[Source], asked: Choice) -> list[Choice]:
    """Each source's columns. The first source settles whatever was not asked for."""
    first, *others = sources
    choice = _fill_in(first, _look_up(first, asked))
    choices = [_look_up(source, choice) for source in sources]
    for source, chosen in zip(sources, choices, strict=True):
        _check(source, chosen)
    if not asked.get("x"):
        known = {name.lower() for name in first.columns}
        for source in others:
            if extra := [name for name in _spare(source, {}) if name.lower() not in known]:
                raise InputError(
                    f"{source.name} has {listing(extra)}, which {first.name} lacks. "
                    "Say what to take with --inputs."
                )
    return choices


def unchosen(source: Source, choice: Choice) -> list[str]:
    taken = {name for names in choice.values() for name in names}
    return [name for name in source.columns if name not in taken]


def _look_up(source: Source, asked: Choice) -> Choice:
    return {
        field: [name for word in words for name in source.find(word)]
        for field, words in asked.items()
        if words
    }


def _spare(source: Source, choice: Choice) -> list[str]:
    columns = source.columns
    return [n for n in unchosen(source, choice) if columns[n].numeric and not columns[n].unnamed]


def _fill_in(source: Source, asked: Choice) -> Choice:
    choice = dict(asked)
    wants_targets = "x" not in asked

    def take_namesake(field: str, *names: str) -> None:
        known = [*unchosen(source, choice), *(source.unusable if field in ("x", "y") else ())]
        if field not in choice and (found := [n for n in known if n.lower() in names]):
            choice[field] = source.find(found[0])

    take_namesake("ids", "id", "ids")
    if not source.is_table:
        take_namesake("x", "x")
        if wants_targets:
            take_namesake("y", "y")
        if "y" in choice:
            take_namesake("w", "w")
    if "x" not in choice:
        spare = _spare(source, choice)
        if "y" not in choice and len(spare) > 1:
            if not source.is_table:
                raise InputError(
                    f"{source.name} holds {listing(spare)}. "
                    "Say which are the --inputs and which the --targets."
                )
            choice["y"] = [spare.pop()]
        if not spare:
            raise InputError(f"{source.name} has no spare {source.noun} of numbers. Give --inputs.")
        choice["x"] = spare
    if source.is_table and "ids" not in choice:
        texts = [name for name in unchosen(source, choice) if not source.columns[name].numeric]
        choice["ids"] = texts[:1]
    return {field: choice[field] for field in ROLES if choice.get(field)}


def _check(source: Source, choice: Choice) -> None:
    numbers = [name for field, names in choice.items() if field != "ids" for name in names]
    if repeated := [name for name, count in Counter(numbers).items() if count > 1]:
        raise InputError(f"{source.name}: {listing(repeated)} is chosen more than once.")
    if texts := [name for name in numbers if not source.columns[name].numeric]:
        raise InputError(
            f"{source.name}: {listing(texts)} holds text, not numbers. "
            "Number its classes from 0, or keep it as --ids."
        )
    if len(choice.get("ids", ())) > 1:
        raise InputError(f"{source.name}: --ids takes one name, not {listing(choice['ids'])}.")
    if "w" in choice and "y" not in choice:
        raise InputError("--weights needs --targets.")
