"""Checks the shapes of data, since scaling would silently broadcast rows of another shape."""

from collections.abc import Sequence
from itertools import zip_longest

from hpctrain.base.errors import InputError
from hpctrain.base.shapes import first_misfit, row_shapes
from hpctrain.distributed.group import Group
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.schema import FieldSchema, Schema
from hpctrain.models.base import Shape, fixed_output_shapes, traits_of
from hpctrain.models.scaled import ScaledModel, Values
from hpctrain.tasks.losses import Loss


def require_fitting_inputs(scaled: ScaledModel, inputs: Values) -> None:
    """Refuse a batch of inputs whose shapes differ from those that the model was built for."""
    if scaled.packs_fields and scaled.layout:
        scaled.layout.require_inputs(inputs)
    elif scaled.columns and traits_of(scaled.model).has_fixed_shapes:
        _require_shapes("takes", [column.shape for column in scaled.columns], inputs)
    elif scaled.scales:
        taken = scaled.input_scales[: len(scaled.columns) or None]  # an objective may pass fewer
        _require_shapes("takes", [s.mean.shape if s else None for s in taken], inputs)


def require_fitting_rows(scaled: ScaledModel, loss: Loss, loader: Loader, group: Group) -> None:
    """Refuse data whose inputs or targets do not fit the model. Collective."""
    outputs = fixed_output_shapes(scaled.model)

    def check() -> None:
        if not (loader.rows and loader.schema.inputs):
            return
        targets = tuple(field.empty_batch() for field in loader.schema.targets)
        require_fitting_inputs(scaled, tuple(field.empty_batch() for field in loader.schema.inputs))
        if scaled.packs_fields and scaled.layout:
            scaled.layout.require_targets(targets)
        elif any(scales := scaled.target_scales):
            _require_shapes("gives", [s.mean.shape if s else None for s in scales], targets)
        elif outputs and loss.kind == "regression":
            _require_shapes("gives", outputs, targets)

    if outputs or not scaled.is_plain:
        group.run_on_all(check)


def require_same_shapes(train: Schema, valid: Schema) -> None:
    """Refuse validation data in which a field has another shape than in the training data."""
    trained = {field.name: field.shape for field in _with_weights(train)}
    fields = _with_weights(valid)
    if misfit := first_misfit([trained.get(f.name) for f in fields], [f.shape for f in fields]):
        raise InputError(
            f"A row of {fields[misfit.position].name!r} has shape {misfit.expected} in the "
            f"training data and {misfit.found} in the validation data. They must agree."
        )


def _with_weights(schema: Schema) -> list[FieldSchema]:
    return [*schema.fields, *filter(None, schema.weights)]


def _require_shapes(verb: str, shapes: Sequence[Shape | None], members: Values) -> None:
    """Refuse members that differ from `shapes` in number or shape. None allows any shape."""
    found = row_shapes(members)
    if len(found) != len(shapes) or first_misfit(shapes, found):
        pairs = zip_longest(shapes, found[: len(shapes)])
        wanted = [actual if shape is None else list(shape) for shape, actual in pairs]
        raise InputError(f"The model {verb} rows of shape {wanted}, and the data has {found}.")
