"""List the fields of data files, suggest flags for `fit`, and warn of slow layouts."""

import argparse
import glob
import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from hpctrain.base.errors import InputError, listing
from hpctrain.base.units import format_size, parse_size
from hpctrain.builders import subjects

if TYPE_CHECKING:
    from hpctrain.inspection.advice import Advice
    from hpctrain.inspection.contents import Entry, Family

_MOST_FIELDS = 40
_MOST_FILES_NAMED = 4
_MOST_COLUMNS_NAMED = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="files, folders or patterns")
    parser.add_argument("--memory_budget", metavar="SIZE", help="as in fit (default: 256MiB)")
    parser.add_argument("--all", action="store_true", help=f"list more than {_MOST_FIELDS} fields")


def run(args: argparse.Namespace) -> None:
    from hpctrain.data.reader.blocks import DEFAULT_BUDGET
    from hpctrain.data.sources.paths import find_files
    from hpctrain.inspection.advice import advise, advise_together
    from hpctrain.inspection.contents import survey

    budget = parse_size(args.memory_budget or DEFAULT_BUDGET)
    families, failures = survey(find_files(args.paths))
    together = None
    if len(families) > 1:
        together = advise_together(families, budget)
        print(f"The files have {len(families)} different sets of fields.\n")
    for family in families:
        _print_fields(family, None if args.all else _MOST_FIELDS)
        if not (together and together.flags):
            advice = advise(family, budget, subjects.suggested_flags(family.entries.keys()))
            is_all = len(families) == 1 and not failures
            _print_advice(advice, args.paths if is_all else _few(family.files), args.memory_budget)
        if together or family is not families[-1]:
            print()
    if together:
        files = [file for family in families for file in family.files]
        _print_advice(together, _few(files) if failures else args.paths, args.memory_budget)
    if failures:
        rest = f"\n{len(failures) - 5:,} more files cannot be read." if len(failures) > 5 else ""
        raise InputError("\n".join(failures[:5]) + rest)


def _print_advice(advice: "Advice", train: list[str], memory_budget: str | None) -> None:
    if advice.flags:
        flags = {"train": train, **advice.flags}
        if memory_budget:
            flags["memory_budget"] = [memory_budget]
        words = " ".join(f"--{flag} {shlex.join(values)}" for flag, values in flags.items())
        print(f"To train:\n  hpctrain fit {words} --out run")
    for line in [*advice.notes, *(f"Warning: {warning}" for warning in advice.warnings)]:
        print(line)


def _print_fields(family: "Family", most: int | None) -> None:
    from hpctrain.data.sources.paths import size_of

    size = format_size(sum(map(size_of, family.files)))
    names = listing((Path(file).name for file in family.files), _MOST_FILES_NAMED)
    print(f"{names} ({size})")
    entries = list(family.entries.values())
    table = [["Field", "Shape", "Type", "Chunks", "Filters", ""], *map(_cells, entries[:most])]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    if entries:
        for row in table:
            print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
    if len(entries) >= len(table):
        print(f"  and {len(entries) - len(table) + 1:,} more, which --all lists")
    for problem in dict.fromkeys(entry.problem for entry in entries[:most] if entry.problem):
        print(f"Cannot be read: {problem}")


def _cells(entry: "Entry") -> list[str]:
    datasets = [info for info in entry.datasets if all(info.shape)] or entry.datasets[:1]
    notes = [f"{len(entry.datasets):,} datasets"] if "*" in entry.path else []
    packing = entry.column.packing if entry.column else None
    if packing and not datasets[0].is_auxiliary:
        is_packed = (packing.scale, packing.offset) != (1, 0) or packing.unsigned
        change = f"unpacked to {packing.dtype.name}" if is_packed else "fill values become NaN"
        notes.append(f"{change} (unless --decode false)")
    if entry.column and not datasets[0].is_auxiliary and any(a.name for a in entry.column.axes):
        notes.insert(0, f"axes {listing(axis.name or '-' for axis in entry.column.axes)}")
    if entry.column and entry.column.meaning.columns:
        notes.append(f"columns {listing(entry.column.meaning.columns, _MOST_COLUMNS_NAMED)}")
    return [
        entry.path,
        _shape([info.shape for info in datasets], -1 if _is_from_matlab(entry) else 0),
        _kinds(info.type for info in datasets),
        _shape([info.chunks for info in datasets if info.chunks], None),
        _kinds(info.filters or "-" for info in datasets),
        "; ".join(notes),
    ]


def _is_from_matlab(entry: "Entry") -> bool:
    return any(info.is_from_matlab for info in entry.datasets)


def _shape(shapes: list[tuple[int, ...]], row_axis: int | None) -> str:
    """Write one shape for many datasets: rows are added up, and other axes give their range."""
    if len({len(shape) for shape in shapes}) != 1:
        return "varies" if shapes else "-"
    axes = list(zip(*shapes, strict=True))
    if axes and row_axis is not None:
        axes[row_axis] = (sum(axes[row_axis]),)
    sides = [f"{min(a):,}" + (f"..{max(a):,}" if min(a) < max(a) else "") for a in axes]
    return " x ".join(sides) or "one value"


def _kinds(words: Iterable[str]) -> str:
    return listing(dict.fromkeys(words), 3) or "-"


def _few(files: list[str]) -> list[str]:
    """Name the files briefly: one by one, by a pattern that matches just them, or in part."""
    names = [os.path.relpath(file) if Path.cwd() in Path(file).parents else file for file in files]
    if len(names) <= _MOST_FILES_NAMED:
        return names
    start = os.path.commonprefix(names)  # noqa: RUF071  (by letters is meant)
    end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]  # noqa: RUF071
    pattern = f"{glob.escape(start)}*{glob.escape(end)}"
    is_exact = sorted(glob.glob(pattern)) == sorted(names)  # noqa: PTH207
    return [pattern] if is_exact else [names[0], "...", names[-1]]
