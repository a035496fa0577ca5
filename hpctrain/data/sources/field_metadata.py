"""What files say that a field's numbers mean, in a form that a model can keep."""

import base64
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

PROJECTIONS = "/"  # which is no variable's name


class KnownCoordinate(NamedTuple):
    """A coordinate of a frame as plain values, which can be compared, hashed and stored.

    Attributes:
        axes: The numbers of the frame's axes that it lies along. A single level has none.
        encoded: The type, shape and bytes of the values, as `encode` gives them.
        role: "X", "Y" or "Z" if it is known to count eastwards, northwards or vertically.
        is_auxiliary: Whether it is not the axis's own coordinate.
        is_space: Whether other data may lie at other values, as on another region or mesh.
    """

    name: str
    axes: tuple[int, ...]
    encoded: str
    units: str = ""
    role: str = ""
    is_auxiliary: bool = False
    is_space: bool = False

    @property
    def values(self) -> np.ndarray:
        """The numbers or the text labels."""
        dtype, *shape, data = self.encoded.split(" ")
        return np.frombuffer(base64.b64decode(data), dtype).reshape(list(map(int, shape)))

    @property
    def has_labels(self) -> bool:
        """Whether the values are text."""
        return self.encoded[1] == "U"


def encode(values: np.ndarray) -> str:
    """Return an array as one text. Equal arrays share it, in memory and in a model's file."""
    data = base64.b64encode(values.tobytes()).decode()
    return sys.intern(" ".join([values.dtype.str, *map(str, values.shape), data]))


class FieldMetadata(NamedTuple):
    """What a file says that a field means. An empty part is unknown, and agrees with anything.

    Attributes:
        columns: The name of each place along a row's last axis.
        parts: The names of arrays of unknown widths that were joined to make a row.
        categories: What the codes 0, 1, 2, ... stand for.
        units: As the file spells them.
        axes: The name of each axis of a frame.
        directions: For each of those, + if its coordinates rise and - if they fall.
        coordinates: The levels, labels and points of a frame, and those that a slice has picked.
        selection: The slice that the field's path ends in.
        time_step: The members of the `TimeStep` between the frames of a window.
        attributes: What describes the field in an output, as JSON: the attributes of each of its
            coordinates by name, and its own under the empty name. Those of its grid mappings are
            under `PROJECTIONS`, by name. Only its standard name is compared.
    """

    columns: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    units: str = ""
    axes: tuple[str, ...] = ()
    directions: tuple[str, ...] = ()
    coordinates: tuple[KnownCoordinate, ...] = ()
    selection: str = ""
    time_step: tuple[Any, ...] = ()
    attributes: str = ""


UNKNOWN = FieldMetadata()


def as_plain_values(metadata: FieldMetadata) -> dict[str, Any]:
    """Return the known parts of the metadata in the form of a model's file."""
    parts = metadata._asdict() | {"coordinates": [one._asdict() for one in metadata.coordinates]}
    return {k: part if isinstance(part, str) else list(part) for k, part in parts.items() if part}


def metadata_from(stored: Mapping[str, Any]) -> FieldMetadata:
    """Return the metadata that `as_plain_values` has stored."""
    known = {key: stored[key] for key in FieldMetadata._fields if key in stored}
    parts: dict[str, Any] = {
        key: value if isinstance(value, str) else tuple(value) for key, value in known.items()
    }
    coordinates = (
        KnownCoordinate(**one | {"axes": tuple(one["axes"])})
        for one in stored.get("coordinates", ())
    )
    return FieldMetadata(**parts)._replace(coordinates=tuple(coordinates))
