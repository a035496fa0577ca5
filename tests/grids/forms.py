"""One small data set, and the many forms in which xarray can write it with the same meaning."""

from itertools import pairwise
from random import Random

import numpy as np
import xarray as xr

from tests.weather import FORMATS, save

STEPS = 8
AXES = ("time", "level", "species", "lat", "lon")
NAMES = {
    "time": ["time", "valid_time", "time_counter", "date"],
    "level": ["level", "plev", "pressure_level", "isobaricInhPa", "p"],
    "species": ["species", "tracer"],
    "lat": ["lat", "latitude", "y", "phi"],
    "lon": ["lon", "longitude", "x", "lambda"],
}
# The names in one list are the same calendar, for these dates.
CALENDARS = [
    ["standard", "gregorian", "proleptic_gregorian"], ["noleap", "365_day"], ["360_day"], ["julian"]
]  # fmt: skip
TIME_UNITS = [
    {},
    {"units": "hours since 1900-01-01", "dtype": "int32"},
    {"units": "days since 1850-01-01", "dtype": "float64"},
    {"units": "days since 2021-01-01", "dtype": "float32"},
    {"units": "seconds since 1970-01-01", "dtype": "float64"},
    {"units": "minutes since 2021-01-11 03:00:00", "dtype": "int32"},
]


def dates(calendar="standard", step="6h"):
    return xr.date_range("2021-01-10", periods=STEPS, freq=step, calendar=calendar, use_cftime=True)


def original():
    normal, grid = np.random.default_rng(0).normal, ("lat", "lon")
    return xr.Dataset(
        {
            "t": (("time", "level", *grid), normal(size=(STEPS, 3, 3, 4)), {"units": "K"}),
            "gas": (("time", "species", *grid), normal(size=(STEPS, 3, 3, 4)), {"units": "kg m-3"}),
            "terrain": (grid, normal(size=(3, 4)), {"units": "m"}),
        },
        {
            "time": dates(),
            "level": ("level", [850.0, 500.0, 250.0], {"units": "hPa"}),
            "species": ["ozone", "co2", "methane"],
            "lat": ("lat", [40.1, 0.1, -39.9], {"units": "degrees_north"}),
            "lon": ("lon", [0.3, 90.3, 180.3, 270.3], {"units": "degrees_east"}),
        },
    )


class Form:
    """A random way to store the data. Time is its first axis, unless `time_last` is set.

    With `grid_last`, the setting `grid_axes -2 -1` names the grid, as a new model needs.
    """

    def __init__(self, seed, calendars, grid_last=False, time_last=False):
        random = Random(seed)
        self.ending = random.choice(list(FORMATS))
        self.calendar, self.time_units = random.choice(calendars), random.choice(TIME_UNITS)
        self.names = {axis: random.choice(names) for axis, names in NAMES.items()}
        self.axes = ["time", *random.sample(AXES[1:], 4)]
        if grid_last:
            self.axes.sort(key=lambda axis: axis in ("lat", "lon"))
        if time_last:
            self.axes = [*self.axes[1:], "time"]
        self.places = {
            "level": random.sample(range(3), 3),
            "species": random.sample(range(3), 3),
            "lat": random.choice([[0, 1, 2], [2, 1, 0], [1, 2, 0]]),
            "lon": random.choice([[0, 1, 2, 3], [2, 3, 0, 1], [3, 2, 1, 0], [1, 2, 3, 0]]),
        }
        self.has_negative_longitudes = random.choice([False, True])
        self.level_units = random.choice(["hPa", "millibars", "Pa"])
        self.coordinate_type = random.choice(["float32", "float64"])
        self.spells_out_units = random.choice([False, True])
        self.label_type = random.choice([str, bytes, object])
        self.level_type = random.choice(["int32", "float32", "float64"])
        self.has_bare_grid = random.random() < 0.3  # Usual names need no units.

    def __repr__(self):
        return f"Form({vars(self)})"

    def arranged(self, data):
        """Return the data with its axes and their places in this form's order."""
        data = data.isel(self.places, missing_dims="ignore")
        return data.transpose(*self.axes, missing_dims="ignore")

    def write(self, data, stem):
        data = self.arranged(data).copy(deep=True)
        if self.has_negative_longitudes:
            data["lon"] = data.lon.copy(data=(data.lon.values + 180) % 360 - 180)
        if "level" in data.dims:
            factor = 100 if self.level_units == "Pa" else 1
            data["level"] = "level", data.level.values * factor, {"units": self.level_units}
            data["level"] = data.level.astype(self.level_type)
        if "species" in data.dims:
            data["species"] = data.species.astype(self.label_type)
        for axis in ("lat", "lon"):
            data[axis].encoding["dtype"] = self.coordinate_type
            if self.has_bare_grid and self.names[axis].startswith(axis):
                data[axis].attrs = {}
        if self.spells_out_units:
            for field in data.values():
                spellings = {"K": "kelvin", "kg m-3": "kg/m^3", "m": "meters"}
                field.attrs["units"] = spellings.get(field.units, field.units)
        encoding = {}
        if "time" in data.dims:
            data = data.convert_calendar(self.calendar, align_on="date", use_cftime=True)
            encoding = {self.names["time"]: self.time_units | {"calendar": self.calendar}}
            for name, field in data.items():  # Converting gives every field a time axis.
                if name == "terrain" and "time" in field.dims:
                    data[name] = field.isel(time=0, drop=True)
        data = data.rename({axis: self.names[axis] for axis in data.dims})
        return save(data, stem.with_suffix(self.ending), encoding)


def write_archive(data, folder, seed, grid_last=False, time_last=False):
    """Write the data in random pieces, all in one form or each in its own. Return their forms."""
    random = Random(seed)
    calendars, is_mixed = random.choice(CALENDARS), random.choice([False, True])
    form = Form(random.random(), calendars, grid_last, time_last)
    pieces = []
    for names in random.choice([[["t", "gas", "terrain"]], [["t"], ["gas"], ["terrain"]]]):
        if names == ["terrain"]:
            pieces.append(data[names])
            continue
        cuts = sorted(random.sample(range(1, data.sizes["time"]), random.choice([0, 1, 2])))
        for start, stop in pairwise([0, *cuts, None]):
            pieces.append(data[names].isel(time=slice(start, stop)))
    random.shuffle(pieces)  # The files' names say nothing of their order.
    forms = {}
    for number, piece in enumerate(pieces):
        if is_mixed:
            form = Form(random.random(), calendars, grid_last, time_last)
        forms[form.write(piece, folder / f"piece{number}")] = form
    return forms


def in_original_form(field):
    """Return a field of a forecast under the original's names and in its order, by coordinates."""
    field = field.reset_coords(drop=True)
    usual = {name: axis for axis, names in NAMES.items() for name in names} | {"lead": "lead"}
    # An axis that two fields have in different orders is numbered.
    field = field.rename({name: usual[name.removesuffix("_2")] for name in field.dims})
    field["lon"] = field.lon % 360
    if "level" in field.dims and field.level.units == "Pa":
        field["level"] = field.level / 100
    wanted = original()
    for axis in {"level", "lat", "lon"} & set(field.dims):
        field = field.sortby(axis).sel({axis: wanted[axis].values}, "nearest", tolerance=1e-3)
    if "species" in field.dims:
        field = field.sel(species=wanted.species.values)
    return field.transpose("time", "lead", *AXES[1:], missing_dims="ignore")
