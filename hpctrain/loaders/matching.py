"""Holds a schema to the metadata of the data that a model knows."""

from collections.abc import Sequence
from typing import Any

from hpctrain.data.sources.axes import key_of
from hpctrain.data.sources.field_metadata import as_plain_values, metadata_from
from hpctrain.data.sources.matching import Agreement, as_space, transferable
from hpctrain.loaders.schema import FieldSchema, Schema, StoredMetadata


def column_orders(schema: Schema, known: StoredMetadata, origin: str) -> dict[str, tuple[int, ...]]:
    """Return the columns to pick for each place whose order is not the known one, or refuse.

    `origin` says where `known` comes from, as in "the training data".
    """
    orders = {}
    for place, field in schema.by_place().items():
        agreement = Agreement(metadata_from(known.get(place, {})), origin)
        if order := agreement.match(field.metadata, _label(place, field)).columns:
            orders[place] = order
    return orders


def still_true(
    schema: Schema, known: StoredMetadata, origin: str, keeps_slices: bool
) -> dict[str, dict[str, Any]]:
    """Return the parts of `known` that hold for a model that goes on to learn this data.

    With `keeps_slices`, a slice that is spelt as before still stands for the values that it took.
    """
    kept = {}
    for place, field in schema.by_place().items():
        ours, theirs = metadata_from(known.get(place, {})), field.metadata
        if keeps_slices and ours.selection and ours.selection == theirs.selection:
            theirs = theirs._replace(coordinates=())
        if any(ours := transferable(ours, theirs, _label(place, field), origin)):
            kept[place] = as_plain_values(ours)
    return kept


def with_space_axes(known: StoredMetadata, numbers: Sequence[int]) -> dict[str, dict[str, Any]]:
    """Return the metadata with these axes of the targets free to differ, in all fields."""
    fields = {place: metadata_from(stored) for place, stored in known.items()}
    names = {
        key_of(field.axes[number])
        for place, field in fields.items()
        for number in numbers
        if place.startswith("target") and -len(field.axes) <= number < len(field.axes)
    }
    freed = {}
    for place, field in fields.items():
        axes = {axis for axis, name in enumerate(field.axes) if key_of(name) in names}
        freed[place] = as_plain_values(
            field._replace(coordinates=as_space(field.coordinates, axes))
        )
    return freed


def with_fixed_points(known: StoredMetadata, schema: Schema) -> dict[str, dict[str, Any]]:
    """Return the metadata for a model with weights for each point, which takes no other region."""
    fields, fixed = schema.by_place(), {}
    for place, stored in known.items():
        metadata = metadata_from(stored)
        if not (fields[place].is_padded or fields[place].is_ragged):
            points = (one._replace(is_space=False) for one in metadata.coordinates)
            metadata = metadata._replace(coordinates=tuple(points))
        fixed[place] = as_plain_values(metadata)
    return fixed


def _label(place: str, field: FieldSchema) -> str:
    return f"The data frame of {place}" if field.path is None else repr(field.path)
