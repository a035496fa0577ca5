"""Tables that pandas wrote, which keep columns of one type in blocks and the names elsewhere."""

import pickletools
import re
from typing import NamedTuple

import h5py
import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.sources.conventions import text_in, texts_of

_LITERALS = frozenset(["INT", "LONG", "FLOAT", "STRING", "UNICODE", "NONE"])


class PandasBlock(NamedTuple):
    """Columns that lie side by side in a dataset of the table's group, or in a member of it."""

    dataset: str
    member: str
    names: tuple[str, ...]
    categories: tuple[str, ...] = ()
    time_unit: str = ""
    is_pickled: bool = False

    @property
    def is_time(self) -> bool:
        return bool(self.time_unit)

    def path_in(self, table: str) -> str:
        """Return the path of the field that reads the whole block."""
        return f"{table}/{self.dataset}" + (f":{self.member}" if self.member else "")


def is_pandas_table(node: h5py.HLObject) -> bool:
    """Whether this is a group that `DataFrame.to_hdf` wrote, in either of its formats."""
    kinds = ("frame", "frame_table")
    return isinstance(node, h5py.Group) and text_in(node.attrs, "pandas_type") in kinds


def columns_of(table: h5py.Group) -> dict[str, tuple[PandasBlock, int]]:
    """Return each column's block and its place there, in the table's order."""
    places = {name: (b, place) for b in blocks_of(table) for place, name in enumerate(b.names)}
    if "table" in table:
        [(_, labels)] = _literal(table.attrs["non_index_axes"])
        names = tuple(map(_name, labels))
    else:
        names = _index(table, "axis0")
    if len(set(names)) < len(names):
        raise InputError("is a pandas table in which two columns have one name. Rename one.")
    return {name: places[name] for name in names}


def blocks_of(table: h5py.Group) -> list[PandasBlock]:
    """Return the table's blocks, or refuse it if its column names cannot be read safely."""
    if "table" in table:
        return [_table_block(table, member) for member in _literal(table.attrs["values_cols"])]
    blocks = []
    for number in range(table.attrs["nblocks"]):
        dataset, names = f"block{number}_values", _index(table, f"block{number}_items")
        attributes = table[dataset].attrs
        unit = _time_unit(text_in(attributes, "value_type"))
        is_pickled = "PSEUDOATOM" in attributes
        blocks.append(PandasBlock(dataset, "", names, time_unit=unit, is_pickled=is_pickled))
    return blocks


def labels_in(values: np.ndarray, encoding: str = "utf-8") -> tuple[str, ...]:
    """Return an array of names, which may be numbers, as text."""
    return texts_of(values, encoding) or tuple(map(str, values.ravel().tolist()))


def own_values(dataset: h5py.Dataset, holder: h5py.Group) -> h5py.Dataset:
    """Return a dataset of names, or refuse it if its values lie in another file.

    Names are read without being asked for, so they must be the file's own.
    """
    if dataset.external or dataset.is_virtual or dataset.id.fileno != holder.id.fileno:
        raise InputError(f"takes the names in {dataset.name} from another file. Write it again.")
    return dataset


def _table_block(table: h5py.Group, member: str) -> PandasBlock:
    attributes = table["table"].attrs
    names = tuple(map(_name, _literal(attributes[f"{member}_kind"])))
    listed = table.get(f"meta/{member}/meta/table")
    categories = () if listed is None else labels_in(own_values(listed, table)["values"])
    unit = _time_unit(text_in(attributes, f"{member}_dtype"))
    return PandasBlock("table", member, names, categories, unit)


def _time_unit(dtype: str) -> str:
    """Return the unit of a type such as `datetime64[s]`. Before pandas 2, it was always ns."""
    if "time" not in dtype:
        return ""
    return unit[1] if (unit := re.search(r"\[(\w+)", dtype)) else "ns"


def _index(table: h5py.Group, key: str) -> tuple[str, ...]:
    if text_in(table.attrs, f"{key}_variety") == "multi":
        levels = []
        for level in range(table.attrs[f"{key}_nlevels"]):
            names = _index(table, f"{key}_level{level}")
            codes = own_values(table[f"{key}_label{level}"], table)[()]
            levels.append([names[code] for code in codes])
        return tuple(map(_name, zip(*levels, strict=True)))
    if "PSEUDOATOM" in table[key].attrs:
        raise _pickled()
    return labels_in(own_values(table[key], table)[()], text_in(table.attrs, "encoding") or "utf-8")


def _name(label: object) -> str:
    """Return a column's label as text, with the levels of a MultiIndex joined by dots."""
    return ".".join(map(str, label)) if isinstance(label, list | tuple) else str(label)


def _literal(pickled: bytes) -> list:
    """Read nested lists of plain values from a pickle's opcodes. Nothing is imported or called."""
    stacks: list[list] = [[]]
    memo = {}
    for opcode, argument, _ in pickletools.genops(bytes(pickled)):
        match opcode.name:
            case name if name in _LITERALS:
                stacks[-1].append(argument)
            case "MARK":
                stacks.append([])
            case "LIST" | "TUPLE":
                items = stacks.pop()
                stacks[-1].append(items)
            case "APPEND":
                item = stacks[-1].pop()
                stacks[-1][-1].append(item)
            case "PUT":
                memo[argument] = stacks[-1][-1]
            case "GET" if _is_flat(memo[argument]):  # Shared lists could nest without bound.
                stacks[-1].append(memo[argument])
            case "STOP":
                return stacks[-1][-1]
            case _:
                break
    raise _pickled()


def _is_flat(value: object) -> bool:
    return not isinstance(value, list) or not any(isinstance(item, list) for item in value)


def _pickled() -> InputError:
    return InputError(
        "is a pandas table whose column names are pickled objects, which are never loaded. "
        "Write it again with strings as names."
    )
