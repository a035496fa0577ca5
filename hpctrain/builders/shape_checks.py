"""Whether data fits a trained model. Scaling would silently broadcast rows of another shape."""

from collections.abc import Sequence
from itertools import zip_longest

from hpctrain.base.errors import InputError
from hpctrain.distributed.group import Group
from hpctrain.loaders.loader import Loader
from hpctrain.models.base import Shape, fixed_output_shapes, traits_of
from hpctrain.models.scaled import ScaledModel, Values
from hpctrain.tasks.losses import Loss


def require_fitting_inputs(scaled: ScaledModel, inputs: Values) -> None:
    if scaled.packs_fields and scaled.layout:
        scaled.layout.require_inputs(inputs)
    elif scaled.columns and traits_of(scaled.model).has_fixed_shapes:
        _require_shapes("takes", [column.shape for column in scaled.columns], inputs)
    elif scaled.scales:
        taken = scaled.input_scales[: len(scaled.columns) or None]  # an objective may pass fewer
        _require_shapes("takes", [s.mean.shape if s else None for s in taken], inputs)


def require_fitting_rows(scaled: ScaledModel, loss: Loss, loader: Loader, group: Group) -> None:
    """Looks at the first row. Collective."""
    outputs = fixed_output_shapes(scaled.model)

    def check() -> None:
        if not (row := next(loader.sample(1), None)):
            return
        require_fitting_inputs(scaled, row.inputs)
        if scaled.packs_fields and scaled.layout:
            scaled.layout.require_targets(row.targets)
        elif any(scales := scaled.target_scales):
            _require_shapes("gives", [s.mean.shape if s else None for s in scales], row.targets)
        elif outputs and loss.kind == "regression":
            _require_shapes("gives", outputs, row.targets)

    if outputs or not scaled.is_plain:
        group.run_on_all(check)


def _require_shapes(verb: str, shapes: Sequence[Shape | None], members: Values) -> None:
    """A shape of None allows any."""
    found = [list(getattr(values, "shape", ())[1:]) for values in members]
    pairs = zip_longest(shapes, found[: len(shapes)])
    wanted = [theirs if ours is None else list(ours) for ours, theirs in pairs]
    if found != wanted:
        raise InputError(f"The model {verb} rows of shape {wanted}, and the data has {found}.")
