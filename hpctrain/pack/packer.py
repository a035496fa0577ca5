"""Streams the sources into shards: one type for each field, finite numbers, and weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from hpctrain.base.errors import InputError, listing
from hpctrain.data.sources.hdf5.dimensions import TRAJECTORY_MARKS
from hpctrain.data.writer import ShardWriter
from hpctrain.pack.folder import SIGNATURE, OutputFolder
from hpctrain.pack.source import Block, Choice, PackSource, choose, unchosen

_Fields = dict[str, np.ndarray]
_MOST_ATTRIBUTE_BYTES = 60_000  # HDF5 takes 64 KiB


@dataclass
class Summary:
    """What was packed, for the command to print."""

    choice: Choice
    notes: list[str]
    row_types: dict[str, np.dtype] = field(default_factory=dict)
    rows: int = 0
    missing_targets: int = 0
    shards: list[Path] = field(default_factory=list)
    replaced: int = 0


def pack(
    sources: Sequence[PackSource],
    asked: Choice,
    out: OutputFolder,
    dtype: str | None,
    on_progress: Callable[[float], object],
    new_writer: Callable[..., ShardWriter],
) -> Summary:
    """Pack the columns that were `asked` for. `on_progress` gets the bytes read so far."""
    if not sources:
        raise InputError("There are no rows to pack.")
    choices = choose(sources, asked)
    types = common_types(sources, choices, dtype)
    summary = Summary(choices[0], _notes(sources, choices))

    starts: list[np.ndarray] = []

    def blocks() -> Iterator[_Fields]:
        bytes_before = 0
        for source, choice in zip(sources, choices, strict=True):
            first_row = summary.rows
            for block in (rows := CheckedBlocks(source, choice, types)):
                _tally(summary, source, block.fields)
                yield block.fields
                on_progress(bytes_before + block.share_read * source.size)
            bytes_before += source.size
            if source.trajectory_starts is not None:
                starts.append(np.append(first_row + source.trajectory_starts, summary.rows))
            summary.missing_targets += rows.missing_targets

    attrs = {**SIGNATURE, **_column_names(sources[0], choices[0])}
    with out.staging() as staging:
        staged = _write(blocks(), partial(new_writer, staging, attrs=attrs))
        if not staged:
            raise InputError(f"There are no rows in {listing(s.name for s in sources)}.")
        if starts:
            _mark_trajectories(staged, np.unique(np.concatenate(starts)))
        summary.replaced = out.replace_shards(staged)
    summary.shards = [out.path / shard.name for shard in staged]
    return summary


def _write(blocks: Iterator[_Fields], new_writer: Callable[[], ShardWriter]) -> list[Path]:
    """Write every block. Once one has weights, all rows before and after it get them too."""
    earlier: list[Path] = []
    weight_type = None
    with ExitStack() as stack:
        writer = stack.enter_context(new_writer())
        for fields in blocks:
            if weight_type is None and "w" in fields:
                weight_type = fields["w"].dtype
                writer.close()
                earlier = writer.paths
                for shard in earlier:
                    _add_unit_weights(shard, weight_type)
                writer = stack.enter_context(new_writer())
            elif weight_type is not None and "w" not in fields:
                fields["w"] = np.ones(fields["y"].shape, weight_type)
            writer.append(**fields)
    return [*earlier, *writer.paths]


def _add_unit_weights(shard: Path, dtype: np.dtype) -> None:
    with h5py.File(shard, "r+", locking=False) as file:
        weights = file.create_dataset_like("w", file["y"], dtype=dtype, fillvalue=None)
        for chunk in weights.iter_chunks():
            weights[chunk] = 1


def _mark_trajectories(shards: list[Path], starts: np.ndarray) -> None:
    """Record in each shard where trajectories start, so that windows stop there and only there."""
    first = 0
    for shard in shards:
        with h5py.File(shard, "r+", locking=False) as file:
            stop = first + len(file["x"])
            rows = np.union1d(first, starts[slice(*starts.searchsorted([first, stop]))])
            marks = np.stack([rows - first, rows + starts.searchsorted(rows, "right")], axis=1)
            (file.attrs if marks.nbytes <= _MOST_ATTRIBUTE_BYTES else file)[TRAJECTORY_MARKS] = (
                marks
            )
        first = stop


def _tally(summary: Summary, source: PackSource, fields: _Fields) -> None:
    summary.rows += len(fields["x"])
    for name, values in fields.items():
        base = values.dtype if values.dtype.kind in "biuf" else np.dtype(object)
        first = summary.row_types.setdefault(name, np.dtype((base, values.shape[1:])))
        if first.shape != values.shape[1:]:
            raise InputError(
                f"{source.name}: the rows of {name} have shape {values.shape[1:]}, "
                f"but those of the sources before it have {first.shape}."
            )


def _column_names(source: PackSource, choice: Choice) -> dict[str, list[str]]:
    return {
        f"{role}_columns": [label for n in choice[role] for label in source.labels.get(n, [n])]
        for role in ("x", "y")
        if role in choice
    }


def _notes(sources: Sequence[PackSource], choices: Sequence[Choice]) -> list[str]:
    """Return notes on what the user would not expect, each once."""
    notes = [note for source in sources for note in source.notes]
    left_out: dict[str, dict[str, None]] = {}
    for source, choice in zip(sources, choices, strict=True):
        reasons = {**dict.fromkeys(unchosen(source, choice), "not chosen"), **source.unusable}
        for name, reason in reasons.items():
            left_out.setdefault(reason, {})[name] = None
    notes += [f"Left out ({reason}): {listing(names)}." for reason, names in left_out.items()]
    return list(dict.fromkeys(notes))


def common_types(
    sources: Sequence[PackSource], choices: Sequence[Choice], dtype: str | None
) -> dict[str, np.dtype]:
    """Return each numeric field's type: `dtype`, or else one that holds every source's values."""

    def common(field: str, *others: type | np.dtype) -> np.dtype:
        pairs = zip(sources, choices, strict=True)
        found = {source.columns[n].dtype for source, choice in pairs for n in choice.get(field, ())}
        return np.dtype(dtype) if dtype else np.result_type(*found, *others)

    types = {field: common(field) for field in ("x", "y") if field in choices[0]}
    return {**types, "w": common("w", np.float32)}


class CheckedBlocks:
    """The blocks of one source, converted and checked. Missing targets get the weight 0."""

    def __init__(self, source: PackSource, choice: Choice, types: dict[str, np.dtype]) -> None:
        self._source = source
        self._choice = choice
        self._types = types
        self._rows_before = 0
        self.missing_targets = 0

    def __iter__(self) -> Iterator[Block]:
        for block in self._source.blocks(self._choice):
            fields = {name: self._checked(block, name) for name in block.fields}
            if "y" in fields:
                self._weigh(fields)
            yield Block(fields, block.share_read)
            self._rows_before += len(fields["x"])

    def _checked(self, block: Block, field: str) -> np.ndarray:
        values = block.fields[field]
        if field == "ids":
            return values
        with np.errstate(over="ignore"):
            values = values.astype(self._types[field], copy=False)
        self._refuse(
            block, field, np.isinf(values), f"is infinite, or too large for {values.dtype}"
        )
        if field != "y":
            advice = "Only targets may be missing: fill it in, or choose other columns"
            self._refuse(block, field, np.isnan(values), f"is empty or NaN. {advice}")
        if field == "w":
            self._refuse(block, field, values < 0, "is a negative weight")
        return values

    def _weigh(self, fields: dict[str, np.ndarray]) -> None:
        y = fields["y"]
        missing = np.isnan(y)
        if "w" not in fields and not missing.any():
            return
        w = fields.get("w", np.ones(len(y), self._types["w"]))
        if w.size not in (len(y), y.size):
            raise InputError(
                f"{self._source.name} has {w[0].size} weights and {y[0].size} targets in a row. "
                "Give --weights one for the row, or one for each target."
            )
        w = w.reshape(y.shape if w.size == y.size else (-1, *[1] * (y.ndim - 1)))
        fields["w"] = np.where(missing, w.dtype.type(0), w)
        fields["y"] = np.where(missing, y.dtype.type(0), y)
        self.missing_targets += int(missing.sum())

    def _refuse(self, block: Block, field: str, bad: np.ndarray, problem: str) -> None:
        if not bad.any():
            return
        row, place = divmod(int(bad.argmax()), bad[0].size)
        names = self._choice[field]
        ends = np.cumsum([self._source.columns[name].width for name in names])
        name = names[np.searchsorted(ends, place, side="right")]
        where = f"line {block.lines[row]}" if block.lines else f"row {self._rows_before + row}"
        raise InputError(f"{self._source.name}, {where}: {self._source.noun} {name} {problem}.")
