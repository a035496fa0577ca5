"""A trained network as tensors and plain values: `model.pt`, and the model in a checkpoint."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from hpctrain.builders.models import convert, own_model
from hpctrain.errors import InputError, listing
from hpctrain.log import logger
from hpctrain.models.mlp import MLP
from hpctrain.models.scaled import InputSpec, Scale, ScaledModel
from hpctrain.runs import checkpoints, saving
from hpctrain.runs.folder import DamagedJson, RunFolder, read_json
from hpctrain.settings.run_spec import RunSpec
from hpctrain.settings.schema import Settings

FORMAT = 1


def describe(network: ScaledModel, settings: Settings) -> dict[str, Any]:
    model = network.model
    return {
        "format": FORMAT,
        "settings": settings.model_dump(),
        "columns": [tuple(column) for column in network.columns],
        "output_shapes": model.output_shapes if isinstance(model, MLP) else None,
        "weights": {_stored(name): _on_cpu(value) for name, value in model.state_dict().items()},
        "input_scales": [_of_scale(scale) for scale in network.input_scales],
        "target_scales": [_of_scale(scale) for scale in network.target_scales],
    }


def read_model(run: str | Path, quiet: bool = False) -> dict[str, Any]:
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


def spec_of(saved: dict[str, Any], **changes: Any) -> RunSpec:
    given = {name: value for name, value in changes.items() if value is not None}
    return RunSpec.of({**saved["settings"], **given})


def rebuild(saved: dict[str, Any], spec: RunSpec, model: nn.Module | None = None) -> ScaledModel:
    """The plan's model, unless one is given, with the saved weights and scaling."""
    settings, columns = spec.settings, [InputSpec(*column) for column in saved["columns"]]
    if model is None and (model := own_model(spec)) is None:
        if saved["output_shapes"] is None:
            raise InputError(f"The saved model is {saved['settings']['model']}, and not the mlp.")
        shapes = [column.shape for column in columns]
        model = MLP(shapes, settings.hidden, saved["output_shapes"], settings.activation)
    scales = ([s and Scale(**s) for s in saved[name]] for name in ("input_scales", "target_scales"))
    network = ScaledModel(model, *scales, columns)  # type: ignore[call-arg,arg-type]
    convert(network, settings.dtype or saved["settings"]["dtype"])
    ours, theirs = model.state_dict(), saved["weights"]
    _require_fit({_stored(name): value for name, value in ours.items()}, theirs)
    model.load_state_dict({name: theirs[_stored(name)] for name in ours})
    return network


def _stored(name: str) -> str:
    """Without the wrapper of torch.compile, so that the weights also fit the plain model."""
    return name.replace("_orig_mod.", "")


def _require_fit(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    def shape(weights: dict[str, Any], name: str) -> Any:
        return list(getattr(weights[name], "shape", ())) if name in weights else "absent"

    known = [n for n in ours | theirs if not (n in ours and nn.parameter.is_lazy(ours[n]))]
    if differing := [name for name in known if shape(ours, name) != shape(theirs, name)]:
        details = (f"{n} is {shape(theirs, n)} there and {shape(ours, n)} here" for n in differing)
        raise InputError(f"The saved weights belong to another model: {listing(details, 3)}.")


def _of_scale(scale: Scale | None) -> dict[str, torch.Tensor] | None:
    return {name: values.cpu() for name, values in scale.named_buffers()} if scale else None


def _on_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, torch.Tensor) else value
