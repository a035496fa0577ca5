"""Rewrites an input.nn of RuNNer 2 in n2p2's words, where it describes what hdnnp has."""

from collections.abc import Iterator

from hpctrain.base.keyword_file import KeywordFile, Line

_RENAMED = {
    "default_nodes": "global_nodes_short",
    "default_activation_nn": "global_activation_short",
    "scale_feature_maps": "scale_symmetry_functions",
    "center_feature_maps": "center_symmetry_functions",
}
_CUTOFF_TYPES = {"fc_hard": 0, "fc_cosine": 1}
_VALUES_OF_TYPE = {2: 6, 3: 8}  # RuNNer 2 numbers its other functions unlike n2p2.
# How the keys start that n2p2 reads alike, or that bear on neither the potential nor its data.
_KNOWN = (
    *("nnp_generation", "elements", "number_of_elements", "atom_energy", "remove_atom_energies"),
    *("use_energy", "use_forces", "test_fraction", "epochs", "random_seed", "bond_threshold"),
    *("opt", "batchsize_", "energy_fraction", "force_fraction", "force_update_scaling"),
    *("repeated_energy_update", "loss_threshold_", "cost_", "write_", "calculate_", "check_"),
    *("runner_mode", "verbosity", "max_ram_size", "dont_use_old_", "feature_map_default"),
    *("feature_extrapolation_", "elec_method", "qeq_method", "electrostatics_precision"),
)


def in_words_of_n2p2(file: KeywordFile) -> list[Line]:
    """Return the file's lines, rewritten if they are RuNNer 2's. Each keeps its place."""
    cutoffs = [line for line in file.lines if line.key.startswith("fc_")]
    if not cutoffs:
        for line in file.lines:
            if line.key in _RENAMED:
                raise line.refusal("That is RuNNer 2's key, so add a cutoff such as fc_cosine.")
        return file.lines
    forms = [_cutoff(line) for line in cutoffs]
    radii: dict[int, float] = {}
    for line, (kind, alpha, radius) in zip(cutoffs, forms, strict=True):
        if (kind, alpha) != forms[0][:2]:
            raise line.refusal("All cutoffs of hdnnp have one kind and one ratio of their radii.")
        if radii.setdefault(line.whole(), radius) != radius:
            raise line.refusal("An earlier cutoff has the same number.")
    others = (new for line in file.lines if line not in cutoffs for new in _rewritten(line, radii))
    return [_as(cutoffs[0], "cutoff_type", *forms[0][:2]), *others]


def _cutoff(line: Line) -> tuple[int, float, float]:
    """Return n2p2's number of the cutoff function, its alpha, and its radius."""
    if line.key not in _CUTOFF_TYPES:
        raise line.refusal(
            f"Of RuNNer 2's cutoff functions, hdnnp has {' and '.join(_CUTOFF_TYPES)}."
        )
    inner, outer = [0.0, 0.0, *map(line.number, range(1, len(line.words)))][-2:]
    if len(line.words) > 3 or not 0 <= inner < outer:
        raise line.refusal("It takes a number, perhaps an inner radius, and a larger outer one.")
    return _CUTOFF_TYPES[line.key], inner / outer, outer


def _rewritten(line: Line, radii: dict[int, float]) -> Iterator[Line]:
    if line.key == "symfunction_short":
        if _VALUES_OF_TYPE.get(line.whole(1)) != len(line.words):
            raise line.refusal(
                "Of RuNNer 2's functions, hdnnp has type 2 with eta and rs, and type 3 with eta, "
                "lambda and zeta. The number of a cutoff follows those."
            )
        if (cutoff := line.whole(len(line.words) - 1)) not in radii:
            raise line.refusal(f"No line such as fc_cosine has the number {cutoff}.")
        yield _as(line, line.key, *line.words[:-1], radii[cutoff])
    elif line.key in _RENAMED:
        if line.key == "default_nodes":
            yield _as(line, "global_hidden_layers_short", len(line.words))
        if line.key == "default_activation_nn" and set(line.words) - {"t", "l"}:
            raise line.refusal("Of RuNNer 2's activations, hdnnp knows t and l.")
        yield _as(line, _RENAMED[line.key], *line.words)
    elif line.key.startswith(_KNOWN) or line.text.lower().split() == ["model_type_short", "hdnn"]:
        yield line
    else:
        raise line.refusal(
            "hdnnp does not know this key in a file of RuNNer 2. Remove it, unless it changes the "
            "potential or what that is fitted to."
        )


def _as(line: Line, key: str, *values: object) -> Line:
    words = list(map(str, values))
    return Line(key, words, " ".join([key, *words]), line.place)
