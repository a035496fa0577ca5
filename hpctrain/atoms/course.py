"""Reads what an input.nn says of the course of training: its targets, epochs, split and seed."""

from typing import Any, NamedTuple

from hpctrain.base.keyword_file import KeywordFile, Line

_NUMBERS = {"epochs": "epochs", "random_seed": "seed"}
# n2p2 draws for each structure, so people write a tiny fraction to hold out none.
_LEAST_FRACTION = 1e-4
# RuNNer leaves out the structures or forces that are beyond these.
_THRESHOLDS = ("energy_threshold", "force_threshold", "bond_threshold", "max_energy", "max_force")
_OTHER_FITS = {
    "fix_weights": "trains all weights",
    "update_single_element": "trains the networks of all elements",
    "use_damping": "adds no damping to the errors",
}


class Course(NamedTuple):
    """The course of training in an input.nn.

    Attributes:
        settings: Our settings for its targets, epochs, test fraction and seed.
        goes_on: The line that asks to start from earlier weights or scaling, if any.
        other_fits: The lines that ask for a fit that we lack, each with its refusal's words.
        thresholds: The keys by which RuNNer would leave out data.
    """

    settings: dict[str, Any]
    goes_on: Line | None
    other_fits: list[tuple[Line, str]]
    thresholds: list[str]

    def require_possible(self, has_init_from: bool) -> None:
        if self.goes_on and not has_init_from:
            raise self.goes_on.refusal(
                "Name the folder of those files with --init_from, or remove the line."
            )
        for line, reason in self.other_fits:
            raise line.refusal(reason)


def course_of(file: KeywordFile) -> Course:
    forces = [file.switched_on(key) for key in ("use_short_forces", "use_forces")]
    settings: dict[str, Any] = {"targets": ["energy", "forces"] if any(forces) else ["energy"]}
    for key, name in _NUMBERS.items():
        if line := file.get(key):
            if line.whole() < 0:
                raise line.refusal("It must not be negative.")
            settings[name] = line.whole()
    if line := file.get("test_fraction"):
        if not 0 <= line.number() < 1:
            raise line.refusal("It must be from 0 to below 1.")
        if line.number() >= _LEAST_FRACTION:
            settings["valid_fraction"] = line.number()
    old = [file.switched_on(key) for key in ("use_old_weights_short", "use_old_scaling")]
    other_fits = [
        (line, f"hdnnp {instead}. Remove {key}.")
        for key, instead in _OTHER_FITS.items()
        if (line := file.switched_on(key))
    ]
    if not file.switched_on("use_energy") and forces[1]:  # in RuNNer 2's words
        other_fits.append((forces[1], "hdnnp always fits the energies too. Add use_energy."))
    return Course(
        settings,
        old[0] or old[1],
        other_fits,
        [line.key for line in file.every(*_THRESHOLDS)],
    )
