"""Builds layouts from the settings and the data's schema."""

from collections.abc import Callable, Sequence

from hpctrain.base.errors import InputError
from hpctrain.data.grids import FrameShape, grids_of
from hpctrain.grids.alignment import oriented
from hpctrain.grids.layout import Layout
from hpctrain.grids.placement import Placement
from hpctrain.loaders.micro_batch import NEXT
from hpctrain.loaders.schema import Schema
from hpctrain.models.builtins import BUILTINS
from hpctrain.settings.definitions import Settings
from hpctrain.settings.field_names import fed_inputs
from hpctrain.tasks.losses import Loss


def layout_for(settings: Settings, loss: Loss, describe: Callable[[], Schema]) -> Layout:
    """Return the layout of a new model, still without the means that take a pass over the data."""
    if loss.kind == "classes" or (settings.residual and loss.classifies):
        raise InputError(
            "grid_axes and residual are for fields of values, and the loss is for classes."
        )
    bases = []
    if settings.residual:
        input_of = {target: index for index, target in fed_inputs(settings).items()}
        bases = [input_of.get(target) for target in range(len(settings.targets))]
    if not settings.grid_axes:
        return Layout(bases=bases)
    schema = describe()
    placed, inputs = _placements(schema, settings.grid_axes), len(schema.inputs)
    placed, turned = oriented(placed, [field.metadata for field in schema.fields])
    is_pointwise = settings.model in BUILTINS
    layout = Layout(placed[:inputs], placed[inputs:], bases, is_pointwise, turned=turned)
    if is_pointwise and (apart := next((one for one in placed if one.grid_number), None)):
        raise InputError(
            f"With these grid_axes, {apart.name!r} has the grid {layout.grids[apart.grid_number]} "
            f"and {placed[-1].name!r} has {layout.grids[0]}. The {settings.model} takes each point "
            "alone, and so needs one grid. Give a --model that maps one grid to the other, or cut "
            "the fields to one size with slices."
        )
    return layout


def _placements(schema: Schema, grid_axes: Sequence[int]) -> list[Placement]:
    """Find where each input, and then each target, lies on its grid."""
    if not all(field.is_real for field in schema.fields):
        raise InputError("grid_axes takes arrays of real numbers. Slice complex ones in a model.")
    # Data that is given in Python is named by its place, as in "input 1".
    names = [place if f.path is None else f.name for place, f in schema.by_place().items()]
    fields = list(zip(names, schema.fields, strict=True))
    frames = {name: FrameShape(f.frame_shape, f.metadata.axes, f.is_constant) for name, f in fields}
    grids = grids_of(frames, grid_axes, names[len(schema.inputs) :])
    on_grid = {name: (axes, n) for n, grid in enumerate(grids) for name, axes in grid.axes.items()}
    return [
        Placement(name.removesuffix(NEXT), len(f.frames or ()), f.frame_shape, *on_grid[name])
        for name, f in fields
    ]
