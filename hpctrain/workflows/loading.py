"""Loads trained models from their run folders, alone or together as an ensemble."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import nn

from hpctrain.base.errors import InputError
from hpctrain.base.log import logger
from hpctrain.base.options import CLASSIFICATION_LOSSES
from hpctrain.builders import subjects
from hpctrain.builders.models import other_parts, restore_model
from hpctrain.builders.runtime import Runtime
from hpctrain.builders.sharding import Placement
from hpctrain.data.sources.field_metadata import as_plain_values, metadata_from
from hpctrain.data.sources.matching import Agreement
from hpctrain.distributed.group import Group
from hpctrain.loaders.randomness import borrowing_generators
from hpctrain.models.ensemble import Ensemble
from hpctrain.models.scaled import ScaledModel, State
from hpctrain.models.state import copy_of
from hpctrain.runs import model_file
from hpctrain.settings.checking import make_settings, overlaid
from hpctrain.settings.field_names import require_same_places, with_other_inputs
from hpctrain.settings.files_read import require_unchanged
from hpctrain.settings.importing import SourceFile
from hpctrain.settings.run_spec import RunSpec
from hpctrain.settings.user_code import references_in
from hpctrain.train.response import responds_otherwise

Runs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

# What decides which rows a model is given, and what its outputs stand for.
_SHARED = (
    "inputs", "targets", "window", "dilation", "grid_axes", "constants", "concatenate", "decode",
    "dtype",
)  # fmt: skip


class Predictor(NamedTuple):
    spec: RunSpec
    scaled: ScaledModel


def will_shard(given: Mapping[str, object], group: Group, trained: State) -> bool:
    """Return whether a run with the settings `trained` is to be divided among these ranks."""
    parts = overlaid(trained, given).get("shard_model")
    return group.size > 1 and bool(make_settings({"shard_model": parts}).shard_model)


def paths_of(runs: Runs) -> list[str]:
    paths = [os.fspath(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not paths:
        raise InputError("Name at least one run folder.")
    real = list(map(os.path.realpath, paths))
    for number, path in enumerate(real):
        if path in real[:number]:
            raise InputError(
                f"{paths[number]} is named twice, and would count twice. Name it once."
            )
    return paths


def load_runs(
    runs: Runs,
    given: Mapping[str, object],
    read: Callable[[str], State] = model_file.read_model,
    runtime: Runtime | None = None,
) -> list[Predictor]:
    """Load each run's model, with the settings that the user has `given` laid over its own.

    With a `runtime`, `shard_model` divides the model among its ranks, and this is collective.
    """
    loaded: list[Predictor] = []
    for path in (paths := paths_of(runs)):
        saved = read(path)
        changes = with_other_inputs(saved["settings"], given)
        settings = subjects.with_presets(overlaid(saved["settings"], changes))
        spec = RunSpec.of(settings, code=saved["code"])
        with borrowing_generators():
            scaled = trained_model(saved, spec, given, runtime)
        if scaled.model is spec.objects.get("model") and len(paths) > 1:  # it gets the next weights
            scaled = scaled.around(copy_of(scaled.model))
        loaded.append(Predictor(spec, scaled.eval()))
        if differences := _differences(loaded[0], loaded[-1]):
            what, (theirs, ours) = next(iter(differences.items()))
            raise InputError(
                f"The runs do not fit together. {what} is {theirs} in {paths[0]}, "
                f"and {ours} in {path}."
            )
    if len(loaded) > 1:  # Data is matched to the first model, for all of them.
        loaded[0].scaled.fields = _common_metadata(loaded, paths)
    return loaded


def _common_metadata(predictors: Sequence[Predictor], paths: Sequence[str]) -> dict[str, State]:
    """Return all that the runs know of their data, or refuse runs whose data disagrees."""
    agreements: defaultdict[str, Agreement] = defaultdict(Agreement)
    for predictor, path in zip(predictors, paths, strict=True):
        for place, stored in predictor.scaled.fields.items():
            agreement, theirs = agreements[place], metadata_from(stored)
            origin = f"{place} of {path}"
            try:
                moves_values = agreement.match(theirs, origin).moves_values
            except InputError as error:
                raise InputError(f"The runs do not fit together. {error}") from None
            if moves_values:
                raise InputError(
                    f"The runs do not fit together. {origin} has its columns, axes or coordinates "
                    f"in another order than in {paths[0]}. Train them on files of one order."
                )
            if not agreement.meaning.coordinates:
                agreement.take_frame(theirs, origin)
    return {place: as_plain_values(one.meaning) for place, one in agreements.items()}


def trained_model(
    saved: State, spec: RunSpec, given: Mapping[str, object], runtime: Runtime | None = None
) -> ScaledModel:
    """Restore a run's model, and refuse code that differs from what it was trained with.

    Besides the run's own code, the code that the user has `given` may be imported.
    """
    spec.code.allow(given)
    if saved["keywords"]:
        require_same_places(saved["settings"]["inputs"], spec.settings.inputs)
    try:
        scaled = restore_model(saved, spec, placement=Placement(spec, runtime))
    finally:  # A changed file is also the better explanation of a failure to build.
        is_built = not isinstance(spec["model"], nn.Module)
        if is_built and spec.settings.model_args == saved["settings"]["model_args"]:
            require_unchanged(saved["files_read"].get("model", {}), spec.code.all_files_read())
        if spec.settings.constraint == saved["settings"].get("constraint"):
            require_unchanged(saved["files_read"].get("constraint", {}), spec.code.all_files_read())
    changes = other_parts(saved, scaled.model)
    # With other arguments or another type, the user asks for another function.
    is_as_saved = all(
        getattr(spec.settings, n) == saved["settings"][n] for n in ("model_args", "dtype")
    )
    if not changes and is_as_saved and responds_otherwise(scaled, saved["response"]):
        changes = (
            "this one gives other outputs with the same weights, so its code or a value differs"
        )
    if changes:
        raise InputError(
            f"The run was trained with another model: {changes}. Give that model. To put its "
            "weights into this one, start a new run with init_from."
        )
    if spec.code.copy and references_in(given) & spec.code.copied:
        for source in filter(_is_edited, spec.code.copy.sources.values()):
            logger.warning(
                f"{source.path} has changed since training, so the run's copy is used. To use the "
                "edited file, give it under another name."
            )
    return scaled


def _is_edited(source: SourceFile) -> bool:
    return os.access(source.path, os.R_OK) and source.path.read_bytes() != source.content


def as_one(predictors: Sequence[Predictor]) -> ScaledModel:
    first = predictors[0].scaled
    if len(predictors) == 1:
        return first
    members = Ensemble([one.scaled for one in predictors])
    ports = first.ports._replace(keywords=())
    return ScaledModel(members, columns=first.columns, fields=first.fields, ports=ports).eval()


def _differences(first: Predictor, other: Predictor) -> dict[str, tuple[object, object]]:
    pairs = {
        name: (getattr(first.spec.settings, name), getattr(other.spec.settings, name))
        for name in _SHARED
    }
    pairs["The kind of loss"] = _kind_of_loss(first), _kind_of_loss(other)
    if first.scaled.columns and other.scaled.columns and not first.scaled.packs_fields:
        shapes = ([list(column.shape) for column in one.scaled.columns] for one in (first, other))
        pairs["The shape of the inputs' rows"] = next(shapes), next(shapes)
    return {what: pair for what, pair in pairs.items() if pair[0] != pair[1]}


def _kind_of_loss(predictor: Predictor) -> str:
    """Describe whether a model gives values or class scores, which an ensemble must not mix."""
    loss = predictor.spec.settings.loss
    return loss if loss in CLASSIFICATION_LOSSES else "not a built-in classifier's"
