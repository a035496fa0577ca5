"""A sweep's requests to SLURM: its file's `slurm` section, and extra sbatch options."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from hpctrain.base.checker import checked, whole_number
from hpctrain.base.errors import InputError
from hpctrain.base.options import as_list, warn_of_repeats

Options = dict[str, str | None]  # by sbatch's long name, with None for a bare flag

_LONG_NAMES = {
    "A": "account",
    "C": "constraint",
    "G": "gpus",
    "J": "job-name",
    "M": "clusters",
    "N": "nodes",
    "W": "wait",
    "a": "array",
    "c": "cpus-per-task",
    "d": "dependency",
    "e": "error",
    "n": "ntasks",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "t": "time",
    "H": "hold",
    "w": "nodelist",
    "x": "exclude",
    "D": "chdir",
    "L": "licenses",
    "m": "distribution",
}
_REFUSED = {
    "array": "The sweep makes the array. To cap its running tasks, set max_running.",
    "clusters": "Submit from that cluster, so that the sweep can see its jobs.",
    "test-only": "Use --dry_run.",
    "wait": "Watch the trials with `hpctrain sweep status`.",
    "wrap": "Put commands that prepare the job under setup in the slurm section.",
}


@dataclass(frozen=True)
class Resources:
    """The options and commands of a sweep's array. Only `setup` is run as shell code."""

    options: Options
    setup: list[str]
    srun: list[str]
    max_running: int | None
    trials_per_task: int

    @classmethod
    def of(cls, section: object) -> "Resources":
        """Parse the `slurm` section of a sweep's file."""
        given = dict(_named(section))
        setup, srun = (_lines(name, given.pop(name, None)) for name in ("setup", "srun"))
        most, packed = (_count(n, given.pop(n, None)) for n in ("max-running", "trials-per-task"))
        options: Options = {}
        for name, value in given.items():
            if isinstance(value, dict):
                raise InputError(f"slurm's {name} must be a plain value, not a mapping.")
            if value is not None and value is not False:
                text = ",".join(map(str, as_list(value)))
                options |= _checked(name, None if value is True else text)
        try:
            words = [word for line in srun for word in shlex.split(line)]
        except ValueError as error:
            raise InputError(f"slurm's srun cannot be split into words: {error}.") from None
        return cls(options, setup, words, most, packed or 1)

    def overridden(self, extra: Options, most: int | None, packed: int | None) -> "Resources":
        """Return a copy with the command line's options, which win over the file's."""
        most = _count("max-running", most) or self.max_running
        packed = _count("trials-per-task", packed) or self.trials_per_task
        return Resources(self.options | extra, self.setup, self.srun, most, packed)

    def time_limit(self) -> int | None:
        """Return the time limit in seconds, from any of sbatch's ways to write it."""
        found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", self.options.get("time") or "")
        if not found:
            return None
        parts = [int(part) for part in found[2].split(":")]
        units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
        within_day = sum(part * unit for part, unit in zip(parts, units, strict=False))
        return int(found[1] or 0) * 86400 + within_day or None


def parse_words(words: Sequence[str]) -> Options:
    """Parse options as sbatch's own command line does."""
    pairs: list[tuple[str, str | None]] = []
    left = [word for word in words if word != "--"]
    while left:
        word = left.pop(0)
        if word.startswith("--"):
            name, equals, text = word[2:].partition("=")
            value = text if equals else None
        elif word.startswith("-") and word[1:2] in _LONG_NAMES:
            name, value = _LONG_NAMES[word[1]], word[2:] or None
        else:
            raise InputError(
                f"Cannot pass {word!r} to sbatch. Give options by their long names, after the "
                "sweep's file, as in --time=1:00:00."
            )
        if value is None and left and not left[0].startswith("-"):
            value = left.pop(0)
        pairs += _checked(name, value).items()
    warn_of_repeats((f"--{name}", value) for name, value in pairs)
    return dict(pairs)


def warn_of_repeated_options(section: object) -> None:
    """Warn of an option that is given in two spellings, such as `p` and `partition`."""
    warn_of_repeats(_named(section), " under slurm")


def _named(section: object) -> list[tuple[str, object]]:
    if not isinstance(section, dict):
        raise InputError("slurm must map sbatch's options to values, as in `{ntasks: 4}`.")
    names = (str(key).lstrip("-").replace("_", "-") for key in section)
    return [
        (_LONG_NAMES.get(name, name), v) for name, v in zip(names, section.values(), strict=True)
    ]


def _checked(name: str, value: str | None) -> Options:
    name = _LONG_NAMES.get(name, name)
    if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
        raise InputError(f"{name!r} is not an option of sbatch. Settings go in the sweep's file.")
    if name in _REFUSED:
        raise InputError(f"A sweep cannot take sbatch's option {name}. {_REFUSED[name]}")
    if value is not None and not value.isprintable():
        raise InputError(f"sbatch's option {name} must be one line of text, not {value!r}.")
    return {name: value}


def _lines(name: str, value: object) -> list[str]:
    if not all(isinstance(item, str) for item in as_list(value)):
        raise InputError(f"slurm's {name} must be text, or a list of lines. Put each in quotes.")
    return [str(item).rstrip("\n") for item in as_list(value)]


def _count(name: str, value: object) -> int | None:
    return (
        None if value is None else checked(name.replace("-", "_"), whole_number(at_least=1), value)
    )
