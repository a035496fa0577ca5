"""The settings that the model `hdnnp` brings along, and the warning of unused input.nn keys."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from hpctrain.atoms.chemistry import SYMBOLS
from hpctrain.atoms.course import Course, course_of
from hpctrain.atoms.hdnnp.description import INPUTS, describe, read_input_nn
from hpctrain.base.errors import InputError, listing
from hpctrain.base.keyword_file import KeywordFile
from hpctrain.base.log import logger
from hpctrain.optim import n2p2_keys
from hpctrain.optim.spec_parser import (
    optimizer_lines_in,
    parse_optimizers,
    read_optimizer_lines,
    uses_jacobian,
    wants_full_batch,
)
from hpctrain.runs.folder import RunFolder, read_json
from hpctrain.settings.definitions import Settings

# What runs had before these were taken from input.nn.
_FORMER_DEFAULTS = {"targets": ["energy", "forces"], "seed": 0, "valid_fraction": 0.0}
# The keys about the course of training, by how they start, and our setting for each.
_COUNTERPARTS = {
    "epochs": "epochs",
    "test_fraction": "valid_fraction",
    "random_seed": "seed",
    "force_weight": "loss_weights",
    "force_update_scaling": "loss_weights",
    "short_energy_fraction": "loss_shares",
    "short_force_fraction": "loss_shares",
    "energy_fraction": "loss_shares",
    "force_fraction": "loss_shares",
    "task_batch_size": "batch_size",
    "batchsize_structures": "batch_size",
}
# n2p2's own units inside the networks, which leave the potential's form as it is.
_OF_NORMALIZATION = ("mean_energy", "conv_energy", "conv_length")


def hdnnp_preset(settings: Settings) -> dict[str, object]:
    """Return values for the settings that the user left unset.

    The result also has `model_args`, with the lines of input.nn in place of its path.
    """
    if "input_nn" not in settings.model_args:
        raise InputError("hdnnp needs its description. Add --model_args input_nn=input.nn.")
    given: Any = settings.model_args["input_nn"]
    file = read_input_nn(given)
    description, course = describe(file), course_of(file)
    if not (resumed := _resumed_identity(settings.out)):
        course.require_possible(bool(settings.init_from))
    of_file = course.settings | _kept(course, resumed)
    targets = settings.targets if "targets" in settings.model_fields_set else of_file["targets"]
    if settings.standardize:
        raise InputError(
            "hdnnp scales its symmetry functions as input.nn says. Remove standardize."
        )
    if settings.precision in ("bfloat16", "float16"):
        raise InputError("hdnnp needs more digits than half precision has. Remove precision.")
    if not settings.objective and set(targets) - {"forces", "stress"} != {"energy"}:
        raise InputError("The targets of hdnnp are energy, and any of forces and stress.")
    values: dict[str, object] = {
        **of_file,
        "inputs": list(INPUTS),
        "targets": targets,
        "concatenate": ["numbers", "positions", *(["forces"] if "forces" in targets else [])],
        "objective": "hpctrain:energy_and_forces",
        "dtype": "float64",
        "batch_size": None if settings.num_batches or wants_full_batch(settings.optimizer) else 4,
    }
    if settings.valid or settings.valid_period or settings.folds:
        values.pop("valid_fraction", None)
    kinds = _optimizer_kinds(settings)
    if len(kinds) == len(description.functions) > 1:
        names = (f"networks.{SYMBOLS[number]}" for number in description.functions)
        values["optimizer_of"] = dict(zip(names, kinds, strict=True))
    if any(map(uses_jacobian, kinds.values())):
        values["ema"] = 0.9  # The last few updates would otherwise decide the energies' offset.
        if "forces" in targets and not settings.objective:
            values["loss_shares"] = {"forces": 40}
    unset = {name: value for name, value in values.items() if name not in settings.model_fields_set}
    return unset | {"model_args": settings.model_args | {"input_nn": description.lines}}


def _resumed_identity(out: object) -> dict[str, Any]:
    """Return the stored identity of the run that `out` holds, or else an empty dict."""
    with suppress(InputError, OSError):
        if out and (folder := RunFolder(str(out))).has_results():
            return read_json(folder.identity).get("identity") or {}
    return {}


def _kept(course: Course, resumed: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that a resumed run began with, where input.nn says otherwise."""
    return {
        name: value
        for name, value in _FORMER_DEFAULTS.items()
        if resumed.get(name) == value != course.settings.get(name, value)
    }


def warn_of_unused_keys(given: Mapping[str, Any]) -> None:
    """Warn once for each input.nn that has keys which nothing reads.

    `given` holds the settings as the user gave them, which must have passed their checks.
    """
    arguments = given.get("model_args") if given.get("model") == "hdnnp" else None
    potential = arguments.get("input_nn") if isinstance(arguments, Mapping) else None
    readers = (
        (potential, partial(_warn_of_course, given=given)),
        (given.get("optimizer_file"), optimizer_lines_in),
    )
    if isinstance(potential, list | tuple):
        _warn_of_course(read_input_nn(potential), given)
    files: dict[str, KeywordFile] = {}
    for path, read in readers:
        if (
            path
            and not isinstance(path, list | tuple)
            and str(path).lower() not in ("none", "null")
        ):
            read(files.setdefault(os.path.realpath(path), KeywordFile.read(path, "the keys of")))
    for path, file in files.items():
        keys = list(dict.fromkeys(line.text.split()[0].lower() for line in file.unused()))
        if isinstance(potential, list | tuple | None) or path != os.path.realpath(potential):
            keys = [key for key in keys if key.startswith((*n2p2_keys.PREFIXES, *_COUNTERPARTS))]
        ours = [
            name for start, name in _COUNTERPARTS.items() if any(k.startswith(start) for k in keys)
        ]
        if not given.get("optimizer_file") and any(
            key.startswith(n2p2_keys.PREFIXES) for key in keys
        ):
            ours.insert(0, "optimizer_file")
        if keys:
            advice = f" Our settings for those are {listing(dict.fromkeys(ours))}." if ours else ""
            logger.warning(f"These keys of {file.name} are not used: {listing(keys, 60)}.{advice}")


def _warn_of_course(file: KeywordFile, given: Mapping[str, Any]) -> None:
    """Read all keys about the potential and its training, and warn of those that may surprise."""
    describe(file)
    course = course_of(file)
    file.every(*_OF_NORMALIZATION)
    kept = _kept(course, _resumed_identity(given.get("out")))
    if names := [name for name in kept if name not in given]:
        logger.warning(
            f"The run keeps the {listing(names)} that it began with, though {file.name} says "
            "otherwise. To follow the file, set another out."
        )
    elif "forces" not in course.settings["targets"] and not given.get("targets"):
        logger.warning(
            f"{file.name} has no use_short_forces, so only the energies are fitted. Add that "
            "line, or confirm with --targets energy."
        )
    if course.thresholds:
        logger.warning(
            f"RuNNer leaves out the data beyond {listing(course.thresholds)} of {file.name}, but "
            "here all of it is fitted. If any is beyond, remove it from the data."
        )


def _optimizer_kinds(settings: Settings) -> dict[int, str]:
    """Return the type of each optimizer by its number, or nothing for optimizer objects."""
    file = settings.optimizer_file
    lines = read_optimizer_lines(file) if file else settings.optimizer
    with suppress(InputError):
        return {line.index: line.kind for line in parse_optimizers(lines)}
    return {}
