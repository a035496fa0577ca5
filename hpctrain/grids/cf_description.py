"""Describes predictions by the CF conventions, with the coordinates and units of their source."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property

import numpy as np

from hpctrain.base.description import OutputArray, OutputDescription, Variable
from hpctrain.base.errors import listing
from hpctrain.base.log import logger
from hpctrain.base.options import CLASSIFICATION_LOSSES
from hpctrain.base.version import __version__
from hpctrain.data import ShardedDataset
from hpctrain.data.forecasting import coordinate_of, other_grid
from hpctrain.data.sources.axes import Axis
from hpctrain.data.sources.coordinates import Coordinate
from hpctrain.data.sources.indexing import split_index
from hpctrain.data.sources.times import TimeStep
from hpctrain.grids.forecast_axes import leading_coordinates
from hpctrain.grids.scalar_coordinates import with_true_scalars
from hpctrain.grids.target_places import TargetPlace, target_places, trained_metadata
from hpctrain.models.scaled import ScaledModel
from hpctrain.settings.definitions import Settings

_CONVENTIONS = "CF-1.11"
_REALIZATION = "realization"
# Attributes that say how a source was stored, or that name variables of the source.
_NOT_COPIED = re.compile(
    r"_.*|missing_value|scale_factor|add_offset|(valid|actual)_(range|min|max)|bounds|climatology"
    r"|coordinates|grid_mapping|formula_terms|cell_measures|ancillary_variables"
)
# netCDF has neither booleans nor half precision.
_WIDER_TYPES: dict[np.dtype, np.dtype] = {
    np.dtype(bool): np.dtype("i1"),
    np.dtype("f2"): np.dtype("f4"),
}


class CFDescription(OutputDescription):
    """The variables of netCDF and Zarr. A forecast's dimensions begin with its start and lead."""

    def __init__(self, data: ShardedDataset, settings: Settings, scaled: ScaledModel) -> None:
        self._data, self._settings, self._scaled = data, settings, scaled
        self._new: dict[str, Variable] = {}
        self._names: dict[Hashable, str] = {}  # of dimensions and coordinates, by what they hold
        self._uses: Counter[str] = Counter()
        self._leading: tuple[str, ...] = ()
        self._along_rows: dict[str, set[str]] = {}  # coordinates, with their dimensions
        self._formulas: dict[str, str] = {}  # the source's formula_terms, by coordinate

    @property
    def attributes(self) -> Mapping[str, str]:
        return {"Conventions": _CONVENTIONS, "source": f"hpctrain {__version__}"}

    def names_for(self, names: Sequence[str]) -> list[str]:
        """Return names that netCDF accepts: without a slash, and without a star at the start."""
        bare = list(map(_without_region, names))
        uses = Counter(bare)
        names = [one if uses[one] == 1 else name for one, name in zip(bare, names, strict=True)]
        short = [name.rpartition("/")[2] for name in names]
        if len(set(short)) < len(short):
            short = [name.replace("/", "_") for name in names]
        return [re.sub(r"^\W+| +$", "", name) for name in super().names_for(short)]

    def variables(self, arrays: Sequence[OutputArray]) -> dict[str, Variable]:
        self._new = {}
        if not self._leading:
            self._add_leading({array.name for array in arrays})
        # Dimensions come first, so that they keep their names if a scalar coordinate has the same.
        dimensions = [self._dimensions_of(array) for array in arrays]
        for array, own in zip(arrays, dimensions, strict=True):
            attributes = self._meaning_of(array) | self._references_of(array, own)
            dtype = _WIDER_TYPES.get(array.bare.dtype, array.bare.dtype)
            self._new[array.name] = array.bare._replace(
                dtype=dtype, dimensions=own, attributes=attributes
            )
        while self._formulas:
            self._add_formula(*self._formulas.popitem())
        return self._new

    def _add_formula(self, name: str, formula: str) -> None:
        """Give a parametric coordinate its `formula_terms`, if the output holds all the terms."""
        terms = dict(re.findall(r"(\S+):\s*(\S+)", formula))
        if absent := [v for v in terms.values() if v not in self._new or self._uses[v] > 1]:
            logger.warning(
                f"The coordinate {name!r} loses its formula_terms, since the predictions do not "
                f"hold {listing(absent)}."
            )
            return
        formulas = {name: terms}
        if bounds := self._new[name].attributes.get("bounds"):
            along = self._new[name].dimensions
            formulas[bounds] = {
                term: self._new[v].attributes.get("bounds", v)
                if self._new[v].dimensions == along
                else v
                for term, v in terms.items()
            }
        for owner, its_terms in formulas.items():
            text = " ".join(f"{term}: {variable}" for term, variable in its_terms.items())
            attributes = {**self._new[owner].attributes, "formula_terms": text}
            self._new[owner] = self._new[owner]._replace(attributes=attributes)

    @cached_property
    def _places(self) -> list[TargetPlace]:
        places = target_places(self._data, self._settings, self._scaled)
        places = with_true_scalars(places, self._data, self._settings)
        if contrast := other_grid(self._data):
            logger.warning(f"{contrast} So the predictions get no coordinates in space.")
            return list(map(_without_space, places))
        return places

    def _place_of(self, array: OutputArray) -> TargetPlace:
        return TargetPlace() if array.target is None else self._places[array.target]

    def _add_leading(self, taken: set[str]) -> None:
        """Add the coordinates along the rows. No coordinate gets a name that is `taken`."""

        def free(*names: str) -> tuple[str, ...]:
            return tuple(f"{name}_2" if name in taken else name for name in names)

        known = trained_metadata(self._scaled, "target", 0).time_step
        step = TimeStep(*known) if known else None
        leading, along = leading_coordinates(self._data, self._settings, step)
        self._uses.update(taken)
        self._leading = free(*leading)
        for one in along:
            self._along_rows[self._coordinate(one, free(*one.axes))] = set(free(*one.axes))
        self._uses.update(name for name in self._leading if name not in self._along_rows)

    def _dimensions_of(self, array: OutputArray) -> tuple[str, ...]:
        shape, settings = array.bare.shape, self._settings
        if array.kind == "members":
            one = array._replace(
                kind="prediction", bare=array.bare._replace(shape=(shape[0], *shape[2:]))
            )
            rows, *others = self._dimensions_of(one)
            return rows, self._coordinate(_realization(shape[1]), None), *others
        may_have_leads = array.target is not None or (array.label and settings.rollout > 1)
        has_leads = may_have_leads and shape[1:2] == (settings.rollout * sum(settings.window[1:]),)
        leading = self._leading if has_leads else self._leading[:1]
        sides, axes = shape[len(leading) :], self._place_of(array).axes
        if len(axes) > len(sides):
            axes = ()
        found = []
        for number, side in enumerate(sides):
            from_end = number - len(sides)
            axis = axes[from_end] if -from_end <= len(axes) else Axis()
            name = axis.name or f"{_of_prediction(array.name)}_axis_{number}"
            found.append(self._dimension(axis._replace(name=name), side))
        return (*leading, *found)

    def _meaning_of(self, array: OutputArray) -> dict[str, str]:
        """Return the attributes that say what an array's numbers are."""
        if array.target is None:
            return {"long_name": array.label or array.name}
        place = self._place_of(array)
        known = place.coordinates.attributes
        name = known.get("long_name") or self._settings.targets[array.target]
        if self._settings.loss in CLASSIFICATION_LOSSES:
            meaning = {"long_name": f"raw score of {name}"}
        elif array.kind == "deviation":
            meaning = {"long_name": f"standard deviation of {name}", "units": place.units}
        else:
            meaning = {key: known.get(key, "") for key in ("standard_name", "cell_methods")}
            meaning |= {"long_name": name, "units": known.get("units") or place.units}
        return {key: text for key, text in meaning.items() if text}

    def _references_of(self, array: OutputArray, dimensions: tuple[str, ...]) -> dict[str, str]:
        """Add the array's further coordinates, and return the attributes that name them."""
        place = self._place_of(array)
        sides = zip(reversed(dimensions), reversed(array.bare.shape), strict=True)
        # The output's dimension and length for each axis of the source.
        own = {axis.name: side for axis, side in zip(reversed(place.axes), sides, strict=False)}
        attached = {one.name: one for one in map(_scalar, place.picked) if one}
        attached |= {one.name: one for one in place.coordinates.auxiliary}
        names = [name for name, axes in self._along_rows.items() if axes.issubset(dimensions)]
        for one in attached.values():
            if tuple(own[axis][1] for axis in one.axes if axis in own) == one.shape:
                names.append(self._coordinate(one, tuple(own[axis][0] for axis in one.axes)))
        found = {"coordinates": " ".join(name for name in names if name not in dimensions)}
        if mappings := place.coordinates.grid_mappings:
            renamed = {one.name: self._coordinate(one, (), is_mapping=True) for one in mappings}
            text = place.coordinates.attributes.get("grid_mapping", mappings[0].name)
            found["grid_mapping"] = re.sub(r"[^\s:]+", lambda m: renamed.get(m[0], m[0]), text)
        return {key: text for key, text in found.items() if text}

    def _dimension(self, axis: Axis, length: int) -> str:
        """Return the name of the axis's dimension, and add its coordinate if that is new."""
        if axis.values is None or len(axis.values) != length or axis.variable:
            return self._name(axis.name, ("dimension", axis.name, length))
        return self._coordinate(coordinate_of(axis, axis.name, (axis.name,)), None)

    def _coordinate(
        self, one: Coordinate, dimensions: tuple[str, ...] | None, is_mapping: bool = False
    ) -> str:
        """Add a coordinate if it is new, and return its name. None makes it its own dimension."""
        attributes = {k: v for k, v in one.attributes.items() if not _NOT_COPIED.fullmatch(k)}
        key = (one.name, dimensions, one.key, repr(attributes))
        if key in self._names:
            return self._names[key]
        name = self._name(one.name, key)
        dimensions = (name,) if dimensions is None else dimensions
        if not (is_mapping or attributes.keys() & {"long_name", "standard_name"}):
            attributes["long_name"] = one.name
        self._new[name] = _variable(one, dimensions, attributes)
        if formula := one.attributes.get("formula_terms"):
            self._formulas[name] = str(formula)
        if bounds := one.bounds:
            vertices = self._dimension(Axis(bounds.axes[-1]), bounds.shape[-1])
            attributes["bounds"] = self._name(bounds.name, ("bounds", name))
            self._new[str(attributes["bounds"])] = _variable(bounds, (*dimensions, vertices), {})
        return name

    def _name(self, wanted: str, key: Hashable) -> str:
        """Return the name for some content. Other content of that name gets `_2`, and so on."""
        if key not in self._names:
            name = wanted = wanted.rpartition("/")[2]
            self._uses[wanted] += 1
            if self._uses[wanted] > 1:
                name = self._name(f"{wanted}_{self._uses[wanted]}", key)
            self._names[key] = name
        return self._names[key]


def _realization(members: int) -> Coordinate:
    attributes = {"standard_name": _REALIZATION, "long_name": "ensemble member", "units": "1"}
    return Coordinate.of(_REALIZATION, (_REALIZATION,), np.arange(members, dtype="i4"), attributes)


def _of_prediction(name: str) -> str:
    """Return the prediction that a deviation or members belong to, and share their axes with."""
    return re.sub("^(deviation|members)", "prediction", name)


def _without_region(name: str) -> str:
    """Return a field's name without a slice that keeps all its axes, as `[:, :16]` does."""
    parts = split_index(name)
    return parts[0] if parts and not any(isinstance(item, int) for item in parts[1]) else name


def _variable(
    one: Coordinate, dimensions: tuple[str, ...], attributes: Mapping[str, object]
) -> Variable:
    values = np.asarray(one.values)
    values = values.astype(_WIDER_TYPES.get(values.dtype, values.dtype), copy=False)
    return Variable(values.shape, values.dtype, dimensions, attributes, values)


def _scalar(axis: Axis) -> Coordinate | None:
    """Return the one place that a slice took along an axis, such as a level, if it is known."""
    if axis.values is None or axis.values.size != 1 or axis.kind == "time" or not axis.name:
        return None
    return coordinate_of(axis, axis.name, (axis.name,)).take(axis.name, 0)


def _without_space(place: TargetPlace) -> TargetPlace:
    axes = tuple(Axis(axis.name) if axis.kind == "space" else axis for axis in place.axes)
    scalars = tuple(one for one in place.coordinates.auxiliary if not one.axes)
    coordinates = place.coordinates._replace(auxiliary=scalars, grid_mappings=())
    return place._replace(axes=axes, coordinates=coordinates)
