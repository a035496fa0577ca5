"""The stepping of a forecast: the model's outputs become its next inputs, again and again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from hpctrain.base.errors import InputError, listing
from hpctrain.grids.error_by_lead import BY_LEAD_METRICS
from hpctrain.grids.layout import Layout
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.weights import per_row, spread
from hpctrain.models.named_outputs import like
from hpctrain.models.scaled import Value, Values, as_tuple
from hpctrain.settings.definitions import Settings
from hpctrain.settings.field_names import fed_inputs
from hpctrain.tasks.forward import Forward
from hpctrain.tasks.stepping import Application, BatchOrigin, Stepping

# Takes the frame of a window at which an application starts, and gives the forcings for that
# application by their position among the inputs.
Forcings = Callable[[int], Mapping[int, Tensor]]


@dataclass
class Rollout(Stepping):
    """Moves a window on by the frames that the model has predicted.

    Attributes:
        frames_in, frames_out: The numbers of frames that one application takes and gives.
        fed: For each input that is a target too, the position of that target.
        forced: The forcings, which are inputs that the data holds for every frame. Inputs that are
            neither fed nor forced are constants.
    """

    frames_in: int
    frames_out: int
    fed: Mapping[int, int]
    forced: Sequence[int]
    applications: int = 1
    longer_by: float = 1.0

    metrics = BY_LEAD_METRICS

    @classmethod
    def of(cls, settings: Settings) -> Self:
        frames_in, frames_out = settings.window
        fed = fed_inputs(settings)
        forced = [
            index
            for index, name in enumerate(settings.inputs)
            if index not in fed and name not in settings.constants
        ]
        longer_by = (settings.valid_rollout or settings.rollout) / settings.rollout
        return cls(frames_in, frames_out, fed, forced, settings.rollout, longer_by)

    def held(self, batch: MicroBatch) -> int:
        return max(1, int(batch.targets[0].shape[1]) // self.frames_out)

    def cut(self, batch: MicroBatch, count: int) -> MicroBatch:
        if (held := self.held(batch)) <= count:
            return batch

        def of_targets(members: Values) -> Values:
            has_frames = (held * self.frames_out,)
            return tuple(
                one[:, : count * self.frames_out]
                if one is not None and one.shape[1:2] == has_frames
                else one
                for one in members
            )

        return batch._replace(
            inputs=self._first_frames(batch.inputs, self._forced_frames(count)),
            targets=of_targets(batch.targets),
            weights=of_targets(batch.weights),
        )

    def first_inputs(self, inputs: Values) -> Values:
        return self._first_frames(inputs, self.frames_in)

    def apply(
        self, forward: Forward, inputs: Values, count: int, keeps_graph: bool = True
    ) -> Iterator[Application]:
        if count == 1:
            return super().apply(forward, inputs, 1)
        return self._roll(forward, inputs, self._forcings_in(inputs), count, keeps_graph)

    def predict(self, forward: Forward, batch: MicroBatch, origin: BatchOrigin) -> Iterator[Value]:
        if self.applications == 1:
            return super().predict(forward, batch, origin)
        return self._while_forced(forward, batch.inputs, self._forcings_to_predict(batch, origin))

    def by_application(self, change: Callable[[Values], Values], members: Values) -> Values:
        """A scale has the shape of just one application's frames."""
        if members[0].ndim < 2 or members[0].shape[1] <= self.frames_out:
            return change(members)
        folded = tuple(values.unflatten(1, (-1, self.frames_out)) for values in members)
        return tuple(values.flatten(1, 2) for values in change(folded))

    def last_inputs(self, inputs: Values) -> Mapping[int, Tensor]:
        return {target: inputs[index][:, -1:] for index, target in self.fed.items()}

    def _roll(
        self, forward: Forward, inputs: Values, forcings: Forcings, count: int, keeps_graph: bool
    ) -> Iterator[Application]:
        now, scaled = list(inputs), forward.scaled
        for number in range(count):
            for index, values in forcings(number * self.frames_out).items():
                now[index] = values
            output = forward(tuple(now))
            self._require_feedable(as_tuple(output), now)
            if not keeps_graph:  # It would grow with every application.
                output = _each_tensor(Tensor.detach, output)
            application = Application(scaled, output, tuple(now))
            yield application
            if number + 1 < count:
                fields = as_tuple(application.original())
                for index, target in self._fed_among(now):
                    now[index] = _advanced(now[index], fields[target], scaled.leaves_gaps)

    def _while_forced(
        self, forward: Forward, inputs: Values, forcings: Forcings
    ) -> Iterator[Value]:
        """Yield the outputs of a rollout, missing in each row once a forcing has an empty frame."""
        layout, lost = forward.scaled.layout, None

        def checked(at: int) -> Mapping[int, Tensor]:
            nonlocal lost
            given = forcings(at)
            if given and isinstance(layout, Layout):
                now = tuple(given.get(index, values) for index, values in enumerate(inputs))
                lacking = layout.lacking_rows(now)
                lost = lacking if lost is None else lost | lacking
            return given

        def without_lost(values: Tensor) -> Tensor:
            if lost is None or not (lost.any() and values.ndim and values.is_floating_point()):
                return values
            return values.masked_fill(spread(lost, values.shape), torch.nan)

        for one in self._roll(forward, inputs, checked, self.applications, keeps_graph=False):
            yield _each_tensor(without_lost, one.original())

    def _fed_among(self, inputs: Sequence[Value]) -> list[tuple[int, int]]:
        """An objective may keep the last inputs to itself."""
        return [(index, target) for index, target in self.fed.items() if index < len(inputs)]

    def _forced_frames(self, count: int) -> int:
        return self.frames_in + (count - 1) * self.frames_out

    def _first_frames(self, inputs: Values, frames: int) -> Values:
        """Cut the forcings, and leave those alone that are short enough, as the same objects."""
        return tuple(
            one[:, :frames] if index in self.forced and one.shape[1] > frames else one
            for index, one in enumerate(inputs)
        )

    def _forcings_in(self, inputs: Values) -> Forcings:
        """Take the forcings from inputs that hold the frames of all applications."""
        forced = [index for index in self.forced if index < len(inputs)]
        return lambda at: {n: inputs[n][:, at : at + self.frames_in] for n in forced}

    def _forcings_to_predict(self, batch: MicroBatch, origin: BatchOrigin) -> Forcings:
        """Read the forcings from files as the forecast goes. Other data must hold all frames."""
        loader, batching = origin.loader, origin.loader.batching
        names = {n: name for n, name in enumerate(batching.roles.inputs) if n in self.forced}
        needed = self._forced_frames(self.applications)

        def read(at: int) -> dict[int, Tensor]:
            frames = {
                name: (loader.schema.inputs[index].frames or range(0))[at : at + self.frames_in]
                for index, name in names.items()
            }
            if any(len(some) < self.frames_in for some in frames.values()):
                raise InputError(f"For this rollout, {listing(frames)} must have {needed} steps.")
            arrays = loader.read_frames(origin.rows, frames)
            raw = batch._replace(inputs=tuple(arrays.get(name) for name in batching.roles.inputs))
            inputs = batching.conversion.tensors(raw).inputs
            return {index: inputs[index].to(batching.device) for index in names}

        if names and loader.reads_files:
            return read
        for index, name in names.items():
            if batch.inputs[index].shape[1:2] != (needed,):
                raise InputError(
                    f"For this rollout, each row of {name!r} must hold {needed} steps."
                )
        return self._forcings_in(batch.inputs)

    def _require_feedable(self, outputs: Values, inputs: Sequence[Tensor]) -> None:
        for index, target in self._fed_among(inputs):
            wanted = (len(inputs[index]), self.frames_out, *inputs[index].shape[2:])
            found = getattr(outputs[target], "shape", ()) if target < len(outputs) else ()
            if found != wanted:
                raise InputError(
                    f"To be fed back, the model's output {target + 1} must have the shape "
                    f"{per_row(wanted)}, and it has {per_row(found)}."
                )


def _each_tensor(change: Callable[[Tensor], Tensor], output: Value) -> Value:
    return like(output, [change(v) if isinstance(v, Tensor) else v for v in as_tuple(output)])


def _advanced(frames: Tensor, following: Tensor, keeps_gaps: bool) -> Tensor:
    """Move a window on by the predicted frames.

    With `keeps_gaps`, points that were missing in all frames, such as land in an ocean model, stay
    missing. No loss has shaped the model's output there.
    """
    if frames.is_floating_point():
        following = following.to(frames.dtype)
    if keeps_gaps:
        following = following.masked_fill(frames.isnan().all(1, keepdim=True), torch.nan)
    return torch.cat([frames.to(following.dtype), following], 1)[:, -frames.shape[1] :]
