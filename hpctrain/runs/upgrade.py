"""Brings stored files of older formats into today's form, once, as they are read.

Each kind of file has one function from each version to the next, so other modules see only the
newest version. To change a format, add such a function, which raises the version, and a sample in
tests/formats. To change a setting's default, add the old one to `FORMER_DEFAULTS`.

Importing this module loads neither torch nor pydantic, since a sweep's status needs it.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hpctrain.settings.definitions import Settings

Stored = dict[str, Any]

# The settings of a run's identity whose default has changed, or whose default is not what runs did
# before the setting existed. Each has the value that stands for a stored run which lacks it.
FORMER_DEFAULTS: Stored = {}


def _model_1_to_2(saved: Stored) -> Stored:
    """Version 1 neither trained nor saved a loss, which None stands for."""
    return saved | {"fields": None, "reached": (0, 0), "loss": None}


def _model_2_to_3(saved: Stored) -> Stored:
    """The first files of version 2 also lack what grids and buffers need."""
    settings = {"grid_axes": [], "residual": False} | saved["settings"]
    added: Stored = {"layout": None, "buffers": [], "parts": {}, "buffer_types": {}, "knobs": []}
    added |= {"fixed_buffers": {}, "files_read": {}, "response": None, "code": None}
    added["has_former_scoring"] = True
    return added | saved | {"settings": settings}


def _model_3_to_4(saved: Stored) -> Stored:
    """Version 3 passed all inputs in order, and held every tensor itself."""
    return {"keywords": [], "shares": {}} | saved | {"settings": _with_sigma(saved["settings"])}


def _with_sigma(settings: Stored) -> Stored:
    """An input.nn's key for centring once left the scaling by sigma on, which centres anyway."""
    arguments = settings.get("model_args")
    lines = arguments["input_nn"] if settings.get("model") == "hdnnp" and arguments else []
    if "scale_symmetry_functions_sigma" not in map(str.lower, lines):
        return settings
    kept = [line for line in lines if not line.lower().startswith("center_symmetry_functions")]
    return settings | {"model_args": settings["model_args"] | {"input_nn": kept}}


def _checkpoint_1_to_2(saved: Stored) -> Stored:
    """Version 1 had one unnamed loss term, and took each step for an update."""
    progress = json.loads(saved["progress"])
    progress["terms"] = {"": (progress.pop("loss"), progress.pop("weight"))}
    progress["updates"] = progress["step"]
    return saved | {"progress": json.dumps(progress), "groups": [], "average": None}


def _checkpoint_2_to_3(saved: Stored) -> Stored:
    """Version 2 made each epoch one pass over the data, and kept nothing of the user's code."""
    progress = json.loads(saved["progress"])
    progress |= {"data_pass": progress["epoch"], "pass_step": progress["epoch_step"]}
    progress["is_last_epoch"] = False
    added: Stored = {"buffers": [], "knobs": [], "probe": None, "code_digest": None}
    return saved | added | {"frozen": {}, "progress": json.dumps(progress)}


def _checkpoint_3_to_4(saved: Stored) -> Stored:
    return saved | {"shares": {}}


def _checkpoint_4_to_5(saved: Stored) -> Stored:
    """In version 4, the data of a run never grew."""
    return saved | {"progress": json.dumps(json.loads(saved["progress"]) | {"instalments": 1})}


def _sweep_1_to_2(saved: Stored) -> Stored:
    return {"prune": {}, "average_over": []} | saved


def _sweep_2_to_3(saved: Stored) -> Stored:
    """Version 3 keeps the decisions to prune in other folders, and ranks several targets by R²."""
    return saved | {"has_former_ranking": True}


_MODEL_UPGRADES = (_model_1_to_2, _model_2_to_3, _model_3_to_4)
_CHECKPOINT_UPGRADES = (
    _checkpoint_1_to_2,
    _checkpoint_2_to_3,
    _checkpoint_3_to_4,
    _checkpoint_4_to_5,
)
_SWEEP_UPGRADES = (_sweep_1_to_2, _sweep_2_to_3)

MODEL_FORMAT = len(_MODEL_UPGRADES) + 1
CHECKPOINT_FORMAT = len(_CHECKPOINT_UPGRADES) + 1
SWEEP_FORMAT = len(_SWEEP_UPGRADES) + 1


def model(saved: Stored) -> Stored:
    """Upgrade the content of a `model.pt`."""
    saved = _upgraded(saved, _MODEL_UPGRADES)

    return saved | {"settings": FORMER_DEFAULTS | saved["settings"]}


def checkpoint(saved: Stored) -> Stored:
    """Upgrade a checkpoint and the model in it. A resume also needs `name_trainable_flags`."""
    saved = _upgraded(saved, _CHECKPOINT_UPGRADES)
    return saved | {"model": model(saved["model"])}


def name_trainable_flags(saved: Stored, parameter_names: Iterable[str]) -> None:
    """Finish a checkpoint of version 1, whose flags only the built model can give names to."""
    if isinstance(saved["trainable"], list):
        saved["trainable"] = dict(zip(parameter_names, saved["trainable"], strict=False))


def without_wrapper(saved: Stored) -> Stored:
    """Rename the tensors of a model that an earlier release trained inside DataParallel or DDP."""
    prefix = "module."
    if not all(name.startswith(prefix) for name in saved["weights"]):
        return saved
    renamed: Stored = {"buffers": [name.removeprefix(prefix) for name in saved["buffers"]]}
    for key in ("weights", "buffer_types", "fixed_buffers"):
        renamed[key] = {name.removeprefix(prefix): value for name, value in saved[key].items()}
    return saved | renamed


def sweep(saved: Stored) -> Stored:
    """Upgrade the content of a `sweep.json`."""
    return {"has_former_ranking": False} | _upgraded(saved, _SWEEP_UPGRADES)


def identity(saved: Stored, defaults: Mapping[str, object]) -> Stored:
    """Upgrade the identity in a `run.json`. A run had the default of each setting that it lacks."""
    saved = dict(_with_sigma(saved))
    # The key of the numbers in a lambda once began with a mark for changes that only warned.
    if (literals := saved.pop("perhaps the loss's numbers", None)) is not None:
        saved["the loss's numbers"] = literals
    return {**defaults, **FORMER_DEFAULTS, **saved}


def former_values(settings: "Settings", stored_identity: Stored) -> Stored:
    """Return a resumed run's own values of the changed defaults, where the user has set none."""
    names = FORMER_DEFAULTS.keys() - settings.model_fields_set
    return {name: stored_identity[name] for name in names}


def _upgraded(saved: Stored, upgrades: Sequence[Callable[[Stored], Stored]]) -> Stored:
    for version, upgrade in enumerate(upgrades, 1):
        if saved["format"] == version:
            saved = upgrade(saved) | {"format": version + 1}
    return saved
