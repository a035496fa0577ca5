"""Loads the potential in a folder of n2p2's or RuNNer's files into hdnnp."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hpctrain.atoms.chemistry import SYMBOLS
from hpctrain.atoms.hdnnp.description import Description, describe, read_description
from hpctrain.atoms.hdnnp.element import ElementNetwork, is_constant
from hpctrain.atoms.hdnnp.potential import HDNNP
from hpctrain.atoms.n2p2.files import INPUT_NN, NORMALISATION, SCALING, weights_name
from hpctrain.base.errors import InputError, file_errors
from hpctrain.base.keyword_file import KeywordFile
from hpctrain.base.log import logger
from hpctrain.base.options import as_float
from hpctrain.settings.definitions import Settings

# What weights are learnt for, by the fields of `Description`.
_SHAPING = {
    "functions": "symmetry functions",
    "cutoff_type": "cutoff function",
    "cutoff_alpha": "cutoff function",
    "scaling": "scaling",
    "widths": "layers",
    "activations": "activations",
}


def start_from(settings: Settings, model: nn.Module, warns: bool) -> None:
    """Load the folder that `init_from` names into a model that has adapted to its data."""
    if not isinstance(model, HDNNP):
        raise InputError("It holds a potential of n2p2 or RuNNer. Set model to hdnnp.")
    of_data = {one: one.mean.clone() for one in model.by_element.values() if one.highest.any()}
    load_potential(Path(str(settings.init_from)), model, description_in(settings))
    outside = [(mean < one.lowest) | (mean > one.highest) for one, mean in of_data.items()]
    if warns and torch.cat(outside).double().mean() > 0.5:
        logger.warning(
            "Most symmetry functions of the data are outside their range in init_from. Are both in "
            "the same units? If not, give pack --units."
        )


def description_in(settings: Settings) -> Description:
    lines: Any = settings.model_args["input_nn"]
    return read_description(lines)


@torch.no_grad()
def load_potential(folder: Path, model: HDNNP, ours: Description) -> None:
    """Make a model that was built from the description `ours` compute the folder's potential."""
    file = KeywordFile.read(folder / INPUT_NN, "the potential from")
    theirs = describe(file)
    for field, what in _SHAPING.items():
        if getattr(theirs, field) != getattr(ours, field):
            raise InputError(
                f"{file.name} and input_nn differ in their {what}. Leave input_nn out."
            )
    statistics = _statistics(folder / SCALING, theirs, file)
    for element, network in model.by_element.items():
        buffers = network.lowest, network.highest, network.mean, network.deviation
        for buffer, column in zip(buffers, statistics[element].T, strict=False):
            buffer.copy_(column)
        _load_weights(folder / weights_name(element), network)
    mean_energy, output_scale = _normalisation(file)
    energies = [energy + mean_energy for energy in theirs.atom_energies.values()]
    model.atom_energies.copy_(torch.tensor(energies, dtype=torch.float64))
    if theirs.activations[-1] != "l":
        model.output_scale.fill_(output_scale)
        return
    # The model keeps the scale that suits its data, since the optimizers' settings assume that.
    for network in model.by_element.values():
        network.multiply_output(output_scale / model.output_scale)


def _normalisation(file: KeywordFile) -> tuple[float, float]:
    """Return the energy added to each atom's, and the energy that an output of 1 stands for.

    `conv_length` scales distances and the functions' parameters alike, and so drops out.
    """
    if not file.every(*NORMALISATION):
        return 0.0, 1.0
    mean, per_energy, _ = map(file.needed, NORMALISATION)
    if per_energy.number() <= 0:
        raise per_energy.refusal("It must be above 0.")
    return mean.number(), 1 / per_energy.number()


def _statistics(path: Path, description: Description, file: KeywordFile) -> dict[int, Tensor]:
    """Return for each element its functions' least, greatest and mean values, and any deviation."""
    rows = _rows(path, "It comes from nnp-scaling, or from RuNNer's mode 2.")
    if rows and len(rows[-1]) == 2:  # RuNNer ends with the range of the energies.
        rows.pop()
        _require_read_alike(description, file)
    counts = [len(functions) for functions in description.functions.values()]
    places = [[e + 1, n + 1] for e, count in enumerate(counts) for n in range(count)]
    if [row[:2] for row in rows] != places:
        raise InputError(
            f"{path} does not list the {len(places):,} symmetry functions of {file.name}. "
            "Are they files of the same potential?"
        )
    by = description.scaling.by
    columns = 6 if by == "deviation" else 5
    if min(map(len, rows)) < columns or not all(math.isfinite(v) for row in rows for v in row):
        raise InputError(f"Each line of {path} needs {columns} numbers.")
    table = torch.tensor([[*row, 0.0][2:6] for row in rows], dtype=torch.float64)
    lowest, highest, _, deviation = table.T
    extent = highest - lowest if by == "range" else deviation
    if by and (constant := is_constant(extent, highest)).any():
        element, number = places[int(constant.nonzero()[0])]
        raise InputError(
            f"By {path}, function {number} of {SYMBOLS[list(description.functions)[element - 1]]} "
            "is constant, and so cannot be scaled. Train without that function."
        )
    return dict(zip(description.functions, table.split(counts), strict=True))


def _require_read_alike(description: Description, file: KeywordFile) -> None:
    """Refuse the lines that RuNNer passed over in training, and that n2p2 and we would apply."""
    if description.scaling[:2] == ("range", True) and description.scaling[2:] != (0, 1):
        raise InputError(
            "RuNNer does not apply scale_min_short and scale_max_short to centred functions, "
            f"and hdnnp does. Remove those lines from {file.name}."
        )
    if any(description.atom_energies.values()) and not file.switched_on("remove_atom_energies"):
        raise InputError(
            "RuNNer does not apply atom_energy without remove_atom_energies, and hdnnp does. "
            f"Remove the atom_energy lines from {file.name}."
        )


def _load_weights(path: Path, network: ElementNetwork) -> None:
    """Load each layer's transposed matrix and then its biases, from the file's first column."""
    advice = "Copy the weights of the epoch that you want to that name."
    numbers = torch.tensor([row[0] for row in _rows(path, advice)], dtype=torch.float64)
    sizes = [values.numel() for values in network.layers.parameters()]
    if len(numbers) != sum(sizes):
        raise InputError(
            f"{path} has {len(numbers):,} weights, and {INPUT_NN} describes {sum(sizes):,}. "
            "Are they files of the same potential?"
        )
    if not numbers.isfinite().all():
        raise InputError(f"A line of {path} does not start with a number.")
    for values, piece in zip(network.layers.parameters(), numbers.split(sizes), strict=True):
        values.t().copy_(piece.view(values.t().shape))


def _rows(path: Path, advice: str) -> list[list[float]]:
    """Return the numbers on each line that has words, with NaN for any other word."""
    with file_errors(f"Cannot read {path}", advice):
        text = path.read_text("utf-8-sig", errors="replace")
    lines = (line.partition("#")[0].split() for line in text.splitlines())
    return [list(map(as_float, words)) for words in lines if words]
