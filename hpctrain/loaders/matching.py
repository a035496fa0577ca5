"""Compares the metadata in a schema with the metadata of the data that a model knows."""

from typing import NamedTuple

from hpctrain.base.errors import InputError
from hpctrain.data.sources.field_metadata import Agreement
from hpctrain.loaders.schema import Schema, StoredMetadata, metadata_from


class FieldMatch(NamedTuple):
    """The result of comparing one field with what is known of its place.

    Attributes:
        order: The columns to pick so that they come in the known order, if they do not already.
        contrast: A sentence on a difference that no reordering removes.
        doubt: A warning of a difference that may lie only in the naming.
        refusal: The error for a difference that makes the field unusable in that place.
    """

    order: tuple[int, ...] | None
    contrast: str | None
    doubt: str | None
    refusal: InputError | None


def match_fields(schema: Schema, known: StoredMetadata, origin: str) -> dict[str, FieldMatch]:
    """Compare each input and target with `known`, and return the results by place.

    `origin` says where `known` comes from, as in "the training data".
    """
    matches = {}
    for place, field in schema.by_place().items():
        if place not in known:
            continue
        agreement = Agreement(metadata_from(known[place]), origin)
        label = f"The data frame of {place}" if field.path is None else repr(field.path)
        order, refusal = None, None
        try:
            order = agreement.match(field.metadata, label)
        except InputError as error:
            refusal = error
        matches[place] = FieldMatch(order, agreement.contrast, agreement.doubt, refusal)
    return matches
