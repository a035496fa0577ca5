"""Weights that other programs have saved: a state dict in a `.pt` or `.safetensors` file."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from hpctrain.base.errors import InputError, file_errors
from hpctrain.base.torch_compat import is_sharded, uncompiled_name
from hpctrain.distributed.shares import InPieces
from hpctrain.models.scaled import State
from hpctrain.runs import share_files
from hpctrain.runs.frozen_weights import FrozenWeights

# Where training scripts, Lightning and DeepChem keep the weights in a checkpoint.
_HOLDERS = ("state_dict", "model_state_dict", "model")


def read_weights(path: Path) -> State:
    """Read a file of weights. It is a `model.pt` if it has the keys `format` and `weights`."""
    with file_errors(f"Cannot read init_from {path}"), path.open("rb") as file:
        if path.suffix.lower() == ".safetensors":
            return _read_safetensors(path)
        try:
            # Mapped, a file that is larger than the memory can be handed out tensor by tensor.
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        except Exception:  # torch meets other content with errors of many types
            content = None
    if not isinstance(content, Mapping):
        raise InputError(
            f"init_from {path} holds no plain state dict, and hpctrain runs no pickled code. Save "
            "one with torch.save(model.state_dict(), path), or give a run's folder."
        )
    if {"format", "model", "progress"} <= content.keys() and content.get("frozen"):
        content = FrozenWeights(path.parent).put_back(dict(content))
    if "format" in content and content.get("shares"):
        run = path.parent.parent if "progress" in content else path.parent
        share_files.require_whole(content["shares"], run)
        content = share_files.put_back(dict(content), run)
    holders = (content[key] for key in _HOLDERS if isinstance(content.get(key), Mapping))
    return dict(next(holders, content))


def _read_safetensors(path: Path) -> State:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except SafetensorError as error:
        raise InputError(
            f"init_from {path} is cut short or no safetensors file ({error}). Fetch it again."
        ) from None


def named_like(weights: State, ours: State) -> tuple[State, list[str]]:
    """Remove a prefix that a wrapper has put before the weights' names, such as DDP's `module.`.

    Tied weights get all the names that they have in `ours`. Also return the names of the wrapper's
    other tensors, which are left out.
    """
    weights = {uncompiled_name(str(name)): values for name, values in weights.items()}
    names = [name for name, values in weights.items() if isinstance(values, Tensor | InPieces)]
    # The file may lack a tied weight's first name.
    first = next((name for name, values in ours.items() if isinstance(values, Tensor)), "")
    aliases = next((tied for tied in _tied_names(ours) if first in tied), [first])
    wanted = next((a for a in aliases if any(f".{n}".endswith(f".{a}") for n in names)), first)
    prefixes = [name.removesuffix(wanted) for name in names if f".{name}".endswith(f".{wanted}")]
    whole = [prefix for prefix in prefixes if all(name.startswith(prefix) for name in names)]
    if not whole and len(prefixes) != 1:  # as for a teacher and a student
        return _with_tied(weights, ours), []
    prefix = min(whole or prefixes)
    inside = {
        n.removeprefix(prefix): values for n, values in weights.items() if n.startswith(prefix)
    }
    return _with_tied(inside, ours), [name for name in names if not name.startswith(prefix)]


def _with_tied(weights: State, ours: State) -> State:
    """Add the other names of the weights that the model ties, which safetensors stores once."""
    added: State = {}
    for tied in _tied_names(ours):
        if stored := [name for name in tied if name in weights]:
            added |= {name: weights[stored[0]] for name in tied if name not in weights}
    return weights | added


def _tied_names(weights: State) -> list[list[str]]:
    """Return each group of names that stand for one tensor."""
    groups: dict[object, list[str]] = {}
    for name, values in weights.items():
        if is_sharded(values):  # which `ours` holds as the parameter itself
            groups.setdefault(id(values), []).append(name)
        elif (
            type(values) in (Tensor, nn.Parameter)
            and values.layout == torch.strided
            and values.data_ptr()
        ):
            place = values.data_ptr(), values.shape, values.stride(), values.dtype
            groups.setdefault(place, []).append(name)
    return [names for names in groups.values() if len(names) > 1]
