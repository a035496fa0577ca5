"""Reads the description of the potential from an input.nn."""

import os
from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement, product
from typing import NamedTuple

from hpctrain.atoms.chemistry import NUMBERS, SYMBOLS
from hpctrain.atoms.hdnnp.compact import NAMED_NEIGHBOURS, CompactFunction, compact_function
from hpctrain.atoms.hdnnp.runner2 import in_words_of_n2p2
from hpctrain.base.errors import InputError, listing
from hpctrain.base.keyword_file import KeywordFile, Line

INPUTS = ("numbers", "positions", "cell", "pbc", "numbers:lengths")  # the model's input fields
RADIAL, NARROW, WIDE = 2, 3, 9
ACTIVATIONS = "ltsprgcSeh"
CUTOFF_TYPES = range(9)
_MOST_FUNCTIONS = 5000  # for one element
_MOST_NODES = 10_000

_LACKING = {
    "use_electrostatics": "charges",
    "use_vdw": "dispersion correction",
    "vdw_type": "dispersion correction",
    "use_hamiltonian": "Hamiltonian",
    "use_atom_energies": "energies of single atoms as targets",
    "normalize_nodes": "normalised nodes",
    "element_nodes_short": "layers that differ between elements",
    "element_hidden_layers_short": "layers that differ between elements",
    "element_activation_short": "layers that differ between elements",
    "node_activation_short": "activations of single nodes",
    "pairsymfunction_short": "networks for pairs",
}
_GENERATIONS = "nnp_generation", "nnp_type", "nnp_gen", "nnp_type_gen"
_ONLY = {
    **dict.fromkeys(_GENERATIONS, ("2", "2g", "2g-hdnnp")),
    "nn_type": ("1",),
}


class SymmetryFunction(NamedTuple):
    """A symmetry function. Its fields come in the order by which n2p2 sorts them."""

    kind: int
    cutoff: float
    eta: float
    shift: float
    zeta: float
    sign: float  # lambda
    neighbours: tuple[int, ...]

    @property
    def parameters(self) -> tuple[object, ...]:
        """The words of its line in input.nn that follow the elements."""
        if self.kind == RADIAL:
            return self.eta, self.shift, self.cutoff
        return self.eta, self.sign, self.zeta, self.cutoff, self.shift


AnyFunction = SymmetryFunction | CompactFunction


class FunctionScaling(NamedTuple):
    """How symmetry functions are scaled: `by` "range", by "deviation", or not at all."""

    by: str | None
    centres: bool
    low: float
    high: float


class Description(NamedTuple):
    """A potential's symmetry functions, scaling and network layers.

    The dicts are keyed by atomic number, from the lowest. `lines` holds the lines of input.nn that
    were used, and is enough to build the same description again.
    """

    functions: dict[int, list[AnyFunction]]
    atom_energies: dict[int, float]
    cutoff_type: int
    cutoff_alpha: float
    scaling: FunctionScaling
    widths: list[int]
    activations: list[str]
    lines: list[str]


def read_description(input_nn: str | os.PathLike[str] | Sequence[str]) -> Description:
    """Read a description from the path of an input.nn, or from a list of its lines."""
    return describe(read_input_nn(input_nn))


def read_input_nn(input_nn: str | os.PathLike[str] | Sequence[str]) -> KeywordFile:
    if isinstance(input_nn, str | os.PathLike):
        return KeywordFile.read(input_nn, "the potential from")
    if not (isinstance(input_nn, Sequence) and all(isinstance(line, str) for line in input_nn)):
        raise InputError(f"input_nn must be the path of an input.nn, not {input_nn!r}.")
    return KeywordFile(input_nn, "input_nn")


def describe(file: KeywordFile) -> Description:
    """Return a file's description. The lines of RuNNer 2 are first rewritten in that file."""
    _refuse_what_is_lacking(file)
    file.lines = in_words_of_n2p2(file)
    elements = _elements(file)
    energies = dict.fromkeys(elements, 0.0)
    for line in file.every("atom_energy"):
        energies[_element(line, 0, list(NUMBERS.values()))] = line.number(1)
    # RuNNer's template always has use_atom_charges, which does nothing without electrostatics.
    file.every("remove_atom_energies", "use_short_nn", "use_atom_charges")
    cutoff = file.needed("cutoff_type")
    inner = file.get("cutoff_alpha")
    alpha = cutoff.number(1) if len(cutoff.words) > 1 else inner.number() if inner else 0.0
    if cutoff.whole() not in CUTOFF_TYPES or not 0 <= alpha < 1:
        raise cutoff.refusal("The types run from 0 to 8, and alpha from 0 to below 1.")
    return Description(
        _functions(file, elements),
        {element: energies[element] for element in elements},
        cutoff.whole(),
        alpha,
        _scaling(file),
        *_layers(file),
        [line.text for line in file.used()],
    )


def _refuse_what_is_lacking(file: KeywordFile) -> None:
    for key, allowed in _ONLY.items():
        if (line := file.get(key)) and line.word().lower() not in allowed:
            raise line.refusal(
                f"hdnnp is the short-range potential, without charges. It needs {key} {allowed[0]}."
            )
    for key, what in _LACKING.items():
        for line in file.every(key):
            if line.words[:1] != ["0"]:
                raise line.refusal(
                    f"hdnnp has no {what}. Remove {key}, or use a model of your own."
                )


def _elements(file: KeywordFile) -> list[int]:
    line, count = file.needed("elements"), file.get("number_of_elements")
    known = list(NUMBERS.values())
    elements = sorted({_element(line, index, known) for index in range(len(line.words) or 1)})
    if count and count.whole() != len(elements):
        raise count.refusal(f"The line with the elements has {len(elements)}.")
    return elements


def _element(line: Line, index: int, among: Sequence[int]) -> int:
    if (number := NUMBERS.get(line.word(index).lower())) not in among:
        kind = "among the file's elements" if number else "an element's symbol"
        raise line.refusal(f"{line.words[index]!r} is not {kind}.")
    assert number
    return number


def _functions(file: KeywordFile, elements: list[int]) -> dict[int, list[AnyFunction]]:
    found: dict[int, set[AnyFunction]] = {element: set() for element in elements}
    keys = "symfunction_short", "element_symfunction_short", "global_symfunction_short"
    for line in file.every(*keys):
        for centre, function in _of_line(line, elements):
            if function in found[centre]:
                raise line.refusal("An earlier line has the same function. Keep one.")
            found[centre].add(function)
            if len(found[centre]) > _MOST_FUNCTIONS:
                raise line.refusal(f"An element may have up to {_MOST_FUNCTIONS:,} functions.")
    if lacking := [SYMBOLS[element] for element in elements if not found[element]]:
        raise InputError(f"{file.name} has no symfunction_short line for {listing(lacking)}.")
    return {element: sorted(functions) for element, functions in found.items()}


def _of_line(line: Line, elements: list[int]) -> Iterator[tuple[int, AnyFunction]]:
    """Yield each centre element and symmetry function that a line defines.

    RuNNer's global and element lines leave out elements, and then stand for all of them.
    """
    at = 0 if line.key.startswith("global") else 1
    centres = [_element(line, 0, elements)] if at else elements
    if (kind := line.whole(at)) in NAMED_NEIGHBOURS and line.key == "symfunction_short":
        named = sorted(_element(line, 2 + n, elements) for n in range(NAMED_NEIGHBOURS[kind]))
        yield centres[0], compact_function(line, kind, tuple(named))
        return
    if kind not in (RADIAL, NARROW, WIDE):
        raise line.refusal(
            f"hdnnp has symmetry functions of types 2, 3 and 9, and not {kind}. Lines that start "
            "with symfunction_short may also have n2p2's types 20 to 25."
        )
    count = 1 if kind == RADIAL else 2
    neighbours = list(combinations_with_replacement(elements, count))
    if line.key == "symfunction_short":
        neighbours = [tuple(sorted(_element(line, at + 1 + n, elements) for n in range(count)))]
        at += count
    numbers = [line.number(index) for index in range(at + 1, len(line.words))]
    if kind == RADIAL and len(numbers) == 3:
        (eta, shift, cutoff), sign, zeta = numbers, 0.0, 0.0
    elif kind != RADIAL and len(numbers) in (4, 5):
        eta, sign, zeta, cutoff, shift = [*numbers, 0.0][:5]
    else:
        wanted = "eta, rs and rc" if kind == RADIAL else "eta, lambda, zeta, rc and perhaps rs"
        raise line.refusal(f"Type {kind} takes {wanted}.")
    if cutoff <= 0 or eta < 0 or abs(sign) > 1 or (kind != RADIAL and zeta < 1):
        raise line.refusal("It needs rc > 0, eta >= 0, lambda from -1 to 1, and zeta >= 1.")
    for centre, others in product(centres, neighbours):
        yield centre, SymmetryFunction(kind, cutoff, eta, shift, zeta, sign, others)


def _scaling(file: KeywordFile) -> FunctionScaling:
    by_range = file.switched_on("scale_symmetry_functions")
    centres = bool(file.switched_on("center_symmetry_functions"))
    # n2p2 looks at this key only without the other two.
    by_deviation = not (by_range or centres) and file.switched_on("scale_symmetry_functions_sigma")
    low, high = file.get("scale_min_short"), file.get("scale_max_short")
    ends = low.number() if low else 0.0, high.number() if high else 1.0
    if ends[0] >= ends[1]:
        raise InputError(f"In {file.name}, scale_min_short must be below scale_max_short.")
    centres = bool(centres or by_deviation)
    return FunctionScaling(
        "range" if by_range else "deviation" if by_deviation else None, centres, *ends
    )


def _layers(file: KeywordFile) -> tuple[list[int], list[str]]:
    count = file.needed("global_hidden_layers_short").whole()
    nodes, activations = file.needed("global_nodes_short"), file.needed("global_activation_short")
    widths = [nodes.whole(index) for index in range(len(nodes.words))]
    if len(widths) != count or not all(0 < width <= _MOST_NODES for width in widths):
        raise nodes.refusal(
            f"Give {count} widths, one for each hidden layer, up to {_MOST_NODES:,}."
        )
    if len(activations.words) != count + 1 or not set(activations.words) <= set(ACTIVATIONS):
        raise activations.refusal(
            f"Give {count + 1} of {listing(ACTIVATIONS)}: for the hidden layers and the output."
        )
    return widths, activations.words
