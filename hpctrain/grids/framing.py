"""Makes rows of fields on a grid: windows over time, and patches of the grid."""

from collections.abc import Callable, Sequence

from hpctrain.base.collectives import Communicator, run_on_root
from hpctrain.base.errors import InputError
from hpctrain.data import ShardedDataset
from hpctrain.data.forecasting import croppable, frame_shape_of, other_grid, with_longer_windows
from hpctrain.data.grids import Crop, grids_of
from hpctrain.grids.alignment import require_aligned
from hpctrain.grids.leaks import require_unseen_future
from hpctrain.loaders.framing import Framing
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import NEXT, FieldRoles
from hpctrain.settings.checking import most_applications
from hpctrain.settings.definitions import Settings
from hpctrain.settings.field_names import fed_inputs


class GridFraming(Framing):
    """The rows that the settings `window`, `grid_axes` and `crop` ask for.

    Args:
        settings: The run's settings.
        applications: How many applications of the model a window has frames for.
    """

    def __init__(self, settings: Settings, applications: int) -> None:
        self._settings, self._applications = settings, applications
        self.has_free_sizes = bool(settings.grid_axes)

    def roles(
        self, inputs: Sequence[str], targets: Sequence[str], weights: Sequence[str]
    ) -> FieldRoles:
        if self._settings.window:  # An input's later frames may then be a target, or weights.
            targets = [name + NEXT if name in inputs else name for name in targets]
            changing = set(inputs) - set(self._settings.constants)
            weights = [name + NEXT if name in changing else name for name in weights]
        return super().roles(inputs, targets, weights)

    def frames(self, roles: FieldRoles, *extra: str) -> dict[str, range | None]:
        settings = self._settings
        frames_in, frames_out = settings.window or (0, 0)
        count = frames_in + self._applications * frames_out
        window = range(0, count * settings.dilation, settings.dilation)
        initial, following = window[:frames_in], window[frames_in:]
        # An input that the model does not predict is read for every application.
        forcing = window[: count - frames_out]
        fed = {settings.inputs[index] for index in fed_inputs(settings)}
        found = {name: initial if name in fed else forcing for name in roles.inputs}
        found |= {name: initial for name in extra if name not in found}
        found |= dict.fromkeys((*roles.targets, *roles.weights), following)
        constants = {name + end for name in settings.constants for end in ("", NEXT)}
        return {name: None if name in constants else some or None for name, some in found.items()}

    def open(self, open_files: Callable[[], ShardedDataset]) -> ShardedDataset:
        data = open_files()
        if self._settings.grid_axes and self._settings.window and (contrast := other_grid(data)):
            raise InputError(f"{contrast} With grid_axes, the files must share one grid.")
        if self._settings.grid_axes:
            require_aligned(data, self._settings.grid_axes)
        return data

    def require_usable(self, data: ShardedDataset, comm: Communicator) -> None:
        if most_applications(self._settings) > 1:
            run_on_root(comm, lambda: require_unseen_future(data, self._settings))

    def for_validation(self) -> "GridFraming":
        return GridFraming(self._settings, self._settings.valid_rollout or self._settings.rollout)

    def training_rows(self, data: ShardedDataset, comm: Communicator) -> ShardedDataset:
        return croppable(data, comm) if self._settings.crop else data

    def validation_rows(self, data: ShardedDataset, roles: FieldRoles) -> ShardedDataset | None:
        validation = self.for_validation()
        if validation._applications == self._applications:
            return None
        return with_longer_windows(data, validation.frames(roles))

    def crop(self, data: ShardedDataset, roles: FieldRoles) -> Crop | None:
        if not (sides := self._settings.crop):
            return None
        frames = {name: frame_shape_of(data, name) for name in data.shapes}
        grid, *others = grids_of(frames, self._settings.grid_axes, roles.targets)
        if others:
            raise InputError(
                f"crop takes one patch of all fields, but they lie on grids of {list(grid.shape)} "
                f"and {list(others[0].shape)}. Remove crop, or cut them to one size with slices."
            )
        size = tuple(sides * (len(grid.shape) // len(sides)))  # One side stands for all.
        if any(part > side for part, side in zip(size, grid.shape, strict=True)):
            raise InputError(
                f"crop is {list(size)}, which is larger than the grid, {list(grid.shape)}."
            )
        return Crop(grid, size)

    def one_application(self, loader: Loader) -> Loader:
        settings = self._settings
        if not settings.window or max(settings.rollout, settings.valid_rollout or 1) == 1:
            return loader
        frames_in, frames_out = settings.window
        return loader.with_first_frames(frames_in, frames_out)
