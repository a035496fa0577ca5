"""Builds a run's task and metrics from its settings."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from hpctrain.base.errors import InputError, listing
from hpctrain.base.log import logger
from hpctrain.base.options import as_list
from hpctrain.base.scores import (
    METRICS,
    USUAL_METRICS,
    has_no_direction,
    metric_name,
    metric_of,
    more_is_better,
)
from hpctrain.builders import subjects
from hpctrain.builders.data_scan import Labels
from hpctrain.builders.optimizers import main_loss
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import NEXT, Unsplit
from hpctrain.models.library_model import LibraryModel
from hpctrain.models.scaled import ScaledModel
from hpctrain.settings.checking import make_settings
from hpctrain.settings.definitions import Settings
from hpctrain.settings.run_spec import RunSpec
from hpctrain.settings.user_code import find
from hpctrain.tasks import metrics
from hpctrain.tasks.compiling import Compiler
from hpctrain.tasks.forward import Forward
from hpctrain.tasks.losses import Loss
from hpctrain.tasks.members import Members
from hpctrain.tasks.objective import BatchLayout, Objective
from hpctrain.tasks.other_metrics import Area, OfFunction, OfTorchmetrics
from hpctrain.tasks.supervised import Supervised
from hpctrain.tasks.tally import Metrics
from hpctrain.tasks.task import Task
from hpctrain.train.policies import Monitor

_BUILT_IN: dict[str, Callable[[str], metrics.Metric[Any]]] = {
    "nrmse": lambda name: metrics.Mean(name, metrics.error_over_size),
    "vrmse": lambda name: metrics.Mean(name, metrics.error_over_deviation),
    "max_error": metrics.LargestError,
    "roc_auc": Area,
    "pr_auc": Area,
}


class TaskBuilder:
    """Finds the user's loss, objective and metrics, and builds tasks from them. Not collective.

    Attributes:
        objective: The user's function, another library's model that brings its loss, or None.
        maps_inputs_to_targets: What the tasks will say of themselves, known before any is built.
        metrics: The metrics that were asked for.
    """

    def __init__(self, spec: RunSpec, choices: Mapping[int, object], device: torch.device) -> None:
        self._settings, self._device = spec.settings, device
        self._compiler = Compiler(spec.settings.compile, device)
        with spec.code.in_use():
            self.loss = make_loss(main_loss(spec, choices), spec.settings, device)
            self.objective = own_function(spec, "objective")
            self._given_metrics = _named_metrics(spec["metrics"])
        self.maps_inputs_to_targets = self.objective is None
        if isinstance(self.objective, torch.nn.Module):
            self.objective.to(device, getattr(torch, spec.settings.dtype or "float32"))
        self.metrics: Metrics = [_metric(*named) for named in self._given_metrics.items()]

    def task(
        self, scaled: ScaledModel, loader: Loader, labels: Labels = (), **checks: bool
    ) -> Task:
        """Build the task for batches like those of `loader`. `checks` are options of `Forward`."""
        members = self._settings.members
        if members > 1 and (loader.is_ragged or isinstance(loader.batching.roles, Unsplit)):
            raise InputError(
                "members repeats the rows of a batch, which it cannot tell apart with concatenate "
                "or with an objective's collate_fn. Repeat them in an objective."
            )
        task = self._for_each_row(scaled, loader, labels, checks)
        return task if members == 1 else Members(task, members)

    def _for_each_row(
        self, scaled: ScaledModel, loader: Loader, labels: Labels, checks: Mapping[str, bool]
    ) -> Task:
        settings, roles, stepping = (
            self._settings,
            loader.batching.roles,
            subjects.stepping(self._settings),
        )
        forward = Forward(
            scaled,
            self._device,
            settings.precision,
            compiler=self._compiler,
            differentiates=self.objective is not None,
            **checks,
        )
        factors, frame_axes = settings.loss_weights, 2 if settings.window else 1
        grid_axes = subjects.grid_axes_of_targets(scaled.layout) if scaled.layout else []
        if self.objective is None:
            names = [name.removesuffix(NEXT) for name in roles.targets]
            return Supervised(
                forward, self.loss, factors, names, labels, frame_axes, grid_axes, stepping
            )
        if isinstance(self.objective, LibraryModel):
            return subjects.library_task(self.objective, forward, self.loss)
        # Weights that no setting names mark the missing targets of `pack` or of another library.
        has_marks = roles.weights and not settings.weights
        gaps = range(len(roles.targets)) if has_marks else loader.padded_targets()
        layout = BatchLayout(
            roles, gaps, settings.nan_as_missing, frame_axes, loader.is_ragged, grid_axes
        )
        return Objective(
            forward, self.loss, factors, self.objective, layout, stepping, settings.members > 1
        )

    def metrics_for(self, scaled: ScaledModel, monitor: Monitor) -> Metrics:
        """Return a run's metrics. A run that R² judges keeps the form that it began with."""
        if scaled.has_former_scoring and metric_of(monitor.key) == "r2":
            return [metrics.FormerR2("r2"), *self.metrics]
        return self.metrics

    def monitor(self, validates: bool, warns: bool, resumes: bool) -> Monitor:
        """Choose the number that judges a run, and whether more or less of it is better.

        A run that `resumes` may have begun without `monitor_mode`, and then lower is better.
        """
        key, mode = self._settings.monitor, self._settings.monitor_mode
        if self.metrics and warns and not validates:
            logger.warning("metrics has no effect without validation data.")
        if key is None:
            return Monitor("valid_loss" if validates else "train_loss")
        if mode:
            return Monitor(key, mode == "max", is_chosen=True)
        # A metric with several results has a key for each, which starts with its name.
        names = [
            name for name in self._given_metrics if f"{metric_of(key)}_".startswith(f"{name}_")
        ]
        own = self._given_metrics.get(max(names, key=len, default=""))
        higher = getattr(own, "higher_is_better", None)
        is_unknown = callable(own) and higher is None and metric_of(key) not in METRICS
        if has_no_direction(key) or (is_unknown and not resumes):
            raise InputError(f"Set monitor_mode to min or max, to say which {key} is better.")
        return Monitor(key, more_is_better(key) if higher is None else higher, is_chosen=True)


def task_to_predict(settings: Settings, scaled: ScaledModel, device: torch.device) -> Task:
    """Build the task of a trained model, for `predict`.

    The run's own loss and objective are not needed for that, and their code may be gone.
    """
    forward = Forward(scaled.to(device), device, settings.precision)
    loss, stepping = make_loss("mse", settings, device), subjects.stepping(settings)
    return Supervised(
        forward, loss, {}, settings.targets, (), 1, (), stepping if settings.rollout > 1 else None
    )


def make_loss(given: object, settings: Settings, device: torch.device) -> Loss:
    if given == "crps" and settings.members < 2:
        raise InputError("The loss crps scores an ensemble. Set members to 2 or more.")
    dtype = getattr(torch, settings.dtype or "float32")
    return Loss(given, settings.reduction, device, dtype, settings.members)


def own_function(spec: RunSpec, setting: str) -> Any:
    """Return the function that a setting names or holds, or None. A class is instantiated."""
    if (given := spec[setting]) is None:
        return None
    with spec.code.in_use(), spec.code.building(setting):
        found = _instance(setting, find(setting, given) if isinstance(given, str) else given)
    if not (callable(found) or isinstance(found, LibraryModel | None)):
        raise InputError(f"{setting} must be a function, not {found!r}.")
    return found


def _instance(setting: str, found: object) -> object:
    try:
        return found() if isinstance(found, type) else found
    except TypeError as error:
        raise InputError(f"Cannot make the {setting} from its class: {error}.") from None


def _named_metrics(given: Any) -> dict[str, object]:
    """Map each metric's name to the word for a built-in metric, or to the user's object."""
    entries = given.items() if hasattr(given, "items") else [("", one) for one in as_list(given)]
    named: dict[str, object] = {}
    for number, (name, one) in enumerate(entries, 1):
        if isinstance(one, str):
            (one,) = make_settings({"metrics": [one]}).metrics
            if one in METRICS and name not in ("", one):
                raise InputError(f"The built-in metric {one} keeps its name, and is not {name!r}.")
            if one in USUAL_METRICS:
                continue
            name = one if one in METRICS else name or metric_name(one)
            one = one if one in METRICS else find("metrics", one)
        one = _instance("metrics", one)
        name = name or _name_of(one) or f"metric_{number}"
        if name in (*named, "loss", "rows") or "/" in name:
            taken = listing([*named, "loss", "rows"])
            raise InputError(
                f"A metric cannot be named {name!r}: {taken} are taken, and / is kept for targets. "
                "In Python, give metrics as a dict by name."
            )
        named[name] = one
    return named


def _name_of(metric: object) -> str:
    """Return the name of a function or an object's class, which is empty for a lambda."""
    metric = getattr(metric, "func", metric)
    if name := getattr(metric, "__name__", None):
        return name if name.isidentifier() else ""
    return re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", type(metric).__name__).lower()


def _metric(name: str, given: object) -> metrics.Metric[Any]:
    if isinstance(given, str):
        return _BUILT_IN[given](name)
    if all(hasattr(given, method) for method in ("update", "compute", "reset")):
        return OfTorchmetrics(name, given)
    if not callable(given):
        raise InputError(f"metrics takes names, functions and torchmetrics, not {given!r}.")
    return OfFunction(name, given)
