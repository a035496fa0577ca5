"""Matches what data says of a field to what is known of it: the one place where that is done."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from hpctrain.base.errors import InputError, listing
from hpctrain.data.sources.axis_matching import AS_STORED, AxisMatch, axis_order, match_axes
from hpctrain.data.sources.field_metadata import UNKNOWN, FieldMetadata, KnownCoordinate
from hpctrain.data.sources.points import comparable
from hpctrain.data.sources.times import TimeStep
from hpctrain.data.sources.units import are_same_unit

_OF_THE_FRAME = ("axes", "directions", "coordinates")


class Arrangement(NamedTuple):
    """How to bring a field into the agreed form.

    Attributes:
        columns: The named columns to pick, if they are not in the agreed order.
        frame: The order of the axes, and the places to take along them.
    """

    columns: tuple[int, ...] | None
    frame: AxisMatch

    @property
    def moves_values(self) -> bool:
        """Whether the field is not in the agreed form as it is."""
        order, takes, _ = self.frame
        is_taken = any(places is not AS_STORED for places in takes.values())
        return self.columns is not None or is_taken or list(order) != sorted(order)


class Agreement:
    """One field's meaning. The first data that states a part decides it, and the rest must match.

    Args:
        meaning: What is known already.
        origin: Who says so, as in "the training data".
    """

    def __init__(self, meaning: FieldMetadata = UNKNOWN, origin: str = "") -> None:
        self.meaning = meaning
        self._origins = dict.fromkeys(FieldMetadata._fields, origin)

    def match(self, theirs: FieldMetadata, origin: str) -> Arrangement:
        """Return how to arrange other data so that it means the same, or refuse it.

        `origin` names the field and the file, for messages.
        """
        frame = match_axes(self.meaning, theirs, origin, self._origins["coordinates"])
        self._learn(theirs, origin)
        ours = self.meaning
        if theirs.units and not are_same_unit(theirs.units, ours.units):
            raise InputError(
                f"{origin} is in {theirs.units!r}, but {self._origins['units']} is in "
                f"{ours.units!r}. Convert one, or correct its attribute `units`."
            )
        if theirs.categories != ours.categories[: len(theirs.categories)]:
            raise InputError(f"{self._contrast('categories', theirs, origin)} Make them the same.")
        if theirs.parts != ours.parts and sorted(theirs.parts) == sorted(ours.parts):
            raise InputError(f"{self._contrast('parts', theirs, origin)} Pack both in one order.")
        if theirs.time_step:
            self._require_time_step(TimeStep(*theirs.time_step), origin)
        return Arrangement(self._column_order(theirs, origin), frame)

    def take_frame(self, arranged: FieldMetadata, origin: str) -> None:
        """Hold further data to the frame of some that has been matched and arranged.

        What that data leaves unsaid stays as it was known.
        """
        ours = self.meaning
        if not (arranged.axes or arranged.coordinates):
            return
        coordinates, directions = arranged.coordinates, arranged.directions
        if len(ours.axes) == len(arranged.axes):
            space = {axis for one in ours.coordinates if one.is_space for axis in one.axes}
            said = {axis for one in coordinates for axis in one.axes}
            unsaid = [one for one in ours.coordinates if one.axes and said.isdisjoint(one.axes)]
            coordinates = (*as_space(coordinates, space), *unsaid)
            directions = tuple(
                new if axis in said else old
                for axis, (new, old) in enumerate(zip(directions, ours.directions, strict=True))
            )
        self.meaning = ours._replace(
            axes=arranged.axes,
            directions=directions,
            coordinates=coordinates,
            selection=arranged.selection,
        )
        self._origins["coordinates"] = origin

    def _learn(self, theirs: FieldMetadata, origin: str) -> None:
        """Take over the parts that were unknown, except those that need arranging first."""
        stated = {k: v for k, v in theirs._asdict().items() if v and k not in _OF_THE_FRAME}
        news = {key: value for key, value in stated.items() if not getattr(self.meaning, key)}
        if theirs.categories[:-1][: len(self.meaning.categories)] == self.meaning.categories:
            news["categories"] = theirs.categories  # More of them leave the codes as they are.
        self.meaning = self.meaning._replace(**news)
        self._origins |= dict.fromkeys(news, origin)

    def _require_time_step(self, theirs: TimeStep, origin: str) -> None:
        if (ours := TimeStep(*self.meaning.time_step)).matches(theirs):
            return
        remedy = "Give files with that time step."
        count = round(ours.amount / theirs.amount)
        if count > 1 and ours.matches(theirs.times(count)):
            remedy = (
                f"Give files with that time step, or predict with a dilation {count} times as "
                f"large, which takes one frame in {count}."
            )
        raise InputError(
            f"{origin} has a time step of {theirs}, but {self._origins['time_step']} has one of "
            f"{ours}. {remedy}"
        )

    def _column_order(self, theirs: FieldMetadata, origin: str) -> tuple[int, ...] | None:
        if theirs.columns in ((), self.meaning.columns):
            return None
        for spell in (str, str.casefold):  # As in `pack`, letter case counts only if it must.
            wanted, given = (list(map(spell, side.columns)) for side in (self.meaning, theirs))
            if wanted == given:
                return None
            places = {name: place for place, name in enumerate(given)}
            if len(places) == len(given) and sorted(given) == sorted(wanted):
                return tuple(places[name] for name in wanted)
        raise InputError(
            f"{self._contrast('columns', theirs, origin)} Give both the same columns, named alike."
        )

    def _contrast(self, what: str, theirs: FieldMetadata, origin: str) -> str:
        given, wanted = getattr(theirs, what), getattr(self.meaning, what)
        return (
            f"{origin} has the {what} {_telling(given, wanted)}, but {self._origins[what]} has "
            f"{_telling(wanted, given)}."
        )


def as_space(coordinates: Sequence[KnownCoordinate], axes: set[int]) -> tuple[KnownCoordinate, ...]:
    """Return the coordinates, with those along these axes free to differ in other data."""
    return tuple(
        one._replace(is_space=True) if one.axes and axes.issuperset(one.axes) else one
        for one in coordinates
    )


def transferable(
    known: FieldMetadata, theirs: FieldMetadata, origin: str, source: str
) -> FieldMetadata:
    """Return the parts of `known` that still hold for a model that goes on to learn other data.

    Data with some of the known columns or levels is refused if those have moved to other places,
    where they would meet the weights of others.
    """

    def refusal(part: FieldMetadata) -> InputError | None:
        try:
            Agreement(part, source).match(theirs, origin)
        except InputError as error:
            return error
        return None

    def refuse_moved(error: InputError, ours: Sequence[object], given: Sequence[object]) -> None:
        shared = set(ours) & set(given)
        if any(a != b and (a in shared or b in shared) for a, b in zip_longest(ours, given)):
            raise InputError(
                f"{error} For init_from, those that both have must at least keep their places."
            )

    known = known._replace(attributes=theirs.attributes)
    for key in ("columns", "parts", "categories", "units", "time_step"):
        if error := refusal(UNKNOWN._replace(**{key: getattr(known, key)})):
            if key in ("columns", "parts"):
                refuse_moved(error, getattr(known, key), getattr(theirs, key))
            known = known._replace(**{key: getattr(UNKNOWN, key)})
    frame = FieldMetadata(axes=known.axes, directions=known.directions, selection=known.selection)
    if refusal(frame):
        return known._replace(axes=(), directions=(), coordinates=())
    order = axis_order(known, theirs, origin, source)
    kept: list[KnownCoordinate] = []
    for axes in dict.fromkeys(one.axes for one in known.coordinates):
        some = tuple(one for one in known.coordinates if one.axes == axes)
        if not (error := refusal(frame._replace(coordinates=some))):
            kept += some
        elif len(axes) == 1:
            is_turned = {known.directions[axes[0]], theirs.directions[order[axes[0]]]} == {"+", "-"}
            given = next(one for one in theirs.coordinates if one.axes == (order[axes[0]],))
            if side := comparable(some[0], given):
                values = side.given[::-1] if is_turned else side.given
                refuse_moved(error, *(v.astype("f4").tolist() for v in (side.wanted, values)))
    return known._replace(coordinates=tuple(kept))


def _telling(names: Sequence[str], others: Sequence[str]) -> str:
    """List the names with those first that `others` lacks, since the list may be cut short."""
    known = set(others)
    return listing(sorted(names, key=known.__contains__))
