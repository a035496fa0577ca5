"""The settings as flags."""

import argparse
import time
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

from hpctrain.errors import InputError
from hpctrain.settings.checking import overlaid
from hpctrain.settings.schema import Settings, sections

_IN_WORDS = ("optimizer", "schedule", "memory_budget")


def add_settings(parser: argparse.ArgumentParser, only: Iterable[str] | None = None) -> None:
    """A flag for each setting and `--config`, or else for `only` these, with no default shown."""
    if only is None:
        parser.add_argument(
            "--config", type=Path, metavar="FILE", help="Settings in YAML. Flags win."
        )
    for heading, names in sections().items():
        group = parser.add_argument_group(heading)
        for name in names if only is None else [name for name in names if name in only]:
            group.add_argument(
                f"--{name}", default=argparse.SUPPRESS, **_options(name, only is None)
            )


def given_settings(arguments: argparse.Namespace) -> dict[str, object]:
    """The flags over the file."""
    flags = {
        name: value for name, value in vars(arguments).items() if name in Settings.model_fields
    }
    for name in flags:
        if _origin(name) is dict:
            flags[name] = _mapping(name, flags[name])
        elif isinstance(flags[name], list) and flags[name] == ["none"]:
            flags[name] = [] if name == "hidden" else "none"
    if not getattr(arguments, "config", None):
        return flags
    from hpctrain.settings.yaml_file import read_settings

    return overlaid(read_settings(arguments.config), flags)


def default_text(name: str) -> str:
    """A setting's default as one would type it after its flag."""
    default = Settings.model_fields[name].default
    if isinstance(default, list | dict):
        return " ".join(map(str, default))
    if isinstance(default, bool):
        return str(default).lower()
    return "" if default is None else str(default)


def process_start() -> float:
    """On the clock of `time.monotonic`."""
    return time.monotonic() - max(0, time.time() - psutil.Process().create_time())


def _origin(name: str) -> object:
    return typing.get_origin(Settings.model_fields[name].annotation)


def _options(name: str, with_default: bool) -> dict[str, Any]:
    field, default = Settings.model_fields[name], with_default and default_text(name)
    options: dict[str, Any] = {
        "metavar": "VALUE",
        "help": f"{field.description} [{default}]" if default else field.description,
    }
    if _origin(name) is dict:
        return options | {"nargs": "+", "action": "extend", "metavar": "KEY=VALUE"}
    if _origin(name) is list or name in _IN_WORDS:
        return options | {"nargs": "*" if name == "hidden" else "+"}
    if field.annotation in (bool, bool | None):
        return options | {"nargs": "?", "const": True, "metavar": "true|false"}
    return options


def _mapping(name: str, words: list[str]) -> dict[str, object]:
    """From `a=1 b=[2,3]`, or from one YAML or JSON mapping."""
    from hpctrain.settings.yaml_file import parse

    found: dict[str, object] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if word.lstrip().startswith("{") and isinstance(whole := parse(word, f"--{name}"), dict):
            found |= whole
        elif equals and key:
            found[key] = value if name == "lengths" else parse(value, f"--{name} {word}")
        else:
            raise InputError(f"--{name} takes KEY=VALUE words, not {word!r}.")
    return found
