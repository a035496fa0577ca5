"""Writes hdnnp as the files that n2p2 and LAMMPS read."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from hpctrain.atoms.chemistry import SYMBOLS
from hpctrain.atoms.hdnnp.description import Description, FunctionScaling
from hpctrain.atoms.hdnnp.element import ElementNetwork, is_constant
from hpctrain.atoms.hdnnp.potential import HDNNP
from hpctrain.atoms.n2p2.files import INPUT_NN, SCALING, weights_name

MARK = "# Exported by hpctrain."  # the first line of input.nn
# n2p2 divides by a function's range. A constant one gets this, which still lets LAMMPS warn.
_NARROW = 2.0**-10


@torch.no_grad()
def write_potential(folder: Path, model: HDNNP, description: Description, notes: list[str]) -> None:
    """Write the files into a folder. `notes` are further lines for the start of input.nn."""
    _write(folder / INPUT_NN, [MARK, *notes, *_keys(model, description)])
    scaling = ["# element, function, least, greatest, mean, deviation"]
    for place, (element, network) in enumerate(model.by_element.items(), 1):
        statistics, weights = _without_constants(network, description.scaling)
        scaling += (_line(place, n, *row) for n, row in enumerate(statistics.tolist(), 1))
        numbers = torch.cat([values.t().flatten() for values in weights]).tolist()
        _write(folder / weights_name(element), map(repr, numbers))
    _write(folder / SCALING, scaling)


def _keys(model: HDNNP, description: Description) -> Iterator[str]:
    """Yield input.nn in n2p2's own spelling, whichever program's the run was described in."""
    symbols = [SYMBOLS[element] for element in description.functions]
    yield _line("number_of_elements", len(symbols))
    yield _line("elements", *symbols)
    for symbol, energy in zip(symbols, model.atom_energies.tolist(), strict=True):
        yield _line("atom_energy", symbol, energy)
    yield from ("mean_energy 0", _line("conv_energy", 1 / model.output_scale.item()))
    yield "conv_length 1"
    yield _line("cutoff_type", description.cutoff_type, description.cutoff_alpha)
    by, centres, low, high = description.scaling
    if by:
        yield "scale_symmetry_functions" if by == "range" else "scale_symmetry_functions_sigma"
    if centres and by != "deviation":  # which centres anyway, and with this key would do no more
        yield "center_symmetry_functions"
    yield from (_line("scale_min_short", low), _line("scale_max_short", high))
    yield _line("global_hidden_layers_short", len(description.widths))
    yield _line("global_nodes_short", *description.widths)
    yield _line("global_activation_short", *description.activations)
    for symbol, functions in zip(symbols, description.functions.values(), strict=True):
        for one in functions:
            neighbours = (SYMBOLS[element] for element in one.neighbours)
            yield _line("symfunction_short", symbol, one.kind, *neighbours, *one.parameters)


def _without_constants(
    network: ElementNetwork, scaling: FunctionScaling
) -> tuple[Tensor, list[Tensor]]:
    """Return the functions' statistics and the weights, so that n2p2 scales as the network does.

    The network takes the extent of a constant function for 1. In the files it is `_NARROW`, and
    the first layer makes up for that.
    """
    buffers = network.lowest, network.highest, network.mean, network.deviation
    statistics = torch.stack(buffers, 1).double()
    weights = [values.double().clone() for values in network.layers.parameters()]
    if scaling.by:
        extent = network.highest - network.lowest if scaling.by == "range" else network.deviation
        constant = is_constant(extent, network.highest)
        statistics[constant, 1] = statistics[constant, 0] + _NARROW
        statistics[constant, 3] = _NARROW
        matrix, biases = weights[:2]
        biases += matrix[:, constant].sum(1) * scaling.low * (1 - _NARROW)
        matrix[:, constant] *= _NARROW
    return statistics, weights


def _line(*words: object) -> str:
    return " ".join(map(str, words))  # A float's text is exact.


def _write(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
