"""Reads and writes settings as YAML. Reading builds only plain values, and keeps names as text."""

import io
import re
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml import YAML, MappingNode, Node, SafeConstructor, ScalarNode, YAMLError

from hpctrain.base.errors import InputError
from hpctrain.base.options import read_options_file

MAX_VALUES = 1_000_000
MAX_DEPTH = 32

# What a value starts after. Counting these takes a moment, where parsing would take a minute.
_BEFORE_A_VALUE = re.compile(rb"[,\[{]|[-?:]\0?\s")

# The settings of files, fields and dates, where `007`, `1.10` or `true` is no number or boolean.
# The schema knows them too, but a sweep's status has no time to import it.
NAMING = (
    *("train", "valid", "out", "init_from", "optimizer_file"),
    *("inputs", "targets", "weights", "constants", "pad", "lengths"),
    *("concatenate", "split_by", "metrics_by", "monitor"),
    *("period", "valid_period", "shard_model"),
)
# The types that stay text under each key. A sweep's `slurm` has names and flags.
_AS_WRITTEN: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(NAMING, (bool, int, float)),
    "slurm": (int, float),
}


class _Unquoted(NamedTuple):
    """A word that YAML takes for a number, a boolean or a date."""

    text: str
    value: object


class _TooLarge(Exception):
    """A document has more values or levels than the limits allow."""


class _KeepingText(SafeConstructor):
    def construct_document(self, node: Node) -> object:
        _require_small(node)
        return super().construct_document(node)

    def unquoted(self, node: ScalarNode) -> _Unquoted:
        try:
            value = SafeConstructor.yaml_constructors[node.tag](self, node)
        except (ValueError, LookupError):  # as for 2025-31-01, which only looks like a date
            value = None
        return _Unquoted(str(node.value), value)


for _type in ("bool", "int", "float", "timestamp"):
    _KeepingText.add_constructor(f"tag:yaml.org,2002:{_type}", _KeepingText.unquoted)


def setting_name(key: str) -> str:
    """Return the setting that a key names, which a file may spell with capitals and dashes."""
    return key.lower().replace("-", "_")


def read_settings(path: Path) -> dict[str, object]:
    """Read a file's settings, with their keys in lower case and underscores for dashes."""
    found = parse(read_options_file(path, "the settings file"), str(path))
    if not isinstance(found, dict | None):
        raise InputError(f"{path} must hold lines such as `batch_size: 128`, with that space.")
    settings = {setting_name(key): value for key, value in (found or {}).items()}
    if len(settings) < len(found or {}):
        raise InputError(f"{path} gives a setting twice, in different spellings. Keep one.")
    return settings


def parse(content: str | bytes, source: str, setting: str | None = None) -> object:
    """Parse the value of `setting`, or else a mapping of settings. `source` is for messages."""
    try:
        stored = content.encode(errors="replace") if isinstance(content, str) else content
        if next(islice(_BEFORE_A_VALUE.finditer(stored), MAX_VALUES, None), None):
            raise _TooLarge
        return _plain(_yaml().load(content), setting, source)
    except _TooLarge:
        raise InputError(
            f"{source} has over {MAX_VALUES:,} values or {MAX_DEPTH} levels."
        ) from None
    except RecursionError:
        raise InputError(f"{source} is nested more than {MAX_DEPTH} deep.") from None
    except (YAMLError, TypeError, ValueError, OverflowError) as error:  # also odd keys and escapes
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        hint = " Indent with spaces." if "\\t" in problem else ""
        hint += " Put a value that starts with * in quotes." if "alias" in str(error) else ""
        line = f", line {mark.line + 1}" if mark else ""
        raise InputError(f"{source}{line} is not valid YAML: {problem}.{hint}") from None


def to_text(values: Mapping[str, object]) -> str:
    """Write the values as YAML that `read_settings` reads back unchanged."""
    text = io.StringIO()
    _yaml().dump(dict(values), text)
    return text.getvalue()


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _KeepingText
    yaml.width = 1000
    yaml.representer.sort_base_mapping_type_on_output = False
    return yaml


def _require_small(document: Node) -> None:
    """Count the values before any is built, since a few aliases can stand for billions."""
    level, values = [document], 1
    for _ in range(MAX_DEPTH + 1):
        below = islice(chain.from_iterable(map(_children, level)), MAX_VALUES + 1 - values)
        level = list(below)
        values += len(level)
    if level or values > MAX_VALUES:
        raise _TooLarge


def _children(node: Node) -> Iterable[Node]:
    if isinstance(node, MappingNode):
        return chain.from_iterable(node.value)
    return () if isinstance(node, ScalarNode) else node.value


def _plain(value: object, setting: str | None, source: str) -> object:
    """Copy a value so that it has no shared parts, and decide what its unquoted words mean.

    `setting` is the setting that has this value, or None for a mapping of settings.
    """
    if isinstance(value, dict):
        found = {}
        for written, item in value.items():
            key = written.text if isinstance(written, _Unquoted) else str(written)
            owner = setting_name(key) if setting in (None, "sweep") else setting
            found[key] = _plain(item, owner, source)
        if len(found) < len(value):
            raise InputError(f"{source} gives a key twice, once in quotes. Keep one.")
        return found
    if isinstance(value, list):
        return [_plain(item, setting, source) for item in value]
    if isinstance(value, _Unquoted):
        return _meaning(value, setting)
    return None if value is None else str(value)


def _meaning(word: _Unquoted, setting: str | None) -> object:
    if not isinstance(word.value, bool | int | float):
        return word.text
    # A number that prints as it was written loses nothing, and stored sweeps hold it as a number.
    is_exact = not isinstance(word.value, bool) and str(word.value) == word.text
    is_name = type(word.value) in _AS_WRITTEN.get(setting or "", ())
    return word.text if is_name and not is_exact else word.value
