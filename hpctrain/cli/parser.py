"""The argument parser of every command, which checks paths and words mistakes plainly."""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from hpctrain.base.errors import InputError, file_errors, near_choices
from hpctrain.base.options import as_list, checked_path

# Words under these are paths, also where they stay text because they may be patterns.
_METAVARS_OF_PATHS = ("DIR", "FILE", "PATH")


class Parser(argparse.ArgumentParser):
    """Takes no abbreviations, and raises an InputError where argparse would print its usage.

    Its result lists each flag with its value under `as_typed`, so that repeats can be found.
    """

    def __init__(self, prog: str, description: str | None = None, **options: Any) -> None:
        super().__init__(prog, description=description, allow_abbrev=False, **options)
        self.register("action", None, _Store)
        self.register("type", Path, _path)
        self.set_defaults(as_typed=[])

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments: -"):
            flag = message.split()[2].partition("=")[0]
            flags = (name for name in self._option_string_actions if name.startswith("--"))
            raise InputError(f"There is no flag {flag}. {near_choices(flag, flags)}")
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


class _Store(argparse.Action):
    """The default action: it checks paths, stores the value, and notes it in `as_typed`."""

    def __call__(
        self, _: object, found: argparse.Namespace, values: object, flag: str | None = None
    ) -> None:
        if self.type is None and self.metavar in _METAVARS_OF_PATHS:
            paths = [checked_path(str(word)) for word in as_list(values)]
            values = paths if isinstance(values, list) else paths[0]
        setattr(found, self.dest, values)
        if flag:
            found.as_typed.append((flag, " ".join(map(str, as_list(values)))))


def _path(word: str) -> Path:
    """Check a path that need not exist, so that `exists` and `is_dir` cannot fail on it later."""
    try:
        path = Path(checked_path(word or "."))
        with file_errors(f"Cannot use {path}"), suppress(FileNotFoundError, NotADirectoryError):
            path.stat()
    except InputError as error:  # argparse would put words of its own in a ValueError's place
        raise argparse.ArgumentTypeError(str(error).removesuffix(".")) from None
    return path
