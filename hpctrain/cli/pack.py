"""Turn tables, arrays and files of atoms into HDF5 shards."""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hpctrain.base.errors import InputError, listing
from hpctrain.base.units import format_size

if TYPE_CHECKING:
    from collections.abc import Callable

    from hpctrain.atoms.packing.files import StructureFile
    from hpctrain.data import ShardWriter
    from hpctrain.pack.folder import OutputFolder
    from hpctrain.pack.packer import Summary

    NewWriter = Callable[..., ShardWriter]

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        type=Path,
        metavar="SOURCE",
        help="a table in text or Parquet, an .npy, .npz or HDF5 file, a DeepChem or HDF5 "
        "folder, input.data, or extended XYZ",
    )
    parser.add_argument(
        "--out",
        required=True,
        type=Path,
        metavar="DIR",
        help="the folder for the shards; those of an earlier pack are replaced",
    )

    columns = parser.add_argument_group("columns or arrays, by name or by a pattern with *")
    for flag, meaning in {
        "--inputs": "become x (default: the numeric columns that are left)",
        "--targets": "become y (default without --inputs: the last numeric column)",
        "--weights": "become w: one for the row, or one for each target",
    }.items():
        columns.add_argument(
            flag, nargs="+", action="extend", default=[], metavar="COL", help=meaning
        )
    columns.add_argument("--ids", metavar="COL", help="becomes ids (default: the first with text)")

    shards = parser.add_argument_group("shards").add_argument
    shards("--dtype", choices=["float32", "float64"], help="default: values are kept as they are")
    shards("--compression", choices=["gzip"], help="default: none")
    shards("--shard_size", default="256MiB", metavar="SIZE", help="before compression (256MiB)")
    shards("--shard_rows", type=int, metavar="N", help="the most rows in a shard, in place of size")

    text = parser.add_argument_group("text tables").add_argument
    text("--separator", type=_separator, metavar="CHAR", help="also tab or space (default: found)")
    text("--decimal", choices=[".", ","], metavar="MARK", help="a . or a , (default: found)")
    text("--header", type=int, metavar="N", help="the line of names, 0 for none (default: found)")
    text("--comment", metavar="MARK", help="starts lines to skip, '' for none (default: #)")
    text("--encoding", default="utf-8", help="such as cp1252 or utf-16 (default: utf-8)")

    hdf5 = parser.add_argument_group("HDF5").add_argument
    hdf5("--row_axis", type=int, default=0, metavar="N", help="the axis that counts rows (0)")

    atoms = parser.add_argument_group(
        "structures, whose energy, forces and stress --targets may name"
    ).add_argument
    atoms(
        "--units",
        help="atomic, metal or ENERGY,LENGTH: those of input.data, or those to convert others to",
    )
    atoms(
        "--format", type=str.lower, metavar="NAME", help="one of ASE's, or runner (default: found)"
    )


def run(args: argparse.Namespace) -> None:
    from hpctrain.atoms.packing.files import as_structures
    from hpctrain.data import ShardWriter
    from hpctrain.pack.folder import OutputFolder

    new_writer = partial(
        ShardWriter,
        shard_size=args.shard_size,
        shard_rows=args.shard_rows,
        compression=args.compression,
    )
    try:
        out = OutputFolder(args.out, args.sources)
        files = [as_structures(path, args.format, args.encoding) for path in args.sources]
        if any(files):
            _pack_structures(args, files, out, new_writer)
        else:
            _pack_rows(args, out, new_writer)
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error  # HDF5's own text is long.
        raise InputError(f"Cannot pack: {error.filename or args.out}: {cause}.") from None


def _pack_rows(args: argparse.Namespace, out: "OutputFolder", new_writer: "NewWriter") -> None:
    from tqdm import tqdm

    from hpctrain.pack.opening import open_sources
    from hpctrain.pack.packer import pack
    from hpctrain.pack.text import TableFormat

    ids = [args.ids] if args.ids else []
    asked = {"x": args.inputs, "y": args.targets, "w": args.weights, "ids": ids}
    table = TableFormat(args.separator, args.decimal, args.header, args.comment, args.encoding)
    sources = list(open_sources(args.sources, asked, table, args.row_axis))
    if args.units:
        raise InputError(f"--units is for structures, and {args.sources[0]} holds none.")
    total = sum(source.size for source in sources)
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        summary = pack(
            sources, asked, out, args.dtype, lambda done: bar.update(done - bar.n), new_writer
        )
    _report(summary, args)


def _pack_structures(
    args: argparse.Namespace,
    files: "list[StructureFile | None]",
    out: "OutputFolder",
    new_writer: "NewWriter",
) -> None:
    from tqdm import tqdm

    from hpctrain.atoms.packing.packer import pack_structures
    from hpctrain.data.sources.paths import refuse_repeats

    if None in files:
        path = args.sources[files.index(None)]
        raise InputError(f"{path} is not a file of structures, as the other sources are.")
    for flag in ("inputs", "weights", "ids", "row_axis", "separator", "decimal", "header"):
        if getattr(args, flag):
            raise InputError(f"--{flag} is not for structures, whose fields keep their names.")
    if args.dtype == "float32":
        raise InputError("Structures stay in float64, which their energies need. Remove --dtype.")
    refuse_repeats(path.absolute() for path in args.sources)
    with tqdm(unit=" structures", leave=False, disable=None) as bar:
        packed = pack_structures(
            list(filter(None, files)), args.targets, args.units, out, bar.update, new_writer
        )
    _print_size(_count(packed.structures, "structure"), packed.shards, args.out)
    print(*(f"  {field}" for field in packed.fields), *packed.notes, sep="\n")
    _print_replaced(packed.replaced)


def _print_size(what: str, shards: list[Path], out: Path) -> None:
    size = format_size(sum(shard.stat().st_size for shard in shards))
    print(f"Packed {what} into {_count(len(shards), 'shard')} ({size}) in {out}")


def _print_replaced(shards: int) -> None:
    if shards:
        print(f"Replaced {_count(shards, 'shard')} of an earlier pack.")


def _report(summary: "Summary", args: argparse.Namespace) -> None:
    _print_size(_count(summary.rows, "row"), summary.shards, args.out)
    for name, row in summary.row_types.items():
        kind = "text" if row.hasobject else row.base.name
        origin = listing(summary.choice.get(name, ["1 for each target that is there"]), most=20)
        print(f"  {name}: {kind} {(summary.rows, *row.shape)}: {origin}")
    notes = list(summary.notes)
    if summary.missing_targets:
        notes.append(f"Weight 0 marks {_count(summary.missing_targets, 'missing target')}.")
    if "w" in summary.row_types:
        notes.append("Train with --weights w.")
    if not args.inputs and not args.targets:
        notes.append("These are the default choices. To change them, give --inputs and --targets.")
    for note in notes:
        print(note)
    _print_replaced(summary.replaced)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _separator(word: str) -> str:
    separator = _SEPARATOR_NAMES.get(word.lower(), word)
    if len(separator) != 1 or separator in '"\r\n':
        raise argparse.ArgumentTypeError(f"{word!r} is not one character, tab or space")
    return separator
