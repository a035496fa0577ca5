"""Picks the command and turns its outcome into an exit status."""

import argparse
import importlib
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from hpctrain import __version__
from hpctrain.cluster import signals
from hpctrain.distributed import failure
from hpctrain.distributed.group import Group
from hpctrain.errors import InputError, Interrupted, near_choices

COMMANDS = {
    "fit": "Train. The same command again resumes.",
    "predict": "Write a run's predictions for some data.",
    "pack": "Turn tables and arrays into HDF5 shards.",
    "inspect": "Show what HDF5 files hold, and how to train on them.",
    "check": "Try the launcher, MPI, data and a few steps before a long job is queued.",
    "sweep": "Submit, run or rank the trials of a sweep.",
    "report": "Write report.html for a run or a sweep.",
    "export": "Write a model that runs without hpctrain.",
    "install-horovod": "Build Horovod against the installed torch and MPI.",
}
# These run on all ranks. The ranks meet first, so that even a misspelt flag is reported once.
_COLLECTIVE = (["fit"], ["predict"], ["check"], ["sweep", "run"])
_RESUMABLE = (["fit"], ["sweep", "run"])


class Parser(argparse.ArgumentParser):
    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **options, allow_abbrev=False)  # type: ignore[arg-type,misc]

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments: -"):
            flag = message.split()[2].partition("=")[0]
            flags = (name for name in self._option_string_actions if name.startswith("--"))
            raise InputError(f"There is no flag {flag}. {near_choices(flag, flags)}")
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    wants_help = bool({"-h", "--help"} & set(words))
    if _starts_with(words, _RESUMABLE) and not wants_help:
        signals.listen()
    warnings.formatwarning = lambda message, *_, **__: f"hpctrain: warning: {message}\n"
    group = Group()
    try:
        if _starts_with(words, _COLLECTIVE) and not wants_help:
            from hpctrain.distributed.joining import join

            group = join()
        return _run(words)
    except Interrupted:
        return 75
    except BrokenPipeError:
        if group.size > 1:
            group.abort(128 + signal.SIGPIPE)
        signals.discard_output()
        return 128 + signal.SIGPIPE
    except BaseException as error:
        if group.size == 1 and isinstance(error, KeyboardInterrupt):
            return 128 + signal.SIGINT
        if group.size == 1 and isinstance(error, SystemExit) and not failure.is_settled(error):
            raise
        return failure.report(group, error)


def _starts_with(words: list[str], commands: Sequence[list[str]]) -> bool:
    return any(words[: len(command)] == command for command in commands)


def _run(words: list[str]) -> int:
    name, *rest = words or ["--help"]
    if name == "--version":
        print(__version__)
        return 0
    if name in ("-h", "--help"):
        print("usage: hpctrain COMMAND [--help] ...\n")
        print("\n".join(f"  {command:17}{job}" for command, job in COMMANDS.items()))
        return 0 if words else 2
    if name not in COMMANDS:
        raise InputError(f"There is no command {name!r}. {near_choices(name, COMMANDS)}")
    command = importlib.import_module(f"hpctrain.cli.{name.replace('-', '_')}")
    parser = Parser(f"hpctrain {name}", description=command.__doc__)
    command.add_arguments(parser)
    if getattr(command, "TAKES_OTHER_WORDS", False):
        arguments, other_words = parser.parse_known_args(rest)
        arguments.other_words = other_words
    else:
        arguments = parser.parse_args(rest)
    return command.run(arguments) or 0
