"""The description of a loader's data, which has the same form for files, arrays and Datasets."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from hpctrain.data.sources.field_metadata import UNKNOWN, FieldMetadata, as_plain_values

VARIES = -1  # The length of a ragged field's rows.

# The metadata of fields as plain values, by their place, as in "input 1". A model file keeps it.
StoredMetadata = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class FieldSchema:
    """The description of one input, target or weight.

    Attributes:
        name: The field's name in the settings, or its place where the data has more or fewer
            members than the settings name.
        shape: The shape of one row. It starts with the number of frames if the row is a window,
            and with `VARIES` if the field is ragged. It is empty for a member that is no array.
        dtype: The type of the tensor in a micro-batch, or None for a member that is no tensor,
            such as a graph.
        metadata: The columns, units, axes, coordinates and time step that the data states. Empty
            parts are unknown.
        frames: The frames of a window that a row holds, or None if rows are not windows.
        is_constant: Whether one stored value is repeated for many rows.
        is_padded: Whether the rows are padded to one length, and their true lengths are known.
        path: The field's path inside its files, or None for data that is given in Python.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None
    metadata: FieldMetadata = UNKNOWN
    frames: range | None = None
    is_constant: bool = False
    is_padded: bool = False
    path: str | None = None

    @property
    def is_ragged(self) -> bool:
        """Whether the rows differ in length, and lie end to end in a micro-batch."""
        return self.shape[:1] == (VARIES,)

    @property
    def is_real(self) -> bool:
        """Whether the field is a tensor that holds no complex numbers."""
        return self.dtype is not None and not self.dtype.is_complex

    @property
    def is_float(self) -> bool:
        """Whether the field is a tensor of real floating-point numbers."""
        return self.dtype is not None and self.dtype.is_floating_point

    @property
    def entry_shape(self) -> tuple[int, ...]:
        """The shape of a micro-batch's tensor without its first axis: a row, or one element."""
        return self.shape[1:] if self.is_ragged else self.shape

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The shape of one frame of a window, or of the whole row if that is no window."""
        return self.entry_shape if self.frames is None else self.shape[1:]

    def empty_batch(self) -> torch.Tensor:
        """Return a tensor of no rows with this field's shape and type."""
        return torch.empty((0, *self.entry_shape), dtype=self.dtype)


@dataclass(frozen=True)
class Schema:
    """The description of a loader's rows, before any transform or crop.

    Every loader keeps this contract:

    - `inputs` and `targets` match the members of each micro-batch of `Loader.sample` in number,
      order and type, and in shape unless the user's code makes batches of different shapes.
    - `weights` has one entry for each target: the weights as the data holds them, or None.
    - The schema does not depend on the rank, the batch size or the order of the rows.
    - Files and arrays are described without reading a row. Data that the user's code makes is
      described from its first row, and has no fields if it has no rows.
    """

    inputs: tuple[FieldSchema, ...] = ()
    targets: tuple[FieldSchema, ...] = ()
    weights: tuple[FieldSchema | None, ...] = ()

    @property
    def fields(self) -> tuple[FieldSchema, ...]:
        """The inputs, and then the targets."""
        return (*self.inputs, *self.targets)

    def by_place(self) -> dict[str, FieldSchema]:
        """Return the inputs and targets under the names by which a model knows them."""
        roles = {"input": self.inputs, "target": self.targets}
        return {
            place_of(role, index): field
            for role, fields in roles.items()
            for index, field in enumerate(fields)
        }

    def stored_metadata(self) -> dict[str, dict[str, Any]]:
        """Return the known metadata of each input and target, in the form of a model file."""
        return {
            place: as_plain_values(field.metadata)
            for place, field in self.by_place().items()
            if any(field.metadata)
        }


def place_of(role: str, index: int) -> str:
    """Return a name such as "input 1", which stays true when other data names the field anew."""
    return f"{role} {index + 1}"
