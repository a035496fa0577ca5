"""From the data settings to the reader's fields."""

from hpctrain.data import Field, ShardedDataset
from hpctrain.data.fields import lengths_name
from hpctrain.data.paths import Paths
from hpctrain.data.sharing import Communicator
from hpctrain.errors import InputError, near_choices
from hpctrain.settings.schema import Settings
from hpctrain.train.parts import Layout


def layout_of(settings: Settings, with_targets: bool = True) -> Layout:
    if not with_targets:
        return Layout(tuple(settings.inputs))
    # With a window, one field may be both the input and the target.
    repeated = set(settings.inputs) if settings.window else set()
    targets = (f"{name} (next)" if name in repeated else name for name in settings.targets)
    return Layout(tuple(settings.inputs), tuple(targets), tuple(settings.weights))


def open_shards(
    paths: Paths, settings: Settings, layout: Layout, comm: Communicator, *extra: str
) -> ShardedDataset:
    steps_in, steps_out = settings.window or (0, 0)
    now, following = range(steps_in), range(steps_in, steps_in + steps_out)
    wanted = [
        *((name, name, now) for name in (*layout.inputs, *extra)),
        *((n, path, following) for n, path in zip(layout.targets, settings.targets, strict=False)),
        *((name, name, following) for name in layout.weights),
    ]
    lengths = {lengths_name(name) for name, _, _ in wanted}  # they come with their field
    fields = {n: _field(path, steps, settings) for n, path, steps in wanted if n not in lengths}
    return ShardedDataset(
        paths, fields, comm, memory_budget=settings.memory_budget, lanes=settings.lanes
    )


def fitted_layout(layout: Layout, data: ShardedDataset) -> Layout:
    """The layout, checked. Two fields under other names than the defaults are input and target."""
    names = list(data.shapes)
    if layout.inputs == ("x",) and "x" not in names and len(names) <= 2:
        if layout.targets == ("y",) and len(names) == 2:
            layout = Layout((names[0],), (names[1],), layout.weights)
        elif not layout.targets:
            layout = Layout((names[0],))
    for name in (*layout.inputs, *layout.targets, *layout.weights):
        if name not in names:
            raise InputError(f"The data has no field {name!r}. {near_choices(name, names)}")
        if data.dtypes[name].kind not in "fiubc":
            raise InputError(f"The field {name!r} holds text, and a model takes numbers.")
    return layout


def _field(path: str, steps: range, settings: Settings) -> Field:
    constant = path in settings.constants
    return Field(
        path,
        row_axis=settings.row_axis,
        trajectory_axis=settings.trajectory_axis,
        steps=None if constant else steps or None,
        constant=constant,
        pad=path in settings.pad,
        lengths=settings.lengths.get(path),
        decode=settings.decode,
    )
