"""Turns a source's blocks into the rows of shards: one type, finite numbers, and weights."""

from collections.abc import Iterator, Sequence

import numpy as np

from hpctrain.errors import InputError
from hpctrain.pack.source import Block, Choice, Source


def common_types(
    sources: Sequence[Source], choices: Sequence[Choice], dtype: str | None
) -> dict[str, np.dtype]:
    """For each field of numbers, `dtype` or else the type that holds every source's values."""

    def common(field: str, *others: type | np.dtype) -> np.dtype:
        pairs = zip(sources, choices, strict=True)
        found = {source.columns[n].dtype for source, choice in pairs for n in choice.get(field, ())}
        return np.dtype(dtype) if dtype else np.result_type(*found, *others)

    types = {field: common(field) for field in ("x", "y") if field in choices[0]}
    return {**types, "w": common("w", np.float32)}


class Rows:
    """The blocks of one source. Those with a missing target or given weights have a field w."""

    def __init__(self, source: Source, choice: Choice, types: dict[str, np.dtype]) -> None:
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
