"""A trained model as tensors and plain values: `model.pt`, and the model in a checkpoint."""

from pathlib import Path

import torch

from hpctrain._torch_compat import uncompiled_name
from hpctrain.errors import InputError
from hpctrain.log import logger
from hpctrain.models.base import fixed_output_shapes
from hpctrain.models.scaled import Scale, ScaledModel, State
from hpctrain.runs import checkpoints, saving
from hpctrain.runs.folder import DamagedJson, RunFolder, read_json
from hpctrain.settings.schema import Settings

FORMAT = 1


def describe(scaled: ScaledModel, settings: Settings) -> State:
    """The weights have the names of the plain model, also if it is compiled."""
    model = scaled.model
    return {
        "format": FORMAT,
        "settings": settings.model_dump(),
        "columns": [tuple(column) for column in scaled.columns],
        "output_shapes": fixed_output_shapes(model),
        "weights": {
            uncompiled_name(name): _on_cpu(value) for name, value in model.state_dict().items()
        },
        "input_scales": [_of_scale(scale) for scale in scaled.input_scales],
        "target_scales": [_of_scale(scale) for scale in scaled.target_scales],
    }


def read_model(run: str | Path, quiet: bool = False) -> State:
    """The model of a finished run, or else that of its newest checkpoint."""
    folder = RunFolder(run)
    if folder.path.is_file():
        raise InputError(f"{run} is a file. Give the run's folder, which holds config.yaml.")
    try:
        unfinished = read_json(folder.summary).get("status", "finished") != "finished"
    except DamagedJson:
        unfinished = False
    if unfinished or not folder.model.exists():
        if found := checkpoints.Checkpoints(folder.checkpoints).newest():
            path, content = found
            if not quiet:
                logger.warning(
                    f"{run} has no finished model, so the weights are those of {path.name}."
                )
            return saving.decode(content, path, checkpoints.FORMAT)["model"]
        if not folder.model.exists():
            raise InputError(f"{run} holds no model.pt and no checkpoint. Give the out of a fit.")
    return saving.decode(saving.read_checked(folder.model), folder.model, FORMAT)


def _of_scale(scale: Scale | None) -> dict[str, torch.Tensor] | None:
    return {name: values.cpu() for name, values in scale.named_buffers()} if scale else None


def _on_cpu(value: object) -> object:
    return value.cpu() if isinstance(value, torch.Tensor) else value
