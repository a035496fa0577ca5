"""Reads the weights that `init_from` names, and checks that they suit the new run."""

from pathlib import Path

from torch import nn

from hpctrain.base.errors import InputError, listing
from hpctrain.base.log import logger
from hpctrain.builders import models
from hpctrain.builders.sharding import Placement
from hpctrain.distributed.group import Group
from hpctrain.distributed.shares import broadcast_lazily, made_whole
from hpctrain.models.scaled import ScaledModel, State
from hpctrain.runs import model_file, upgrade
from hpctrain.runs.weights_file import read_weights
from hpctrain.settings.definitions import Settings
from hpctrain.settings.run_spec import RunSpec


def read(source: str, group: Group, is_sharded: bool) -> State:
    """Read a run's folder, a `model.pt` or a plain state dict on rank 0, for all. Collective."""
    if not group.run_on_root(Path(source).is_file):
        return model_file.read_on_root(group, source, lambda _: is_sharded)
    saved: State = broadcast_lazily(
        group, group.run_on_all(lambda: {} if group.rank else read_weights(Path(source)))
    )
    if not is_plain_state_dict(saved):
        return model_file.received(upgrade.model(saved), is_sharded)
    return saved if is_sharded else made_whole(saved)


def is_plain_state_dict(saved: State) -> bool:
    """Whether the weights come without the settings and the scaling that a `model.pt` has."""
    return not {"format", "settings", "weights"} <= saved.keys()


def restored_model(
    saved: State, spec: RunSpec, model: nn.Module | None, group: Group, placement: Placement
) -> ScaledModel:
    """Return the new run's model, with the weights and the scaling of a `model.pt`."""
    scaled = models.restore_model(saved, spec, model, resizes_buffers=False, placement=placement)
    scaled.has_former_scoring = False  # This is a new run, whatever began the weights.
    if len(spec.settings.inputs) != len(scaled.ports.inputs):
        scaled.ports = models.unscaled_model(spec, scaled.model, scaled.layout).ports
    scaled.ports = scaled.ports._replace(inputs=spec.settings.inputs, targets=spec.settings.targets)
    _require_same_roles(saved["settings"], spec.settings, group)
    if group.rank == 0 and (changes := models.other_parts(saved, scaled.model)):
        logger.warning(f"init_from was trained in another model: {changes}.")
    return scaled


def _require_same_roles(saved: State, settings: Settings, group: Group) -> None:
    """Refuse weights that were learned for fields in another order, or in another layout."""
    for name in ("inputs", "targets"):
        theirs, ours = saved[name], getattr(settings, name)
        if theirs != ours and sorted(theirs) == sorted(ours):
            raise InputError(f"It was trained with the {name} {listing(theirs)}, in that order.")
    for name in ("grid_axes", "residual"):
        if bool(theirs := saved[name]) != bool(getattr(settings, name)):
            raise InputError(
                f"It was trained {'with' if theirs else 'without'} {name}. Do the same."
            )
    if group.rank:
        return
    if saved["model_args"] != settings.model_args:
        logger.warning(
            f"init_from was trained with the model_args {saved['model_args']}, and this run has "
            f"{settings.model_args}. It may start from another function."
        )
    if saved.get("constraint") and not settings.constraint:
        logger.warning(
            f"init_from was trained with the constraint {saved['constraint']}, and this run has "
            "none. To keep it, set constraint again."
        )
    if saved["standardize"] != settings.standardize:
        logger.warning(
            f"init_from was trained with standardize {str(saved['standardize']).lower()}. Its "
            "weights need that, so it holds for this run too."
        )
