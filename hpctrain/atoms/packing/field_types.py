"""Finds the fields to store, and their types, while structures are read one after another."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from hpctrain.atoms.packing.conventions import WEIGHTS
from hpctrain.atoms.packing.frame import ParsedStructure
from hpctrain.base.errors import InputError, listing, near_choices

_FIRST = ("numbers", "positions", "cell", "pbc", "energy", "forces")
_PLAIN_NAME = re.compile(r"[A-Za-z_][\w-]*(?<!_lengths)")
_MOST_FIELDS = 200


class FieldForm(NamedTuple):
    """The shape and type of a field's value for one structure, or for one atom."""

    per_atom: bool
    shape: tuple[int, ...]
    dtype: np.dtype

    def missing(self, name: str, atoms: int) -> np.ndarray:
        shape = (atoms, *self.shape) if self.per_atom else self.shape
        number = 1.0 if name in WEIGHTS else np.nan
        return np.full(shape, "" if self.dtype.hasobject else number, self.dtype)


# Each target's form, and the pattern of its word in a field's name.
_TARGETS = {
    "energy": (FieldForm(False, (), np.dtype(float)), "energy|^e$"),
    "forces": (FieldForm(True, (3,), np.dtype(float)), "forces?"),
    "stress": (FieldForm(False, (6,), np.dtype(float)), "stress"),
}
# What follows the word may name a method, as in energy_xtb, unless it makes another quantity.
_METHOD = r"[_-](?!weight|sigma|std|var|dev|err|unc|per[_-]|above|unit|diff|corr|gap|cut|shift).+"


@dataclass
class FieldCollector:
    """Collects the fields of the structures read so far.

    `left_out` holds the reason for each field that cannot be stored.
    """

    forms: dict[str, FieldForm] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    left_out: dict[str, str] = field(default_factory=dict)
    structures: int = 0
    atoms: int = 0

    def take(self, frame: ParsedStructure) -> dict[str, np.ndarray]:
        """Count a structure, and return its fields that agree with those of earlier ones."""
        self.structures += 1
        self.atoms += len(frame.per_atom["numbers"])
        fields = {}
        for name, given in {**frame.whole, **frame.per_atom}.items():
            values = _as_array(given)
            if reason := self._admit(name, values, name in frame.per_atom):
                if name in _FIRST:
                    raise InputError(f"{frame.place}: its {name} cannot be stored: {reason}.")
                self.left_out.setdefault(name, reason)
            elif values is not None:
                fields[name] = values
        return fields

    def settled(self, targets: Sequence[str]) -> dict[str, tuple[str, FieldForm]]:
        """Return each field to store, with its name in the source files and its form."""
        forms = {name: form for name, form in self.forms.items() if name not in self.left_out}
        if len(targets) > len(_TARGETS):
            raise InputError("For structures, --targets names the energy, forces and stress.")
        sources = {name: name for name in forms}
        for target, asked in zip_longest(_TARGETS, targets):
            if source := _source_of(target, asked, forms, sources.get("energy", "")):
                if sources.pop(source, None) != target and target in sources:
                    sources[f"other_{target}"] = target
                sources[target] = source
        order = dict.fromkeys([*(name for name in _FIRST if name in sources), *sources])
        return {name: (sources[name], self._filled(name, sources[name])) for name in order}

    def _filled(self, name: str, source: str) -> FieldForm:
        form = self.forms[source]
        needs_floats = name in (*_TARGETS, *WEIGHTS) or self.counts[source] < self.structures
        return (
            form._replace(dtype=np.dtype(float))
            if needs_floats and not form.dtype.hasobject
            else form
        )

    def _admit(self, name: str, values: np.ndarray | None, per_atom: bool) -> str | None:
        """Note a field's form, or else return the reason why the field cannot be stored."""
        if not _PLAIN_NAME.fullmatch(name):
            return "not a plain name"
        if values is None or (per_atom and values.dtype.hasobject) or 0 in values.shape:
            return "not numbers"
        if name not in self.forms and len(self.forms) == _MOST_FIELDS:
            return f"past the limit of {_MOST_FIELDS} fields"
        ours = FieldForm(per_atom, values.shape[per_atom:], values.dtype)
        before = self.forms.get(name, ours)
        if ours[:2] != before[:2] or ours.dtype.hasobject != before.dtype.hasobject:
            return "of different forms"
        if name in _TARGETS and not _fits(name, ours):
            return "not of the usual form"
        self.forms[name] = ours._replace(dtype=np.promote_types(before.dtype, ours.dtype))
        self.counts[name] += 1
        return None


def _as_array(given: object) -> np.ndarray | None:
    try:
        values = np.asarray(given)
    except ValueError:
        return None
    if values.dtype.kind == "U":
        return values.astype(object)
    wide = {"b": bool, "i": np.int64, "u": np.int64, "f": np.float64}.get(values.dtype.kind)
    return None if wide is None else values.astype(wide)


def _fits(target: str, form: FieldForm) -> bool:
    return form[:2] == _TARGETS[target][0][:2] and form.dtype.kind in "if"


def _source_of(
    target: str, asked: str | None, forms: dict[str, FieldForm], energy: str
) -> str | None:
    """Return the field that becomes a target. One that is named like the `energy` comes first."""
    fitting = [name for name, form in forms.items() if _fits(target, form)]
    if asked:
        if asked not in fitting:
            raise InputError(
                f"No field {asked!r} can be the {target}. {near_choices(asked, fitting)}"
            )
        return asked
    word = f"(?:{_TARGETS[target][1]})"
    sibling = re.sub("energy", lambda _: word, re.escape(energy), flags=re.IGNORECASE)
    for pattern in (sibling, target, f"(.*[_-])?{word}", f"(.*[_-])?{word}{_METHOD}"):
        alike = [name for name in fitting if re.fullmatch(pattern, name, re.IGNORECASE)]
        if len(alike) == 1 or target in alike:
            return min(alike, key=target.__ne__)
        if alike and target == "stress":  # Few train on it, so the others need not choose.
            return None
        if alike:
            raise InputError(
                f"The {target} could be any of {listing(alike)}. Give --targets ENERGY FORCES."
            )
    return None
