"""The settings that `init_from` brings along when it names a potential."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from hpctrain.atoms.n2p2.files import INPUT_NN, holds_potential
from hpctrain.base.errors import InputError
from hpctrain.optim.spec_parser import read_optimizer_lines
from hpctrain.runs.folder import RunFolder
from hpctrain.settings.checking import overlaid, parse_settings
from hpctrain.settings.yaml_file import read_settings


def with_potential(given: Mapping[str, object]) -> Mapping[str, object]:
    """Let the folder's input.nn describe the model and the optimizer, unless the user has."""
    if given.get("model") not in (None, "hdnnp"):
        return given
    if not holds_potential(given["init_from"]):
        return _with_model_of_run(given)
    own = parse_settings(
        {name: given[name] for name in ("init_from", "model_args") if name in given}
    )
    if "input_nn" in own.model_args:
        return {**given, "model": "hdnnp"}
    path = str(Path(str(own.init_from), INPUT_NN))
    brought: dict[str, object] = {
        "model": "hdnnp",
        "model_args": own.model_args | {"input_nn": path},
    }
    if not {"optimizer", "optimizer_file"} & given.keys():
        with suppress(InputError):  # The warning of unused keys then points to optimizer_file.
            read_optimizer_lines(path)
            brought["optimizer_file"] = path
    return {**given, **brought}


def _with_model_of_run(given: Mapping[str, object]) -> Mapping[str, object]:
    """Take from a run of hdnnp what its input.nn had said, if the user has given no model."""
    if given.get("model_args"):
        return given
    with suppress(OSError, ValueError, KeyError):  # Loading the weights will say what is wrong.
        theirs = read_settings(RunFolder(str(given["init_from"])).config)
        if theirs.get("model") == "hdnnp":
            names = ["model_args", "valid_fraction"]
            names += [] if "targets" in given else ["targets", "loss_weights"]
            own = {name: value for name, value in given.items() if name != "model_args"}
            return overlaid({name: theirs[name] for name in names}, own) | {"model": "hdnnp"}
    return given
