"""Names that YAML would take for numbers, dates or truths stay as they were written."""

import json
from pathlib import Path

import numpy as np
import pytest

from hpctrain import InputError
from hpctrain.cli.flags import add_settings, given_settings
from hpctrain.cli.parser import Parser
from hpctrain.settings.checking import make_settings
from hpctrain.settings.definitions import Settings
from hpctrain.settings.yaml_file import NAMING, parse, read_settings, to_text
from hpctrain.sweep.opening import open_sweep
from hpctrain.sweep.trials import settings_of
from tests.support import write_h5
from tests.sweeping import column

pytestmark = pytest.mark.usefixtures("project")
NAMES = ["007", "7", "1.10", "1e3", "0x1F", "1_000", "+1", ".inf", "true", "False", "2025-31-01"]


def from_flags(*words):
    parser = Parser("fit")
    add_settings(parser)
    return make_settings(given_settings(parser.parse_args(words)))


@pytest.mark.parametrize("name", [*NAMES, "2025-01-31T10:00:00"])
def test_a_file_gives_names_as_written_and_the_saved_settings_keep_them(name):
    lines = ["Init-From: @", "out: @", "train: [@]", "inputs: @", "lengths:\n  @: @"]
    Path("a.yaml").write_text("\n".join([*lines, "optimizer_of:\n  @: 1"]).replace("@", name))
    settings, path = from_flags("--config", "a.yaml"), str(Path(name).absolute())
    assert (settings.init_from, settings.out, settings.train) == (path, path, [path])
    assert (settings.inputs, settings.lengths) == ([name], {name: name})
    assert settings.optimizer_of == {name: 1}
    Path("b.yaml").write_text(to_text(settings.model_dump()))
    assert make_settings(read_settings(Path("b.yaml"))) == settings


@pytest.mark.parametrize("name", NAMES)
def test_flags_give_names_as_written(name):
    for words in ([f"{name}={name}", f"{name}=1"], [f"{{{name}: {name}}}", f"{{{name}: 1}}"]):
        settings = from_flags("--inputs", name, "--lengths", words[0], "--optimizer_of", words[1])
        assert (settings.lengths, settings.optimizer_of) == ({name: name}, {name: 1})


def test_every_setting_that_holds_names_is_known_to_the_reader_of_yaml():
    def holds_names(setting, value):  # only a name is refused for this reason
        try:
            make_settings({setting: value})
        except InputError as error:
            return "NUL character" in str(error)

    values = ("\0", {"key": "\0"})
    found = {name for name in Settings.model_fields if any(holds_names(name, v) for v in values)}
    assert found == set(NAMING)


def test_the_models_arguments_keep_their_types():
    text = "model_args: {a: 007, b: 1e3, c: true, out: [1.10], e: '007', f: 2025-31-01, g: }"
    expected = {"a": 7, "b": 1e3, "c": True, "out": [1.1], "e": "007", "f": "2025-31-01", "g": None}
    assert repr(parse(text, "text")) == repr({"model_args": expected})
    words = ["a=007", "b=1e3", "c=true", "out=[1.10]", "e='007'", "f=2025-31-01", "g="]
    assert repr(from_flags("--model", "a:b", "--model_args", *words).model_args) == repr(expected)


SWEEP = "train: data.h5\nvalid_fraction: 0.2\nepochs: 1\nlr: 1e-2\ntargets: 1.10\nout: 1e3\n"


@pytest.fixture
def numbered_fields(project):
    widths = {"007": 2, "7": 3, "1.10": 1}
    write_h5(Path("data.h5"), **{name: np.eye(10, width) for name, width in widths.items()})


@pytest.mark.usefixtures("numbered_fields")
def test_a_sweep_trains_on_the_fields_as_written_and_notices_another_spelling(command):
    Path("s.yaml").write_text(f"{SWEEP}sweep: {{Inputs: [007, 7]}}")
    command("sweep", "run", "s.yaml")
    assert column("inputs", "1e3") == ["007", "7"]
    sweep = open_sweep(Path("1e3"), to_train=False)
    assert [settings_of(sweep, number).inputs for number in (0, 1)] == [["007"], ["7"]]
    assert read_settings(Path("1e3/best.yaml"))["targets"] == ["1.10"]
    Path("s.yaml").write_text(f"{SWEEP}sweep: {{Inputs: [007, 07]}}")
    assert 'inputs was 7 and is now "07"' in command("sweep", "status", "s.yaml", status=2)


def test_a_sweep_stores_the_numbers_that_the_release_stored(command, monkeypatch):
    monkeypatch.setenv("PATH", "")
    Path("s.yaml").write_text(
        "train: 2025\nvalid_fraction: .20\nout: 12\nsweep: {lr: [1e-3], inputs: [7, 1.5]}\n"
        "slurm: {account: 0123, exclusive: true, max_running: 02}"
    )
    script = command("sweep", "submit", "s.yaml", "--dry_run")
    stored = json.loads(Path("12/sweep.json").read_text())
    assert stored["settings"] == {"train": 2025, "valid_fraction": 0.2}
    assert stored["grid"] == {"lr": [0.001], "inputs": [7, 1.5]}
    assert {"--account=0123", "--exclusive", "--array=0-1%2"} <= set(script.split())
