"""A run's identity: the settings, objects and data that a resume must match.

`run.json` stores the identity. Only keys that both sides have are compared, so a key that is
reworded is no longer checked for older runs.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from hpctrain.base.errors import InputError, listing
from hpctrain.base.options import as_list
from hpctrain.base.units import parse_size
from hpctrain.data.order import ORDER_VERSION
from hpctrain.distributed.group import Group
from hpctrain.loaders.loader import Loader
from hpctrain.models.scaled import State
from hpctrain.runs import code_copy, saving, upgrade
from hpctrain.runs.folder import CODE_FILES, KNOWN_BY, DamagedJson, RunFolder, read_json, strict
from hpctrain.runs.hidden_text import Hidden
from hpctrain.settings.checking import NAMING_CODE
from hpctrain.settings.definitions import Settings, is_free
from hpctrain.settings.run_spec import RunSpec, description_of

_ORDER_KEY = "the version of the row order"
_DATA_KEY = re.compile(r"(.+) \((training|validation) data\)")
_WITHOUT_IDENTITY = (
    "Without it the run cannot resume. Restore it, or set another out, with init_from to start "
    "from this run's weights."
)


def of_spec(
    spec: RunSpec, optimizer_lines: str | None, descriptions: Mapping[str, object], order: int
) -> State:
    """Return the part of an identity that does not depend on the data.

    Args:
        optimizer_lines: The optimizers in their standard wording, unless one is an object.
        descriptions: What the user's objects were built with.
        order: The version of the row order.
    """
    found = {name: value for name, value in spec.settings.model_dump().items() if not is_free(name)}
    found["memory_budget"] = parse_size(found["memory_budget"])
    for name in (*NAMING_CODE, "init_from"):  # a project may move to another folder
        if found[name]:
            found[name] = Path(found[name]).name
    for name in found.keys() & spec.objects.keys():
        if (whole := description_of(spec[name], with_text=True)) != getattr(spec.settings, name):
            found[name] = Hidden(Path(whole).name if name in NAMING_CODE else whole)
    if optimizer_lines is not None:
        found["optimizer"] = optimizer_lines
    if source := spec.settings.init_from:  # which may have been moved, trained on or removed since
        file = Path(source) if Path(source).is_file() else RunFolder(source).model
        checksum = saving.checksum(file)
        found["the source of init_from"] = {KNOWN_BY: [source, checksum] if checksum else [source]}
    found |= descriptions
    found[CODE_FILES] = code_copy.digests_of(spec.code)
    found["a transform"] = spec.transform is not None
    found[_ORDER_KEY] = order
    return _as_stored(found)


def of_data(group: Group, train: Loader, valid: Loader | None, with_values: bool) -> State:
    """Return the part of an identity that describes the data. Collective.

    `with_values` adds the data's fingerprints, which need the checksums of all values.
    """

    def of_this_rank() -> State:
        facts: State = {"validation data": valid is not None}
        for name, loader in (("training", train), ("validation", valid)):
            if loader and with_values:
                facts |= {f"{key} ({name} data)": v for key, v in loader.fingerprint().items()}
        return facts

    if not train.batching.per_rank:
        return _as_stored(group.run_on_root(of_this_rank))
    everyone = group.allgather(group.run_on_all(of_this_rank))
    return _as_stored({key: [facts.get(key) for facts in everyone] for key in everyone[0]})


def of_run_in(out: str | None) -> State:
    """Return the identity of the run that would be resumed in `out`, or else an empty dict.

    Errors are left to `require_own_folder`, which explains them.
    """
    with suppress(InputError, OSError):
        if out and (folder := RunFolder(out)).has_results():
            return _read(folder) or {}
    return {}


def order_version(stored: State) -> int:
    """Return the version of the row order. A run keeps the one that it began with."""
    version = stored.get(_ORDER_KEY)
    return version if isinstance(version, int) and 1 <= version < ORDER_VERSION else ORDER_VERSION


def require_own_folder(folder: RunFolder, identity: State, settings: Settings) -> None:
    """Refuse a folder with the results of another run. A failed start may be overwritten."""
    try:
        theirs = _read(folder)
    except DamagedJson as damage:
        raise InputError(f"{damage} {_WITHOUT_IDENTITY}") from None
    if theirs is None:
        if folder.has_checkpoints():
            raise InputError(f"{folder.identity} is missing. {_WITHOUT_IDENTITY}")
        names = (
            folder.config,
            folder.files,
            folder.metrics,
            folder.summary,
            folder.model,
            folder.checkpoints,
        )
        if taken := [path.name for path in names if path.exists()]:
            raise InputError(
                f"{folder.path} holds {listing(taken)} from something else. Set another out."
            )
    elif folder.has_results() and (changes := _differences(theirs, identity, settings)):
        raise InputError(
            f"{folder.path} holds another run: {'; '.join(changes[:8])}. "
            f"Put those back to resume it, or set another out.{_hint_of_release(theirs, identity)}"
        )


def _hint_of_release(theirs: State, ours: State) -> str:
    """Explain why a run of an earlier release may find other rows or values in the same files."""
    data = filter(_DATA_KEY.fullmatch, theirs.keys() & ours.keys())
    if CODE_FILES in theirs or all(_are_same(theirs[key], ours[key]) for key in data):
        return ""
    return (
        " If the files are the same, the release that began this run read them otherwise. It "
        "overlooked some times and coordinates, took rows that were never written for data, and "
        "took zeros in Zarr for missing values. Finish the run with that release, or start from "
        "its weights with init_from."
    )


def _read(folder: RunFolder) -> State | None:
    if (stored := read_json(folder.identity).get("identity")) is None:
        return None
    defaults = {name: field.default for name, field in Settings.model_fields.items()}
    return upgrade.identity(stored, defaults)


def _as_stored(identity: State) -> State:
    """Convert values as JSON does, such as tuples to lists."""
    return {
        key: value if isinstance(value, Hidden) else json.loads(json.dumps(value))
        for key, value in identity.items()
    }


def _differences(theirs: State, ours: State, settings: Settings) -> list[str]:
    found: list[str] = []
    of_data: dict[str, dict[str, tuple[object, object]]] = {}
    for name, value in ours.items():
        if name not in theirs or name == CODE_FILES or _are_same(theirs[name], value):
            continue
        if key := _DATA_KEY.fullmatch(name):
            of_data.setdefault(key[2], {})[key[1]] = theirs[name], value
        else:
            found.append(_change_in_words(name, theirs[name], value))
    for data, facts in of_data.items():
        paths = settings.valid if data == "validation" and settings.valid else settings.train
        where = f" in {listing(as_list(paths))}" if paths else ""
        found.append(f"the {data} data{where} has changed ({_data_change_in_words(facts)})")
    return found


def _data_change_in_words(facts: Mapping[str, tuple[object, object]]) -> str:
    """Describe the plainest of the facts that differ between two fingerprints of data."""
    for name in ("rows", "files"):
        if name in facts:
            return f"it had {facts[name][0]} {name} and now has {facts[name][1]}"
    if "fields" in facts:
        return f"its fields were {facts['fields'][0]} and are now {facts['fields'][1]}"
    if facts.keys() & {"rows per file", "file order"}:
        return "its files have other sizes or another order"
    if "selected rows" in facts:
        return "other rows are selected"
    match facts.get("digests of the fields"):
        case dict(before), dict(now):
            return f"other values in {listing([n for n in now if before.get(n) != now[n]])}"
    return "it is read in other blocks" if "blocks" in facts else "other values"


def _change_in_words(name: str, theirs: object, ours: object) -> str:
    if isinstance(ours, Hidden):
        return f"{name} has changed"
    return f"{name} was {json.dumps(theirs)} and is now {json.dumps(ours)}"


def _are_same(theirs: object, ours: object) -> bool:
    if isinstance(ours, Hidden):
        return ours.matches(theirs)
    if isinstance(theirs, dict) and isinstance(ours, dict) and KNOWN_BY in ours:
        return bool(set(theirs.get(KNOWN_BY, ())) & set(ours[KNOWN_BY]))
    return json.dumps(theirs, sort_keys=True) == json.dumps(strict(ours), sort_keys=True)
