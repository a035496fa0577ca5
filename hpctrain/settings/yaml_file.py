"""Settings as YAML. Reading builds plain values only."""

import io
from collections.abc import Mapping
from pathlib import Path

from ruamel.yaml import YAML, YAMLError

from hpctrain._options import read_options_file
from hpctrain.errors import InputError

MAX_VALUES = 1_000_000
MAX_DEPTH = 32


def read_settings(path: Path) -> dict[str, object]:
    """The file's mapping, with its keys in lower case and with underscores for dashes."""
    found = parse(read_options_file(path, "the settings file"), str(path))
    if not isinstance(found, dict | None):
        raise InputError(f"{path} must hold lines such as `batch_size: 128`, with that space.")
    settings = {str(key).lower().replace("-", "_"): value for key, value in (found or {}).items()}
    if len(settings) < len(found or {}):
        raise InputError(f"{path} gives a setting twice, in different spellings. Keep one.")
    return settings


def parse(content: str | bytes, source: str) -> object:
    """The plain value that this YAML holds. `source` names it in messages."""
    try:
        return _bounded(_yaml().load(content), source, [MAX_VALUES], 0)
    except RecursionError:
        raise InputError(f"{source} is nested more than {MAX_DEPTH} deep.") from None
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        hint = " Indent with spaces." if "\\t" in problem else ""
        hint += " Put a value that starts with * in quotes." if "alias" in str(error) else ""
        line = f", line {mark.line + 1}" if mark else ""
        raise InputError(f"{source}{line} is not valid YAML: {problem}.{hint}") from None


def to_text(values: Mapping[str, object]) -> str:
    """YAML that `read_settings` turns back into these values."""
    text = io.StringIO()
    _yaml().dump(dict(values), text)
    return text.getvalue()


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.width = 1000
    yaml.representer.sort_base_mapping_type_on_output = False
    return yaml


def _bounded(value: object, source: str, left: list[int], depth: int) -> object:
    """A copy without shared parts, since a few aliases can stand for billions of values."""
    left[0] -= 1
    if left[0] < 0 or depth > MAX_DEPTH:
        raise InputError(f"{source} has over {MAX_VALUES:,} values or {MAX_DEPTH} levels.")
    if isinstance(value, dict):
        return {key: _bounded(item, source, left, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_bounded(item, source, left, depth + 1) for item in value]
    return value if isinstance(value, bool | int | float | str | None) else str(value)
