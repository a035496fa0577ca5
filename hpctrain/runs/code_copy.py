"""A run's copy of the user's source files, and whether the run may import what it names.

The copy lies in `code/DIGEST/`, and never changes. A signed record in `run.json`, `model.pt` and
each checkpoint says which copy is theirs, and what is called with which arguments.
"""

import hashlib
import json
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpctrain.base import atomic
from hpctrain.base.errors import InputError, listing
from hpctrain.cluster import slurm
from hpctrain.runs import signing
from hpctrain.runs.folder import RunFolder, read_json
from hpctrain.settings.definitions import Settings
from hpctrain.settings.importing import Importer, SourceFile
from hpctrain.settings.user_code import Code, optimizer_calls, references_in
from hpctrain.settings.yaml_file import read_settings

Record = dict[str, Any]


def digests_of(code: Code) -> dict[str, str]:
    """Return the SHA-256 of each source file, by its name in the copy, and of each file read."""
    sources = {_file_name(name, one.path): one.digest for name, one in code.sources().items()}
    return sources | code.all_files_read()


def keep(folder: RunFolder, code: Code, settings: Settings, last: Record | None) -> Record | None:
    """Copy the files that have been imported, unless the record `last` has them all.

    Return the record, or None for a run that names no code.
    """
    if not code.used:
        return None
    sources = code.sources()
    record: Record = {
        "references": sorted(code.used),
        "model_args": settings.model_args,
        "files": {n: {"path": str(one.path), "sha256": one.digest} for n, one in sources.items()},
    }
    if calls := optimizer_calls(dict(settings)):
        record["optimizer"] = calls
    if last and _signed_part(last) == record:
        return last
    for name, source in sources.items():
        _write(source, place_of(folder, record) / _file_name(name, source.path))
    return record | {"signature": signing.sign(record)}


def code_of(folder: RunFolder, saved: Mapping[str, Any], file: Path) -> Code:
    """Return the code of a saved model. A forbidden import is refused when it is attempted."""
    settings, record = saved["settings"], saved["code"]
    if not _is_well_formed(record):
        raise InputError(f"{file} was not written by hpctrain.")
    if not (references := references_in(settings)):
        return Code(allowed=frozenset(), obstacle=_foreign(folder, settings, None))
    if record and record.get("signature"):
        is_own = _is_signed(record) and record["model_args"] == settings["model_args"]
        is_own = is_own and record.get("optimizer", []) == optimizer_calls(settings)
    else:  # from an earlier release, or from a node that could not reach the user's home
        is_own = _lies_where_trained(folder, settings, file)
    if not is_own:
        return Code(allowed=frozenset(), obstacle=_foreign(folder, settings, record))
    if not record:
        return Code(allowed=references, obstacle=_foreign(folder, settings, None))
    try:
        copy = _importer(folder, record)
    except InputError as damage:
        return Code(allowed=frozenset(), obstacle=f"{damage} {_request(settings)}")
    copied = frozenset(record["references"])
    return Code(copy, copied, frozenset(), _foreign(folder, settings, record))


def code_to_train(settings: Settings) -> Code:
    """Return the run's copy of the code for a requeued job, and otherwise the user's files."""
    if not (settings.out and references_in(dict(settings)) and slurm.restarts()):
        return Code()
    folder = RunFolder(settings.out)
    try:
        record = read_json(folder.identity).get("code")
        jobs = [attempt["job"] for attempt in read_json(folder.summary).get("attempts", ())]
        is_of_this_job = slurm.this_job() in filter(None, jobs) and _is_mine(folder.identity)
        if record and _is_well_formed(record) and (is_of_this_job or _is_signed(record)):
            return Code(_importer(folder, record), frozenset(record["references"]))
    except InputError:  # The resume then compares the user's files with the checkpoint's record.
        pass
    return Code()


def edited_files(record: Record | None, code: Code) -> list[Path]:
    """Return the user's files that differ from those in a record."""
    sources, edited = code.sources(), []
    for name, entry in (record["files"] if record else {}).items():
        if (source := sources.get(name)) and source.digest != entry["sha256"]:
            edited.append(source.path)
    return edited


def place_of(folder: RunFolder, record: Record) -> Path:
    """Return the folder that holds the files of a record."""
    digests = json.dumps(
        {name: one["sha256"] for name, one in record["files"].items()}, sort_keys=True
    )
    return folder.code / hashlib.sha256(digests.encode()).hexdigest()[:12]


def _file_name(module: str, original: Path) -> str:
    return module.replace(".", "/") + ("/__init__.py" if original.name == "__init__.py" else ".py")


def _is_well_formed(record: Any) -> bool:
    match record:
        case {"references": list(), "model_args": dict(), "files": dict(files)}:
            with suppress(TypeError, ValueError):
                json.dumps(record, sort_keys=True)
                return all({"path", "sha256"} <= set(entry) for entry in files.values())
    return record is None


def _signed_part(record: Record) -> Record:
    return {key: value for key, value in record.items() if key != "signature"}


def _is_signed(record: Record) -> bool:
    return signing.is_signed(_signed_part(record), record.get("signature"))


def _write(source: SourceFile, target: Path) -> None:
    if target.is_file() and target.read_bytes() == source.content:
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    original = source.read_from.resolve()
    with atomic.replacing(target, like=original) as draft:
        with suppress(OSError):  # Some file systems have no permissions.
            found = draft.stat()
            draft.chmod(found.st_mode & _reach_of(original, found.st_gid))
        draft.write_bytes(source.content)


def _reach_of(path: Path, group: int) -> int:
    """Return the mode bits of the users who can reach a file through the folders above it."""
    if not path.parent.exists():
        return stat.S_IRWXU
    folders = [above.stat() for above in path.parents]
    if all(one.st_mode & stat.S_IXOTH for one in folders):
        return stat.S_IRWXU | stat.S_IRWXG | stat.S_IRWXO
    if all(
        one.st_mode & (stat.S_IXGRP if one.st_gid == group else stat.S_IXOTH) for one in folders
    ):
        return stat.S_IRWXU | stat.S_IRWXG
    return stat.S_IRWXU


def _importer(folder: RunFolder, record: Record) -> Importer:
    sources = {}
    for name, entry in record["files"].items():
        original = Path(entry["path"])
        copy = (place_of(folder, record) / _file_name(name, original)).absolute()
        # The original does as well while it is unchanged, as when only model.pt was passed on.
        for path in (copy, original):
            if os.access(path, os.R_OK) and path.is_file():
                source = SourceFile(original, path.read_bytes(), path)
                if source.digest == entry["sha256"]:
                    sources[name] = source
                    break
        else:
            raise InputError(f"The run's copy of its code, {copy}, is missing or has changed.")
    return Importer(sources)


def _lies_where_trained(folder: RunFolder, settings: Mapping[str, Any], file: Path) -> bool:
    """Whether the user owns the run, it has not moved, and its files name the same code."""
    out = Path(settings.get("out") or "")
    try:
        config = read_settings(folder.config)
        # /proc has links that lead to the working directory, wherever that is.
        is_fixed = out.is_absolute() and not any(
            above.resolve().is_relative_to("/proc") for above in out.parents
        )
        return (
            is_fixed
            and out.samefile(folder.path)
            and all(map(_is_mine, (folder.path, folder.config, file)))
            and references_in(config) == references_in(settings)
            and optimizer_calls(config) == optimizer_calls(settings)
            and (config.get("model_args") or {}) == settings["model_args"]
        )
    except (InputError, OSError):
        return False


def _is_mine(path: Path) -> bool:
    return path.stat().st_uid == os.geteuid()


def _foreign(folder: RunFolder, settings: Mapping[str, Any], record: Record | None) -> str:
    place = place_of(folder, record) if record else None
    where = f" Its copy of the code is in {place}." if place and place.is_dir() else ""
    return (
        f"{folder.path} is not signed as your own run, so none of its code is run unasked. "
        f"{_request(settings)}{where}"
    )


def _request(settings: Mapping[str, Any]) -> str:
    """Describe the code that a run names, as JSON so that its text cannot steer the terminal."""
    named = listing(map(json.dumps, sorted(references_in(settings)))) or "no code"
    arguments = settings.get("model_args")
    shown = f", with the model_args {json.dumps(arguments, default=repr)}" if arguments else ""
    if calls := optimizer_calls(settings):
        shown += f", with the optimizer {json.dumps(calls)}"
    return f"The run names {named}{shown}."
