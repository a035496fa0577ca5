"""Picks the command and turns its outcome into an exit status."""

import signal
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from types import ModuleType

from hpctrain.base.errors import InputError, Interrupted, near_choices
from hpctrain.base.options import warn_of_repeats
from hpctrain.base.version import __version__
from hpctrain.cli.parser import Parser
from hpctrain.cluster import signals
from hpctrain.distributed import failure
from hpctrain.distributed.group import Group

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


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or in the process's arguments, and give its exit status."""
    words = sys.argv[1:] if argv is None else list(argv)
    wants_help = bool({"-h", "--help"} & set(words))
    if _starts_with(words, _RESUMABLE) and not wants_help:
        signals.listen()
    warnings.formatwarning = lambda message, *_, **__: f"hpctrain: warning: {message}\n"
    group = Group()
    try:
        if _starts_with(words, _COLLECTIVE) and not wants_help:
            from hpctrain.distributed.startup import join

            group = join()
        return _run(words, group)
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
        if group.size == 1 and isinstance(error, SystemExit) and not failure.has_verdict(error):
            raise
        return failure.report(group, error)
    finally:
        signals.received.clear()  # They were meant for this command, and not for a later one.


def _starts_with(words: list[str], commands: Sequence[list[str]]) -> bool:
    return any(words[: len(command)] == command for command in commands)


def _run(words: list[str], group: Group) -> int:
    name, *rest = words or ["--help"]
    if name == "--version":
        print(__version__)
        return 0
    if name in ("-h", "--help"):
        print("usage: hpctrain COMMAND [--help] ...\n")
        print("\n".join(f"  {command:17}{job}" for command, job in COMMANDS.items()))
        return 0 if words else 2
    command = _module_of(name)
    parser = Parser(f"hpctrain {name}", description=command.__doc__)
    command.add_arguments(parser)
    if name == "sweep":
        arguments, sbatch_words = parser.parse_known_args(rest)
        run = partial(command.run, arguments, sbatch_words)
    else:
        arguments = parser.parse_args(rest)
        run = partial(command.run, arguments)
    if group.rank == 0:
        warn_of_repeats(arguments.as_typed)
    return run() or 0


def _module_of(name: str) -> ModuleType:
    """Import the chosen command's module, and no other, since each takes time to load."""
    command: ModuleType
    match name:
        case "fit":
            from hpctrain.cli import fit as command
        case "predict":
            from hpctrain.cli import predict as command
        case "pack":
            from hpctrain.cli import pack as command
        case "inspect":
            from hpctrain.cli import inspect as command
        case "check":
            from hpctrain.cli import check as command
        case "sweep":
            from hpctrain.cli import sweep as command
        case "report":
            from hpctrain.cli import report as command
        case "export":
            from hpctrain.cli import export as command
        case "install-horovod":
            from hpctrain.cli import install_horovod as command
        case _:
            raise InputError(f"There is no command {name!r}. {near_choices(name, COMMANDS)}")
    return command
