"""Finds the points of some coordinates among those of others, by their values."""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from hpctrain.data.sources.field_metadata import KnownCoordinate
from hpctrain.data.sources.units import in_units

_ROLES_BY_NAME = {
    "X": re.compile(r"n?x(_\w+)?|(grid_|nav_|[rnx])?lon(g|gitude)?(cell|_\w+)?|west_east(_stag)?"),
    "Y": re.compile(r"n?y(_\w+)?|(grid_|nav_|[rnx])?lat(itude)?(cell|_\w+)?|south_north(_stag)?"),
    "Z": re.compile(r"n?z(_\w+)?|\w*lev(el)?s?|(air_)?pressure|isobaric\w*|depth\w?|height"),
}
_FLOAT32_ERROR = 2.5e-7  # One file may hold in float32 what another holds in float64.
_MISSING = -1e30
_EDGE = 1.5  # A gap between longitudes that is this much wider than any other is outside a region.


def role_of(name: str, attributes: Mapping[str, object]) -> str:
    """Return "X", "Y" or "Z" for a coordinate that counts eastwards, northwards or vertically."""
    letter, units = (str(attributes.get(key, "")).upper() for key in ("axis", "units"))
    if letter in _ROLES_BY_NAME:
        return letter
    if "positive" in attributes or units in ("PA", "HPA", "MBAR", "MILLIBARS"):
        return "Z"
    if compass := re.fullmatch(r"DEGREES?_?([EN])\w*", units):
        return "X" if compass[1] == "E" else "Y"
    names = name.lower(), str(attributes.get("standard_name", ""))
    fitting = (role for role, usual in _ROLES_BY_NAME.items() if any(map(usual.fullmatch, names)))
    return next(fitting, "")


class Comparable(NamedTuple):
    """The values of one coordinate on two sides, as numbers in the same units.

    Attributes:
        tolerance: How far from each wanted value a given one may lie.
    """

    wanted: np.ndarray
    given: np.ndarray
    tolerance: np.ndarray

    def agrees(self, given: np.ndarray) -> np.ndarray:
        """Return for each wanted value whether this arrangement of the given ones has it."""
        return np.abs(given - self.wanted) <= self.tolerance


def comparable(wanted: KnownCoordinate, given: KnownCoordinate) -> Comparable | None:
    """Return both sides' values on one scale, or None if their units measure different things."""
    ours, theirs = wanted.values, given.values
    are_whole = ours.dtype.kind in "iub" and theirs.dtype.kind in "iub"
    period = _period(wanted)
    if wanted.has_labels or given.has_labels:
        ours, theirs = ours.astype(str), theirs.astype(str)
    elif not are_whole or period or wanted.units != given.units:
        if (converted := in_units(theirs, given.units, wanted.units)) is None:
            return None
        return _as_floats(ours, converted, period)
    # Labels and whole numbers are exact, so each stands for its rank.
    ranks = np.unique(np.append(ours, theirs), return_inverse=True)[1]
    of_ours, of_theirs = np.split(ranks.astype(float), [ours.size])
    return Comparable(of_ours.reshape(ours.shape), of_theirs.reshape(theirs.shape), np.zeros(()))


def places_of(sides: Sequence[Comparable]) -> tuple[np.ndarray, ...] | None:
    """Return where each wanted point lies among the given ones, or None if some are not there.

    All `sides` have the same axes. The result has one index array for each, in the wanted shape.
    """
    wanted_shape, given_shape = sides[0].wanted.shape, sides[0].given.shape
    if wanted_shape == given_shape:  # Plain turns come first, since they allow repeated points.
        for steps in product((1, -1), repeat=len(given_shape)):
            turned = tuple(slice(None, None, step) for step in steps)
            if all(side.agrees(side.given[turned]).all() for side in sides):
                return tuple(places[turned] for places in map(np.asarray, np.indices(given_shape)))
    if not (sides[0].wanted.size <= sides[0].given.size and all(map(_spans, sides))):
        return None
    nearest = _nearest(sides)
    places = np.unravel_index(nearest.reshape(wanted_shape), given_shape)
    is_found = all(side.agrees(side.given[places]).all() for side in sides)
    return places if is_found and len(np.unique(nearest)) == len(nearest) else None


def places_of_given(sides: Sequence[Comparable]) -> np.ndarray:
    """Return where each given point lies among the wanted ones, as [axes, *given], or -1."""
    if sides[0].wanted.shape == sides[0].given.shape and all(
        s.agrees(s.given).all() for s in sides
    ):
        return np.indices(sides[0].given.shape)
    nearest = _nearest([side._replace(wanted=side.given, given=side.wanted) for side in sides])
    places = np.unravel_index(nearest.reshape(sides[0].given.shape), sides[0].wanted.shape)
    near = [np.abs(side.wanted[places] - side.given) <= side.tolerance[places] for side in sides]
    return np.where(np.all(near, 0), places, -1)


def geographic_order(wanted: KnownCoordinate, given: KnownCoordinate) -> np.ndarray | None:
    """Return the places of a region's longitudes from edge to edge, the way the wanted ones run.

    The result is None for coordinates that are no axis of longitudes, or that go round the globe.
    """
    ours, theirs = _period(wanted), _period(given)
    for one in (wanted, given):
        if one.is_auxiliary or one.has_labels or one.values.size < 2:
            return None
    if not (ours and theirs):
        return None
    around = given.values.astype(float) % theirs
    order = np.argsort(around, kind="stable")
    gaps = np.diff(around[order], append=around[order[0]] + theirs)
    if not gaps.max() > _EDGE * np.sort(gaps)[-2]:
        return None
    eastwards = np.roll(order, -1 - gaps.argmax())
    steps = np.diff(wanted.values.astype(float)) % ours
    return eastwards if np.median(steps) <= ours / 2 else eastwards[::-1]


def _spans(side: Comparable) -> bool:
    """Return whether the given values reach as far as the wanted ones, which is quick to tell."""
    above, below = side.wanted + side.tolerance, side.wanted - side.tolerance
    return bool(above.size and side.given.min() <= above.min() and below.max() <= side.given.max())


def _nearest(sides: Sequence[Comparable]) -> np.ndarray:
    from scipy.spatial import KDTree

    given = np.column_stack([side.given.ravel() for side in sides])
    return KDTree(given).query(np.column_stack([side.wanted.ravel() for side in sides]))[1]


def _as_floats(wanted: np.ndarray, given: np.ndarray, period: float | None) -> Comparable:
    wanted, given = wanted.astype(float), given.astype(float)
    tolerance = _FLOAT32_ERROR * np.abs(np.nan_to_num(wanted))
    if period:  # The circle is cut at no round number, so that rounding moves no point across.
        wanted, given = ((values + period * 1e-5 * np.pi) % period for values in (wanted, given))
        tolerance = np.full(wanted.shape, _FLOAT32_ERROR * period)
    if wanted.ndim == 1 and len(gaps := np.diff(np.unique(wanted[np.isfinite(wanted)]))):
        tolerance = np.maximum(tolerance, 1e-3 * gaps.min())  # for sums of rounded steps
    wanted, given = (np.where(np.isfinite(values), values, _MISSING) for values in (wanted, given))
    return Comparable(wanted, given, tolerance)


def _period(coordinate: KnownCoordinate) -> float | None:
    """Return the length of a full circle if the coordinate is a longitude."""
    units = coordinate.units.lower()
    if coordinate.role != "X":
        return None
    if units.startswith("rad"):
        return 2 * np.pi
    is_in_degrees = units.startswith("deg") or (not units and "lon" in coordinate.name.lower())
    return 360.0 if is_in_degrees else None
