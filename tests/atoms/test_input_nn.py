"""An input.nn and an input.data mean what they mean to n2p2 and RuNNer."""

from pathlib import Path

import pytest

from hpctrain import DistributedTrainer, InputError
from hpctrain.atoms.hdnnp.description import read_description
from hpctrain.builders.subjects import with_presets
from hpctrain.optim.spec_parser import parse_optimizers, read_optimizer_lines
from hpctrain.runs import upgrade
from tests.training import summary

PLAIN = """\
elements H
cutoff_type 1
global_hidden_layers_short 1
global_nodes_short 3
global_activation_short t l
symfunction_short H 2 H 0.1 0.0 6
symfunction_short H 3 H H 0.2 -1 2 4
"""
RUNNER_2 = """\
nnp_generation 2
elements H
fc_cosine 1 0.0 6.0
fc_cosine 2 4.0
symfunction H 2 H 0.1 0.0 1
symfunction H 3 H H 0.2 -1 2 2
default_nodes 3
default_activation_nn t l
scale_feature_maps
use_energy
use_forces
model_type_short hdnn
"""
COURSE = "use_short_forces\nepochs 2\ntest_fraction 0.25\nrandom_seed 7\n"
NAMES = "targets", "epochs", "valid_fraction", "seed"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def given(text, **more):
    Path("input.nn").write_text(text)
    return {"model": "hdnnp", "model_args": {"input_nn": "input.nn"}, **more}


def taken(text, **more):
    found = with_presets(given(text, **more))
    assert with_presets(found) == found
    return [found.get(name) for name in NAMES]


def pack_dimers(command, marks, out="shards"):
    """Each dimer's energy is its row's number."""
    dimer = "begin {}\natom 0 0 0 H 0 0 1 0 0\natom {} 0 0 H 0 0 -1 0 0\nenergy {}\nend\n"
    rows = (dimer.format(mark and f"set={mark}", 1 + n / 10, n) for n, mark in enumerate(marks))
    Path("input.data").write_text("".join(rows))
    command("pack", "input.data", "--out", out, "--shard_rows", 5)


def test_the_course_of_training_is_the_files_unless_a_setting_says_otherwise():
    assert taken(PLAIN) == [["energy"], None, None, None]
    assert taken(PLAIN + COURSE) == [["energy", "forces"], 2, 0.25, 7]
    flags = {"targets": ["energy"], "epochs": 5, "valid_fraction": 0, "seed": 0}
    assert taken(PLAIN + COURSE, **flags) == list(flags.values())
    for other in ({"valid": "test"}, {"folds": 3}):
        assert taken(PLAIN + COURSE, **other)[2] is None
    assert taken(PLAIN + "test_fraction 1e-06")[2] is None
    assert taken(RUNNER_2)[0] == ["energy", "forces"]


def test_what_may_surprise_is_said(caplog):
    DistributedTrainer(**given(PLAIN + "epochs 1\nenergy_threshold 100\nconv_energy 2"))
    forces, thresholds = caplog.messages
    assert "only the energies are fitted" in forces and "beyond energy_threshold" in thresholds


@pytest.mark.parametrize(
    ("text", "same"),
    [
        (RUNNER_2, "scale_symmetry_functions"),
        (PLAIN + "use_atom_charges\nnnp_type 2", ""),
        (PLAIN + "scale_min_short_atomic -1", "scale_min_short -1"),
        (
            PLAIN + "center_symmetry_functions\nscale_symmetry_functions_sigma",
            "center_symmetry_functions",
        ),
        (
            PLAIN + "scale_symmetry_functions\nscale_symmetry_functions_sigma",
            "scale_symmetry_functions",
        ),
    ],
)
def test_other_words_for_the_same_potential(text, same):
    found = read_description(text.splitlines())
    assert found[:-1] == read_description((PLAIN + same).splitlines())[:-1]
    assert read_description(found.lines) == found


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (PLAIN + "nnp_gen 4", "without charges"),
        (PLAIN + "use_old_weights_short", "--init_from"),
        (PLAIN + "fix_weights", "trains all weights"),
        (PLAIN + "test_fraction 10", "line 8 .* from 0 to below 1"),
        (RUNNER_2.replace("generation 2", "generation 4"), "without charges"),
        (RUNNER_2.replace("fc_cosine 2", "fc_hypertangent 2"), "line 4 .* RuNNer 2's cutoff"),
        (RUNNER_2.replace("2 4.0", "2 1.0 4.0"), "one ratio of their radii"),
        (RUNNER_2.replace("H 2 H", "H 22 H"), "RuNNer 2's functions"),
        (RUNNER_2.replace("0.0 1\n", "0.0 3\n"), "has the number 3"),
        (RUNNER_2.replace("use_energy", ""), "Add use_energy"),
        (RUNNER_2 + "element_nodes H 5", "does not know this key"),
    ],
)
def test_what_would_be_another_potential_or_fit_is_refused(text, words):
    with pytest.raises(InputError, match=words):
        taken(text)


def test_eta_is_held_without_both_keys_of_its_growth():
    Path("input.nn").write_text("kalman_type 0\nkalman_eta 0.1\nkalman_etamax 1")
    held = parse_optimizers(["kalman form=standard eta=0.1 etamax=0.1"])
    assert parse_optimizers(read_optimizer_lines("input.nn")) == held


def split(*data, **more):
    """The rows that are trained on, and those that are validated on."""
    seen = {True: set(), False: set()}

    def objective(model, batch):
        seen[model.training] |= set(map(int, batch["energy"].flatten().tolist()))
        return (batch["energy"] - next(model.parameters()).sum()).square()

    settings = given(PLAIN + COURSE, objective=objective, epochs=1, report=False, **more)
    DistributedTrainer(**settings).fit(*data)
    return seen[True], seen[False] - seen[True]


def test_structures_stay_in_the_set_that_their_file_names(command):
    pack_dimers(command, ["test", "train", ""] * 4)
    test, train, free = (set(range(start, 12, 3)) for start in range(3))
    trained, held = split("shards")
    assert trained > train and held > test and len(held & free) == 1 and len(trained) == 7
    assert split("shards", valid_fraction=0) == (train | free, test)
    trained, held = split("shards", folds=2)
    assert trained | held == train | free and len(held) == 4
    pack_dimers(command, ["", ""], "plain")
    assert split("shards", "plain")[0] == train | free
    assert split(["plain", "shards"], valid_fraction=0)[0] == train | free | {0}


def test_a_run_that_took_no_course_from_its_file_resumes_as_it_began(command, caplog):
    pack_dimers(command, [""] * 8)
    former = {"targets": ["energy", "forces"], "seed": 0, "valid_fraction": 0, "epochs": 1}
    settings = given(PLAIN + COURSE.removeprefix("use_short_forces"), out="run", report=False)
    DistributedTrainer(**settings, **former).fit("shards")
    DistributedTrainer(**settings).fit("shards")
    assert [summary(Path("run"))[name] for name in ("epochs", "train_rows")] == [2, 8]
    assert "keeps the targets, seed" in caplog.text


def test_a_stored_potential_keeps_its_scaling_by_sigma():
    lines = [*PLAIN.splitlines(), "center_symmetry_functions", "scale_symmetry_functions_sigma"]
    settings = {"model": "hdnnp", "model_args": {"input_nn": lines}}
    saved = upgrade.model({"format": 3, "settings": settings})
    scaling = read_description(saved["settings"]["model_args"]["input_nn"]).scaling
    assert (scaling.by, scaling.centres) == ("deviation", True)
