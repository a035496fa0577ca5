"""The stepping of a forecast: the model's outputs become its next inputs, again and again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from hpctrain.base.errors import InputError, listing
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.weights import per_row
from hpctrain.models.scaled import Values, as_tuple
from hpctrain.settings.definitions import Settings
from hpctrain.settings.field_names import fed_inputs
from hpctrain.tasks.forward import Forward
from hpctrain.tasks.task import BatchOrigin

# Takes the frame of a window at which an application starts, and gives the forcings for that
# application by their position among the inputs.
Forcings = Callable[[int], Mapping[int, Tensor]]


class Stepping(NamedTuple):
    """How one application of the model leads to the next.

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

    @classmethod
    def of(cls, settings: Settings) -> Self:
        frames_in, frames_out = settings.window or (0, 0)
        fed = fed_inputs(settings)
        forced = [
            index
            for index, name in enumerate(settings.inputs)
            if index not in fed and name not in settings.constants
        ]
        return cls(frames_in, frames_out, fed, forced)

    def roll(
        self, forward: Forward, inputs: Values, forcings: Forcings, count: int
    ) -> Iterator[Values]:
        """Apply the model `count` times, and yield each application's outputs in scaled units."""
        now, scaled = list(inputs), forward.scaled
        for number in range(count):
            for index, values in forcings(number * self.frames_out).items():
                now[index] = values
            outputs = as_tuple(forward(tuple(now)))
            self._require_feedable(outputs, now)
            if not scaled.model.training:  # The graph would grow with every application.
                outputs = tuple(output.detach() for output in outputs)
            yield outputs
            if number + 1 < count:
                fields = scaled.unscale(outputs)
                for index, target in self.fed.items():
                    now[index] = _advanced(now[index], fields[target], scaled.leaves_gaps)

    def first_inputs(self, inputs: Values) -> Values:
        """Return the inputs of the first application, with the forcings cut to its frames."""
        first = self.forcings_in(inputs)(0)
        return tuple(first.get(index, values) for index, values in enumerate(inputs))

    def forcings_in(self, inputs: Values) -> Forcings:
        """Take the forcings from inputs that hold the frames of all applications."""
        return lambda at: {n: inputs[n][:, at : at + self.frames_in] for n in self.forced}

    def forcings_to_predict(self, batch: MicroBatch, origin: BatchOrigin, count: int) -> Forcings:
        """Read the forcings from files as the forecast goes. Other data must hold all frames."""
        loader, batching = origin.loader, origin.loader.batching
        names = {index: batching.roles.inputs[index] for index in self.forced}
        needed = self.frames_in + (count - 1) * self.frames_out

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
        return self.forcings_in(batch.inputs)

    def _require_feedable(self, outputs: Values, inputs: Sequence[Tensor]) -> None:
        for index, target in self.fed.items():
            wanted = (len(inputs[index]), self.frames_out, *inputs[index].shape[2:])
            found = getattr(outputs[target], "shape", ()) if target < len(outputs) else ()
            if found != wanted:
                raise InputError(
                    f"To be fed back, the model's output {target + 1} must have the shape "
                    f"{per_row(wanted)}, and it has {per_row(found)}."
                )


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
