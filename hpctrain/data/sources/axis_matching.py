"""Matches the axes of a frame to those of another by meaning, and their places by value."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hpctrain.base.errors import InputError, listing
from hpctrain.data.sources.axes import key_of
from hpctrain.data.sources.field_metadata import FieldMetadata, KnownCoordinate
from hpctrain.data.sources.points import (
    Comparable,
    comparable,
    geographic_order,
    places_of,
    places_of_given,
    role_of,
)

AS_STORED, BACKWARDS = slice(None), slice(None, None, -1)

Pair = tuple[KnownCoordinate, KnownCoordinate]  # The wanted coordinate, and the given one.


class AxisMatch(NamedTuple):
    """How to bring a frame into the wanted form.

    Attributes:
        order: The given axis for each wanted one, or nothing if the axes cannot be compared.
        takes: The places to take along each given axis whose coordinates decide that.
        other_grid: A sentence, if the frame lies on another region or resolution.
    """

    order: tuple[int, ...]
    takes: dict[int, slice | np.ndarray]
    other_grid: str | None = None


def match_axes(wanted: FieldMetadata, given: FieldMetadata, origin: str, source: str) -> AxisMatch:
    """Return how to arrange the `given` frame as the `wanted` one, or refuse it.

    `origin` and `source` say whose the two are, for messages.
    """
    order = axis_order(wanted, given, origin, source)
    takes: dict[int, slice | np.ndarray] = {}
    other_grid = None
    for pairs in [*_coordinates_to_compare(wanted, given, order), *_single_places(wanted, given)]:
        axes = sorted({axis for ours, _ in pairs for axis in ours.axes})
        sides = _on_common_axes(pairs, axes, order)
        is_alike = bool(sides) and sides[0].wanted.shape == sides[0].given.shape
        is_space = all(ours.is_space for ours, _ in pairs)
        places = places_of(sides) if sides and (is_alike or not is_space) else None
        if places is not None:
            for number, axis in enumerate(axes):
                if (along := _along_one_axis(places[number], number)) is None:
                    raise InputError(
                        f"{origin} has the points of {source}, but in an order that no turning of "
                        f"its axes gives. Write it with the same {_names(pairs)}."
                    )
                takes[order[axis]] = _simplest(along, sides[0].given.shape[number])
        elif not is_space:
            ours, theirs = pairs[0]
            raise InputError(
                f"{origin} has the {_telling(theirs, ours)}, but {source} has the "
                f"{_telling(ours, theirs)}. Give both the same."
            )
        else:
            if is_alike:
                other_grid = other_grid or _first_difference(pairs, origin, source)
            if len(axes) == 1 and (along := geographic_order(*pairs[0])) is not None:
                takes[order[axes[0]]] = _simplest(along, len(along))
    for axis, own in enumerate(order):
        signs = {wanted.directions[axis], given.directions[own]}
        if own not in takes and "" not in signs:
            takes[own] = AS_STORED if len(signs) == 1 else BACKWARDS
    return AxisMatch(order, takes, other_grid)


def places_among(known: FieldMetadata, matched: FieldMetadata) -> dict[int, np.ndarray]:
    """Return for each axis with coordinates where a matched frame's points lie in the known frame.

    Each array can be broadcast to the matched frame, and holds -1 for a point that is not there.
    """
    if len(known.axes) != len(matched.axes):
        return {}
    order, found = tuple(range(len(known.axes))), dict[int, np.ndarray]()
    for pairs in _coordinates_to_compare(known, matched, order):
        axes = sorted({axis for ours, _ in pairs for axis in ours.axes})
        sides = _on_common_axes(pairs, axes, order)
        places = places_of_given(sides) if sides else np.full([len(axes)] + [1] * len(axes), -1)
        others = tuple(axis for axis in order if axis not in axes)
        found |= {n: np.expand_dims(one, others) for n, one in zip(axes, places, strict=True)}
    return found


def axis_order(
    wanted: FieldMetadata, given: FieldMetadata, origin: str, source: str
) -> tuple[int, ...]:
    """Return the given axis for each wanted one: by name, then by role, and then as they come."""
    if len(wanted.axes) != len(given.axes):
        return ()
    found: dict[int, int] = {}
    roles = roles_of(wanted), roles_of(given)
    keys = [key_of(name) for name in wanted.axes], [key_of(name) for name in given.axes]
    for ours, theirs in (keys, roles):
        for axis, word in enumerate(ours):
            is_unique = word and ours.count(word) == theirs.count(word) == 1
            if is_unique and axis not in found and theirs.index(word) not in found.values():
                found[axis] = theirs.index(word)
    rest = iter(sorted(set(range(len(given.axes))) - set(found.values())))
    for axis in sorted(set(range(len(wanted.axes))) - found.keys()):
        found[axis] = next(rest)
        if len({roles[0][axis], roles[1][found[axis]]} - {""}) > 1:
            raise InputError(
                f"{origin} has the axes {listing(given.axes)}, but {source} has "
                f"{listing(wanted.axes)}. Give both the same."
            )
    return tuple(found[axis] for axis in sorted(found))


def counterpart(
    coordinate: KnownCoordinate, candidates: Sequence[KnownCoordinate]
) -> KnownCoordinate | None:
    """Return the candidate of the same name, or else the only one of the same role."""
    named = [one for one in candidates if key_of(one.name) == key_of(coordinate.name)]
    alike = [one for one in candidates if one.role and one.role == coordinate.role]
    if named:
        return named[0]
    return alike[0] if len(alike) == 1 else None


def roles_of(metadata: FieldMetadata) -> list[str]:
    """Return "X", "Y" or "Z" for each axis of a frame, or nothing where that is unknown."""
    own = {one.axes: one.role for one in metadata.coordinates if not one.is_auxiliary}
    return [own.get((axis,)) or role_of(name, {}) for axis, name in enumerate(metadata.axes)]


def _coordinates_to_compare(
    wanted: FieldMetadata, given: FieldMetadata, order: tuple[int, ...]
) -> Iterator[list[Pair]]:
    """Yield the coordinates that together say what the places along some axes are.

    Labels come first, and then auxiliary positions, since the numbers of a mesh's cells or of
    stations say nothing of where they lie.
    """
    if not order:
        return
    pairs: list[Pair] = []
    for ours in wanted.coordinates:
        axes = {order[axis] for axis in ours.axes}
        candidates = [one for one in given.coordinates if axes and set(one.axes) == axes]
        if theirs := counterpart(ours, candidates) or _sole_partner(ours, candidates):
            pairs.append((ours, theirs))
    labels = [[pair] for pair in pairs if pair[0].has_labels]
    positions = [pair for pair in pairs if _is_position(pair[0])]
    together = [[p for p in positions if set(p[0].axes) == set(one.axes)] for one, _ in positions]
    others = [[pair] for pair in sorted(pairs, key=lambda pair: pair[0].is_auxiliary)]
    done: set[int] = set()
    for some in [*labels, *together, *others]:
        if done.isdisjoint(some[0][0].axes):
            done.update(some[0][0].axes)
            yield some


def _sole_partner(
    ours: KnownCoordinate, candidates: Sequence[KnownCoordinate]
) -> KnownCoordinate | None:
    """Return the coordinate that stands for `ours` under an unrelated name, if only one can."""
    if _is_position(ours):
        return None
    fitting = [one for one in candidates if not _is_position(one)]
    if ours.has_labels and (labels := [one for one in fitting if one.has_labels]):
        fitting = labels
    else:
        fitting = [one for one in fitting if not (one.is_auxiliary or ours.is_auxiliary)]
    return fitting[0] if len(fitting) == 1 else None


def _is_position(coordinate: KnownCoordinate) -> bool:
    roles = ("X", "Y", "Z") if coordinate.is_space else ("X", "Y")
    return coordinate.is_auxiliary and coordinate.role in roles


def _single_places(wanted: FieldMetadata, given: FieldMetadata) -> Iterator[list[Pair]]:
    """Yield the pairs of coordinates without axes, such as the level that a slice has picked."""
    ours, theirs = ([one for one in side.coordinates if not one.axes] for side in (wanted, given))
    is_same_slice = wanted.selection and wanted.selection == given.selection
    for number, one in enumerate(ours):
        if partner := counterpart(one, theirs):
            yield [(one, partner)]
        elif is_same_slice and len(ours) == len(theirs):
            yield [(one, theirs[number])]


def _on_common_axes(
    pairs: Sequence[Pair], axes: Sequence[int], order: Sequence[int]
) -> list[Comparable]:
    """Return each pair's values with their axes in the wanted order, or nothing if one has none."""
    sides = []
    for ours, theirs in pairs:
        if (side := comparable(ours, theirs)) is None:
            return []
        of_ours = [ours.axes.index(axis) for axis in axes]
        of_theirs = [theirs.axes.index(order[axis]) for axis in axes]
        tolerance = np.broadcast_to(side.tolerance, side.wanted.shape)
        sides.append(
            Comparable(
                side.wanted.transpose(of_ours),
                side.given.transpose(of_theirs),
                tolerance.transpose(of_ours),
            )
        )
    return sides


def _along_one_axis(places: np.ndarray, axis: int) -> np.ndarray | None:
    """Return the places along one axis, if they are the same all along the others."""
    lines = np.moveaxis(places, axis, -1).reshape(-1, places.shape[axis])
    return lines[0] if (lines == lines[0]).all() else None


def _simplest(places: np.ndarray, length: int) -> slice | np.ndarray:
    turns = (turn for turn in (AS_STORED, BACKWARDS) if np.array_equal(places, range(length)[turn]))
    return next(turns, places)


def _names(pairs: Sequence[Pair]) -> str:
    return " and ".join(theirs.name for _, theirs in pairs)


def _telling(coordinate: KnownCoordinate, other: KnownCoordinate) -> str:
    """Describe a coordinate, with the values first that the other lacks if the list is long."""
    words, known = _words(coordinate), set(_words(other))
    if len(words) > 12:
        words.sort(key=known.__contains__)
    return f"{coordinate.name} {listing(words)} {coordinate.units}".strip()


def _words(coordinate: KnownCoordinate) -> list[str]:
    values = coordinate.values.ravel().tolist()
    return [f"{value:.7g}" if isinstance(value, float) else str(value) for value in values]


def _first_difference(pairs: Sequence[Pair], origin: str, source: str) -> str:
    for ours, theirs in pairs:
        for mine, other in zip(ours.values.flat, theirs.values.flat, strict=True):
            if mine != other and mine == mine:
                given, wanted = (v if isinstance(v, str) else f"{v:.7g}" for v in (other, mine))
                return f"{origin} has the {theirs.name} {given} where {source} has {wanted}."
    return f"{origin} has other {_names(pairs)} than {source}."
