"""Turns the settings into command-line flags, and parsed flags back into settings."""

import argparse
import time
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

from hpctrain.base.errors import InputError
from hpctrain.base.options import as_list
from hpctrain.builders import subjects
from hpctrain.settings.checking import make_settings, overlaid
from hpctrain.settings.definitions import Settings, sections
from hpctrain.settings.unused import warn_of_idle_settings

_IN_WORDS = ("optimizer", "schedule", "memory_budget", "bucket_size")


def add_settings(parser: argparse.ArgumentParser, only: Iterable[str] | None = None) -> None:
    """Add `--config` and a flag for each setting, or flags without defaults for `only` these."""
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
    """Return the settings that flags gave.

    If the command takes all settings, they are also laid over its `--config` file, and checked.
    """
    flags = {
        name: value for name, value in vars(arguments).items() if name in Settings.model_fields
    }
    for name in flags:
        if flags[name] == ["none"]:
            flags[name] = [] if name in ("hidden", "targets") else "none"
    if "config" not in arguments:
        return flags
    if arguments.config:
        from hpctrain.settings.yaml_file import read_settings

        flags = overlaid(read_settings(arguments.config), flags)
    settings = make_settings(subjects.with_presets(flags))
    warn_of_idle_settings([settings])
    subjects.warn_of_unused_keys(flags)
    return settings.model_dump(exclude_unset=True)


def default_text(name: str) -> str:
    """Return a setting's default as one would type it after its flag."""
    default = Settings.model_fields[name].default
    if isinstance(default, list | dict):
        return " ".join(map(str, default))
    if isinstance(default, bool):
        return str(default).lower()
    return "" if default is None else str(default)


def process_start() -> float:
    """Return when this process started, on the clock of `time.monotonic`."""
    return time.monotonic() - max(0, time.time() - psutil.Process().create_time())


def _origin(name: str) -> object:
    return typing.get_origin(Settings.model_fields[name].annotation)


def _options(name: str, with_default: bool) -> dict[str, Any]:
    field = Settings.model_fields[name]
    default = default_text(name) if with_default else ""
    options: dict[str, Any] = {
        "metavar": "VALUE",
        "help": f"{field.description} [{default}]" if default else field.description,
    }
    if _origin(name) is dict:
        return options | {"nargs": "+", "action": _ExtendMapping, "metavar": "KEY=VALUE"}
    if _origin(name) is list or name in _IN_WORDS:
        return options | {"nargs": "*" if name == "hidden" else "+"}
    if bool in (field.annotation, *typing.get_args(field.annotation)):
        return options | {"nargs": "?", "const": "true", "metavar": "true|false"}
    return options


class _ExtendMapping(argparse.Action):
    def __call__(
        self, _: object, found: argparse.Namespace, words: object, flag: str | None = None
    ) -> None:
        pairs = [pair for word in as_list(words) for pair in _pairs(self.dest, str(word))]
        setattr(found, self.dest, getattr(found, self.dest, {}) | dict(pairs))
        found.as_typed += [(f"{key} of {flag}", value) for key, value in pairs]


def _pairs(name: str, word: str) -> Iterable[tuple[str, object]]:
    """Read keys and values from a word like `b=[2,3]`, or from a YAML or JSON mapping."""
    from hpctrain.settings.yaml_file import NAMING, parse

    if word.lstrip().startswith("{") and isinstance(whole := parse(word, f"--{name}", name), dict):
        return whole.items()
    key, equals, text = word.partition("=")
    if not (key and equals):
        raise InputError(f"--{name} takes KEY=VALUE words, not {word!r}.")
    return [(key, text if name in NAMING else parse(text, f"--{name} {word}", name))]
