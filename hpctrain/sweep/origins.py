"""Checks, by their runs' identities, that trials were trained on the same data and code."""

import ast
import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePath

from hpctrain.base.errors import InputError
from hpctrain.base.options import as_list
from hpctrain.builders import subjects
from hpctrain.report.page import Record
from hpctrain.runs.folder import CODE_FILES, KNOWN_BY, RunFolder, read_json
from hpctrain.sweep.folder import Sweep, trial_name
from hpctrain.sweep.yardstick import settings_behind_validation

_OF_THE_SHAPES = ("constants", "pad", "concatenate", "lengths")
_OF_PADDING = ("model", "standardize", "grid_axes")  # which decide the width of padded rows
_OF_TRAINING = ("train", "rollout", "crop")
_NAMING_CODE = ("model", "loss", "objective", "constraint", "after_update", "metrics")
_MOST_NEIGHBOURS = 32  # Each was compared with its own, and the ranking compares all.


def require_same_origins(sweep: Sweep, number: int, identity: Record) -> None:
    """Refuse a trial whose data or code differ from those of the trials that have results."""
    origins = _Origins(sweep)
    origins.add(number, identity)
    for other in _neighbours(sweep, number):
        clash = origins.add(other, _identity_of(sweep, other))
        if clash and clash[1] == number:
            raise InputError(
                f"Since {sweep.out / trial_name(other)} was trained, {clash[0]} has changed, so "
                "the trials would not compare. Undo that, set another out, or remove the earlier "
                "trials' folders."
            )


def unequal_origins(sweep: Sweep, numbers: Iterable[int]) -> str | None:
    """Return the reason why these trials cannot be compared, or None if they can."""
    origins = _Origins(sweep)
    for number in numbers:
        if clash := origins.add(number, _identity_of(sweep, number)):
            what, other = clash
            return (
                f"Trials {other} and {number} differ in {what}. Remove the folders of the trials "
                "that are out of date, and run the sweep again."
            )
    return None


class _Origins:
    """The data and code of trials, which must agree wherever no swept setting explains a change."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._seen: dict[tuple[str, str, str], tuple[object, int]] = {}
        self._syntax: dict[object, str] = {}  # of source files, by their digests
        of_validation = {*settings_behind_validation(sweep), *_OF_THE_SHAPES}
        if "pad" in (*sweep.settings, *sweep.keys):
            of_validation.update(_OF_PADDING)
        self._behind_data = {
            "validation data": [key for key in sweep.keys if key in of_validation],
            "training data": [key for key in sweep.keys if key in (*of_validation, *_OF_TRAINING)],
        }

    def add(self, number: int, identity: Record) -> tuple[str, int] | None:
        """Add a trial. If it differs from an earlier one, return in what, and from which trial."""
        for what, scope, key, value in self._facts(number, identity):
            first, other = self._seen.setdefault((what, scope, key), (value, number))
            if first != value and not (
                key in identity.get(CODE_FILES, {})
                and self._read_alike(key, first, value, (other, number))
            ):
                return what, other
        return None

    def _read_alike(self, name: str, one: object, other: object, numbers: Iterable[int]) -> bool:
        """Whether two versions of a source file, given as digests, differ only in comments."""
        if one not in self._syntax or other not in self._syntax:
            for number in numbers:
                for path in _versions_of(name, RunFolder(self._sweep.out / trial_name(number))):
                    with suppress(OSError, SyntaxError, ValueError):
                        source = path.read_bytes()
                        self._syntax[hashlib.sha256(source).hexdigest()] = _syntax_of(source)
        return one in self._syntax and self._syntax[one] == self._syntax.get(other)

    def _facts(self, number: int, identity: Record) -> Iterator[tuple[str, str, str, object]]:
        """Yield each fact's description, the swept values it depends on, its key and its value."""
        values = self._sweep.values(number)
        # Data that streams is digested by whole blocks, which training and validation may share.
        reading = [values.get(name) for name in ("memory_budget", "rollout", "crop")]
        reading += [identity.get(f"blocks ({data})") == "in memory" for data in self._behind_data]
        for data, keys in self._behind_data.items():
            rows = repr([values[key] for key in keys])
            for name, digest in identity.get(f"digests of the fields ({data})", {}).items():
                yield f"the {data}", rows, name, digest
            fields = repr([rows, values.get("inputs"), values.get("targets")])
            way = repr([fields, reading])
            scopes = {"rows": fields, "sampled values": fields, "digest of the values": way}
            for name, scope in scopes.items():
                if (key := f"{name} ({data})") in identity:
                    yield f"the {data}", scope, key, identity[key]
        if subjects.description_key(identity.get("model")):  # model_args holds that file's lines
            arguments = repr([value for key, value in values.items() if key.startswith("model")])
            yield "the model's description", arguments, "", identity["model_args"]
        named = (str(one) for key in _NAMING_CODE if key in values for one in as_list(values[key]))
        folders = repr([PurePath(one).parent for one in named if ":" in one])
        for name, digest in identity.get(CODE_FILES, {}).items():
            yield f"the code in {name}", folders, name, digest
        for checksum in identity.get("the source of init_from", {}).get(KNOWN_BY, [])[1:]:
            yield "the model of init_from", repr(values.get("init_from")), "", checksum


def _versions_of(name: str, run: RunFolder) -> Iterator[Path]:
    """Return a run's copies of a source file, and the user's files that the run has copied."""
    record = read_json(run.identity).get("code") or {}
    originals = [Path(entry["path"]) for entry in record.get("files", {}).values()]
    copies = [folder / name for folder in run.code.glob("*")]
    return (path for path in (*copies, *originals) if path.suffix == ".py" and path.is_file())


def _syntax_of(source: bytes) -> str:
    """Return Python code in a form that has no comments, docstrings or layout."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return ast.dump(tree)


def _neighbours(sweep: Sweep, number: int) -> Iterator[int]:
    """Yield the nearest other trials that have results."""
    names = (path.name.removeprefix("trial-") for path in sweep.out.glob("trial-*"))
    others = {int(name) for name in names if name.isdecimal()} - {number}
    nearest = sorted((n for n in others if n < sweep.count), key=lambda n: abs(n - number))
    trained = (n for n in nearest if RunFolder(sweep.out / trial_name(n)).has_results())
    return islice(trained, _MOST_NEIGHBOURS)


def _identity_of(sweep: Sweep, number: int) -> Record:
    with suppress(InputError):  # A trial's state tells of its damaged files.
        return read_json(RunFolder(sweep.out / trial_name(number)).identity).get("identity") or {}
    return {}
