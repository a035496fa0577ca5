"""A trained model as tensors and plain values: `model.pt`, and the model in a checkpoint."""

import copy
from collections.abc import Callable
from pathlib import Path

import torch

from hpctrain.base.errors import InputError, file_errors
from hpctrain.base.log import logger
from hpctrain.base.torch_compat import uncompiled_name
from hpctrain.distributed.group import Group
from hpctrain.distributed.shares import broadcast_lazily, made_whole, with_shares
from hpctrain.models.base import fixed_output_shapes
from hpctrain.models.scaled import Scale, State
from hpctrain.models.state import saved_buffers, weightless_parts, weights_of
from hpctrain.runs import checkpoints, code_copy, saving, share_files, upgrade
from hpctrain.runs.folder import DamagedJson, RunFolder, read_json
from hpctrain.runs.lease import is_in_use
from hpctrain.settings.definitions import Settings
from hpctrain.train.job import CRITERION, VALUES, Job

FORMAT = upgrade.MODEL_FORMAT


def describe(job: Job, settings: Settings, code: code_copy.Record | None = None) -> State:
    """Return a model file's content: the model, its scaling, the loss's state and the code."""
    scaled, loss = job.scaled, job.task.criterion
    model = scaled.model
    is_built_in = type(model).__module__.startswith("hpctrain.")
    return {
        "format": FORMAT,
        "settings": settings.model_dump(),
        "columns": [tuple(column) for column in scaled.columns],
        "output_shapes": fixed_output_shapes(model),
        "fields": scaled.fields,
        "layout": scaled.layout.describe() if scaled.layout else None,
        "reached": tuple(job.progress.reached),
        "weights": _on_cpu(weights_of(model)),
        "buffers": [uncompiled_name(name) for name in saved_buffers(model)],
        "buffer_types": {uncompiled_name(name): one.dtype for name, one in model.named_buffers()},
        "code": code,
        "response": None,
        "knobs": [pair for pair in job.trained_values.current() if pair[0][0] == "model"],
        "fixed_buffers": {} if is_built_in else _on_cpu(job.trained_values.fixed_buffers()),
        "files_read": {},
        "parts": weightless_parts(model),
        "loss": {} if loss is None else _on_cpu(weights_of(loss)),
        "has_former_scoring": scaled.has_former_scoring,
        "keywords": list(scaled.ports.keywords),
        "shares": {},
        "input_scales": [_of_scale(scale) for scale in scaled.input_scales],
        "target_scales": [_of_scale(scale) for scale in scaled.target_scales],
    }


def read_model(run: str | Path, quiet: bool = False, mapped: bool = False) -> State:
    """Read the model of a finished run, or else that of its newest checkpoint.

    Its `code` is a `Code`, which imports only what the run may. Weights that ranks have saved by
    shares are `InPieces`. If `mapped`, the others too are read only when they are used.
    """
    saves = checkpoints.Checkpoints(RunFolder(run).checkpoints)
    while True:
        before = saves.paths()
        try:
            with file_errors(f"Cannot read the run {run}"):
                saved, file = _read_model(run, quiet, mapped)
                return saved | {"code": code_copy.code_of(RunFolder(run), saved, file)}
        except InputError:
            if saves.paths() == before:  # or else the run has replaced what was being read
                raise


def _read_model(run: str | Path, quiet: bool, mapped: bool) -> tuple[State, Path]:
    folder = RunFolder(run)
    if folder.path.is_file():
        raise InputError(f"{run} is a file. Give the run's folder, which holds config.yaml.")
    try:
        unfinished = read_json(folder.summary).get("status", "finished") != "finished"
    except DamagedJson:
        unfinished = False
    if unfinished or not folder.model.exists():
        if path := checkpoints.Checkpoints(folder.checkpoints).newest():
            if not (quiet or is_in_use(folder.path)):
                logger.warning(
                    f"{run} has no finished model, so the weights are those of {path.name}."
                )
            model = _final_model(checkpoints.read(path, mapped=True))
            # A run that goes on may soon remove the checkpoint.
            return (model if mapped else made_whole(copy.deepcopy(model))), path
        if not folder.model.exists():
            raise InputError(f"{run} holds no model.pt and no checkpoint. Give the out of a fit.")
    try:
        saving.require_whole(folder.model)
        saved = upgrade.model(saving.read(folder.model, FORMAT, mapped))
        share_files.require_whole(saved["shares"], folder.path)
    except saving.Damaged as damage:
        if folder.has_checkpoints():
            advice = "The run's fit command, given again, repairs it."
            raise saving.Damaged(f"{damage} {advice}") from None
        raise
    return share_files.put_back(saved, folder.path), folder.model


def _final_model(checkpoint: State) -> State:
    """Return the model that the run would end with here: the best, the average, or the last."""
    model = checkpoint["model"]
    if best := checkpoint["best"]:
        of_loss = {"loss": best.pop(CRITERION)} if CRITERION in best else {}
        knobs = [pair for pair in best.pop(VALUES, model["knobs"]) if pair[0][0] == "model"]
        return model | {"weights": best, "knobs": knobs} | of_loss
    return model | {"weights": model["weights"] | (checkpoint["average"] or {})}


def read_on_root(
    group: Group, run: str | Path, is_sharded: Callable[[State], object], quiet: bool = False
) -> State:
    """Read a run's model on rank 0, and send it to all ranks. Collective.

    `is_sharded` says, from the run's settings, whether the ranks will each take a share of it.
    """
    found = group.run_on_all(lambda: None if group.rank else read_model(run, quiet, mapped=True))
    saved = broadcast_lazily(group, found)
    return received(saved, bool(is_sharded(saved["settings"])))


def received(saved: State, is_sharded: bool) -> State:
    """Fetch what `broadcast_lazily` has put off, except the weights of a sharded model."""
    later = {"weights": saved["weights"]} if is_sharded else {}
    return made_whole(saved | dict.fromkeys(later)) | later


def _of_scale(scale: Scale | None) -> dict[str, torch.Tensor] | None:
    return {name: values.cpu() for name, values in scale.named_buffers()} if scale else None


def _on_cpu(weights: State) -> State:
    return {
        name: v.cpu() if isinstance(v, torch.Tensor) else v
        for name, v in with_shares(weights).items()
    }
