"""A guess at how to train on a family of files, and what will make reading them slow."""

import math
from dataclasses import dataclass, field

from hpctrain.base.errors import InputError, listing
from hpctrain.base.units import format_size
from hpctrain.data.fields import Field
from hpctrain.data.reader.blocks import Blocks
from hpctrain.data.reader.catalog import Catalog
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.windows import Windows
from hpctrain.data.sources.columns import TEXT
from hpctrain.data.sources.scan import scan_files
from hpctrain.inspection.arrays import Described, NumericArrays, arrays_of
from hpctrain.inspection.contents import Entry, Family
from hpctrain.inspection.downscaling import downscaling_notes
from hpctrain.inspection.forecasts import forecast

_INPUT_NAMES = ("x", "inputs", "input", "features", "data", "images")
_TARGET_NAMES = ("y", "targets", "target", "labels", "label", "outputs", "output", "energy")
_WEIGHT_NAMES = ("w", "weights")
_ROW_NAMES = ("index", "ids", "id")
_TINY_CHUNK_BYTES = 4096
_MANY_CHUNKS = 1000


@dataclass
class Advice:
    """The flags to train with, and what to say beside them."""

    flags: dict[str, list[str]] = field(default_factory=dict)  # Empty if nothing can be trained.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def advise(family: Family, budget: int, known: tuple[dict[str, list[str]], str] | None) -> Advice:
    """Guess the flags for a family, and try them on every file as far as needs no rows.

    `known` is a subject's flags and note, if it has recognised the fields.
    """
    advice = Advice(warnings=[w for e in family.entries.values() if (w := _tiny_chunks(e))])
    usable = [entry for entry in family.entries.values() if _holds_samples(entry)]
    if not usable:
        advice.notes.append("No field holds rows of numbers that can be read.")
        return advice
    if known:
        advice.flags, note = known
        advice.notes.append(note)
        return advice
    arrays = arrays_of(family)
    usable = [entry for entry in usable if entry.path not in arrays.grid]
    try:
        if _may_be_forecast(arrays, usable) and _add_forecast(
            advice, family.files, arrays.data, budget
        ):
            return advice
    except InputError as error:
        return Advice({}, [f"The fields cannot be read together. {error}"], advice.warnings)
    maps = [array for array in arrays.data if array.places("space")]
    if maps and not (_named(usable, _INPUT_NAMES) and _named(usable, _TARGET_NAMES)):
        names = listing(axis.name for axis in maps[0].axes)
        advice.notes.append(
            f"The files do not say what to learn: {maps[0].path} has the axes {names}, and none is "
            "time. Give fit --inputs and --targets, and --grid_axes for a model on the grid."
        )
        return advice
    if not (fields := _choose(usable, arrays, family.files[0], advice)):
        advice.notes.append(
            f"The files do not say what to learn, since {listing(sorted(arrays.coordinates))} "
            "seem to say when and where the rows are. Give fit --inputs and --targets."
        )
        return advice
    try:
        stored = Catalog(scan_files(family.files, fields.values()), fields)
        catalog = Windows(stored, fields) if "window" in advice.flags else stored
    except InputError as error:
        return Advice(
            {}, [f"{', '.join(fields)} cannot be read together. {error}"], advice.warnings
        )
    return _with_size(advice, catalog, budget)


def advise_together(families: list[Family], budget: int) -> Advice | None:
    """Suggest one forecast for families that hold different variables, or else return None.

    If they cannot be joined, the advice has no flags, and a note says why.
    """
    data = [arrays_of(family).data for family in families]
    variables = {frozenset(array.path for array in arrays) for arrays in data}
    are_apart = sum(map(len, variables)) == len(frozenset().union(*variables))
    if len(variables) < 2 or not (are_apart and all(any(a.axes for a in some) for some in data)):
        return None
    by_path = {}
    for family, arrays in zip(families, data, strict=True):
        for array in arrays:
            # Static fields often have one nominal time.
            if len(family.files) == 1 and array.places("time") == [0] and array.shape[0] == 1:
                array = Described(f"{array.path}[0]", array.shape[1:], array.axes[1:])
            by_path[array.path] = array
    entries = (entry for family in families for entry in family.entries.values())
    advice = Advice(warnings=[warning for entry in entries if (warning := _tiny_chunks(entry))])
    files = [file for family in families for file in family.files]
    try:
        is_forecast = _add_forecast(advice, files, list(by_path.values()), budget)
    except InputError as error:
        return Advice(notes=[f"The files cannot be read together. {error}"])
    return advice if is_forecast and advice.flags else None


def _may_be_forecast(arrays: NumericArrays, usable: list[Entry]) -> bool:
    """Return whether time may be what matters. A table with a clock is still a table."""
    if not arrays.clock:
        return True
    timed = [array for array in arrays.data if array.outer]
    has_fields = any(len(array.shape) > 2 or array.grid for array in timed)
    return has_fields and not _named(usable, _TARGET_NAMES)


def _add_forecast(advice: Advice, files: list[str], arrays: list[Described], budget: int) -> bool:
    """Put a forecast's flags or a question into `advice`. Return False if no field has times."""
    if not (found := forecast(files, arrays, budget)):
        return False
    advice.flags, advice.notes = found.flags, [*found.notes, *downscaling_notes(arrays)]
    if found.data:
        _with_size(advice, found.data.reader.table.catalog, budget)
    return True


def _with_size(advice: Advice, catalog: Catalog | Windows, budget: int) -> Advice:
    blocks = Blocks.plan(catalog, Selection.first(len(catalog)), budget)
    outputs = catalog.outputs.values()
    row_bytes = (
        catalog.row_bytes() if isinstance(catalog, Windows) else sum(o.row_bytes for o in outputs)
    )
    size = len(catalog) * row_bytes
    how = "stay in memory" if blocks.fits_in_memory else "are streamed"
    advice.notes.append(
        f"These {len(catalog):,} rows take {format_size(size)}, and {how} with a "
        f"memory_budget of {format_size(budget)}."
    )
    advice.warnings += filter(None, [*catalog.doubts, blocks.warning])
    return advice


def _choose(
    usable: list[Entry], arrays: NumericArrays, first_file: str, advice: Advice
) -> dict[str, Field]:
    """Choose the inputs and targets by names and shapes, and put their flags in `advice`.

    A clock or a coordinate is never the target. No fields are returned if that leaves none.
    """
    if all(entry.path in arrays.coordinates for entry in usable):
        return {}
    tables = {entry.datasets[0].table for entry in usable}
    columns = [entry for entry in usable if _last_name(entry) not in _ROW_NAMES]
    if len(columns) > 1 and len(tables) == 1 and all(tables):
        return _choose_columns(columns, arrays.coordinates, advice)
    axis = _row_axis(usable)
    lengths = {} if axis else _lengths(usable, first_file)
    rows = {e.path: _rows(lengths.get(e.path, e), axis) for e in usable}
    usable = sorted((e for e in usable if e not in lengths.values()), key=_bytes, reverse=True)
    data = [entry for entry in usable if entry.path not in arrays.coordinates] or usable
    x = _named(usable, _INPUT_NAMES) or data[0]
    others = [e for e in usable if e is not x and rows[e.path] == rows[x.path]]
    w = _named(others, _WEIGHT_NAMES)
    others = [e for e in others if e is not w and _last_name(e) not in _ROW_NAMES]
    learnable = [entry for entry in others if entry.path not in arrays.coordinates]
    y = _named(learnable, _TARGET_NAMES) or (learnable[-1] if learnable else None)
    if not y and (x.path in arrays.coordinates or (others and not arrays.clock)):
        return {}
    # Such as a molecule's elements, beside its conformations.
    constants = [
        entry
        for entry in usable
        if "*" in x.path and _folder(entry) == _folder(x) and rows[entry.path] != rows[x.path]
    ]

    chosen = [entry for entry in (x, *constants, y, w) if entry]
    padded = [e.path for e in chosen if e.path not in lengths and _needs_padding(e, axis)]
    counted = {e.path: lengths[e.path].path for e in chosen if e.path in lengths}
    flags = {
        "inputs": [entry.path for entry in (x, *constants)],
        "targets": [(y or x).path],
        "weights": [w.path] if w else [],
        "row_axis": [str(axis)] if axis else [],
        "window": [] if y else ["1", "1"],
        "constants": [entry.path for entry in constants],
        "pad": padded,
        "lengths": [f"{path}={counts}" for path, counts in counted.items()],
    }
    advice.flags = {flag: words for flag, words in flags.items() if words}
    if not y:
        advice.notes.append(
            f"No other field has the rows of {x.path}, so this takes them as steps in time and "
            "predicts the next. If the first axis counts trajectories, add --trajectory_axis 0."
        )
    elif (x.path, y.path) != ("x", "y"):
        advice.notes.append("The inputs and targets are a guess from names and shapes.")
    return {
        entry.path: Field(
            entry.path,
            row_axis=axis,
            steps=None if y or entry in constants else range(2),
            constant=entry in constants,
            pad=entry.path in padded,
            lengths=counted.get(entry.path),
        )
        for entry in chosen
    }


def _choose_columns(
    columns: list[Entry], coordinates: set[str], advice: Advice
) -> dict[str, Field]:
    """Predict a table's last column from the others, as `pack` does, unless names say more."""
    if not (learnable := [entry for entry in columns if entry.path not in coordinates]):
        return {}
    y = _named(learnable, _TARGET_NAMES) or learnable[-1]
    inputs = [entry.path for entry in columns if entry is not y]
    advice.flags = {"inputs": inputs, "targets": [y.path]}
    advice.notes.append("The inputs and targets are a guess from the columns' names and order.")
    return {path: Field(path) for path in (*inputs, y.path)}


def _holds_samples(entry: Entry) -> bool:
    is_numeric = entry.column is not None and entry.column.dtype != TEXT
    return is_numeric and _bytes(entry) > 0 and not entry.datasets[0].is_auxiliary


def _row_axis(usable: list[Entry]) -> int:
    """Guess the row axis. MATLAB and Fortran store last the axis that they count first."""
    if usable[0].datasets[0].is_from_matlab:
        return -1
    first, last = ({_rows(entry, axis) for entry in usable} for axis in (0, -1))
    is_grouped = any("*" in entry.path for entry in usable)
    return -1 if len(first) > 1 and len(last) == 1 and not is_grouped else 0


def _lengths(usable: list[Entry], path: str) -> dict[str, Entry]:
    """Return the field of lengths that adds up to each field whose rows lie end to end."""
    counts = [e for e in usable if "int" in e.datasets[0].type and len(e.datasets[0].shape) == 1]
    found = {}
    for entry in sorted(usable, key=_bytes, reverse=True)[:3]:
        for count in counts:
            if _rows(count, 0) >= _rows(entry, 0):
                continue
            try:
                scan_files([path], [Field(entry.path, lengths=count.path)])
            except InputError:
                continue
            found[entry.path] = count
    return found


def _needs_padding(entry: Entry, axis: int) -> bool:
    shapes = {e.shape[:-1] if axis else e.shape[1:] for e in entry.datasets if 0 not in e.shape}
    return len(shapes) > 1 and "*" not in entry.path


def _tiny_chunks(entry: Entry) -> str | None:
    """Return a warning if the field's chunks are so small that reading will be slow."""
    for info in entry.datasets:
        if info.chunks and not info.is_auxiliary and ":" not in entry.path:
            elements = math.prod(info.chunks)
            size = elements * info.itemsize
            if size < _TINY_CHUNK_BYTES and math.prod(info.shape) > _MANY_CHUNKS * elements:
                return (
                    f"{entry.path!r} has chunks of only {format_size(size)}, so reading will be "
                    "slow. Rechunk the files with `hpctrain pack`."
                )
    return None


def _named(entries: list[Entry], names: tuple[str, ...]) -> Entry | None:
    by_name = {_last_name(entry): entry for entry in reversed(entries)}
    return next((by_name[name] for name in names if name in by_name), None)


def _last_name(entry: Entry) -> str:
    return entry.path.replace(":", "/").rpartition("/")[2].lower()


def _folder(entry: Entry) -> str:
    return entry.path.rpartition("/")[0]


def _rows(entry: Entry, axis: int) -> int:
    return sum(info.shape[axis] for info in entry.datasets if info.shape and all(info.shape))


def _bytes(entry: Entry) -> int:
    return sum(math.prod(info.shape) * info.itemsize for info in entry.datasets)
