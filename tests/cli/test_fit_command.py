"""What fit prints and leaves behind, and how it meets bad input."""

import re
import shutil

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctrain import InputError
from hpctrain.cli.main import COMMANDS, main
from hpctrain.settings.checking import make_settings
from hpctrain.settings.definitions import Settings
from hpctrain.settings.yaml_file import read_settings
from tests.support import PROGRAMS, hpctrain, python, write_h5
from tests.training import (
    assert_close,
    fit_here,
    flags,
    metrics,
    regression,
    saved_weights,
    summary,
    uneven_shards,
)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    uneven_shards(tmp_path / "data")
    return tmp_path


def test_only_rank_0_prints_and_the_folder_holds_the_run(here):
    words = flags(train="data", valid_fraction=0.2, epochs=7, print_epoch_loss=3, out="run")
    done = python("-m", "hpctrain.fit", *words, ranks=2)
    lines, run = done.stdout.splitlines(), here / "run"
    assert lines[0].startswith("Ranks: 2 | Backend: horovod | Threads: ")
    assert lines[1] == "Rows: 38 | Validation rows: 9 | Batch: 64 | Parameters: 4,546"
    epochs = re.findall(
        r"^Epoch: (\d+) \| Loss: (\S+) \| Rel. loss: (\S+) \| Valid", done.stdout, re.M
    )
    losses = [record["train_loss"] for record in metrics(run)]
    assert_close(
        np.array(epochs, float),
        [[e, losses[e - 1], losses[e - 1] / losses[0]] for e in (1, 3, 6)],
        1e-5,
    )
    assert re.fullmatch(r"Neural net training time: \d+\.\d\d s", lines[-3])
    assert re.fullmatch(r"Reading: \S+ s \| Computing: \S+ s \| Exchanging: \S+ s", lines[-2])
    assert lines[-1].startswith(f"Validation RMSE: {summary(run)['valid_rmse']:.4g}")
    assert ("\033" not in done.stdout, done.stderr) == (True, "")
    assert {k: summary(run)[k] for k in ("status", "ranks", "backend", "epochs", "train_loss")} == {
        "status": "finished",
        "ranks": 2,
        "backend": "horovod",
        "epochs": 7,
        "train_loss": losses[-1],
    }
    assert {path.name for path in run.iterdir()} == {
        "checkpoints", "comparison.json", "config.yaml", "files.jsonl", "metrics.jsonl",
        "model.pt",
        "report.html", "run.json", "summary.json",
    }  # fmt: skip


def test_the_saved_config_repeats_the_run_from_anywhere(here, monkeypatch):
    shutil.copy(PROGRAMS / "models.py", "my_models.py")
    own = {"model": "my_models.py:net", "model_args": ["width=5", "dropout=0.25"]}
    fit_here(train="d*/part*.h5", epochs=2, optimizer=["sgd", "momentum=0.9"], out="run", **own)
    assert set(read_settings(here / "run" / "config.yaml")) == set(Settings.model_fields)
    monkeypatch.chdir(here / "data")
    fit_here(out=here / "again", config=here / "run" / "config.yaml")
    assert summary(here / "again")["parameters"] == 32
    assert_close(saved_weights(here / "again"), saved_weights(here / "run"), 0)
    assert main(["predict", *flags(run=here / "run", data=".", out=here / "p.h5")]) == 0


@pytest.mark.parametrize(
    "content",
    [
        b"hidden: [5, 4]\nlr: 0.01\nshuffle: false\nactivation: tanh\nbatch_size: 9",
        b"\xef\xbb\xbf# mine\r\nHidden: 5 4\r\n\r\nLR: 1e-2\r\nshuffle: no\r\n"
        b"activation: Tanh\r\nbatch-size: 9\r\n",
        "hidden: 5, 4\nlr: 1.0d-2\nshuffle: Off\nactivation: tanh\n"
        "num_batches: 3\npatience:\n".encode("utf-16"),
        b'{"hidden": [5, 4], "lr": "0.01", "shuffle": false, "activation": "tanh", "valid": null}',
    ],
)  # fmt: skip
def test_settings_files_as_people_write_them_and_flags_win(here, content):
    (here / "settings.yaml").write_bytes(content)
    common = {"train": "data", "epochs": 1, "batch_size": 16}
    fit_here(**common, config="settings.yaml", out="a")
    fit_here(**common, hidden=[5, 4], lr=0.01, shuffle="false", activation="tanh", out="b")
    assert_close(saved_weights(here / "a"), saved_weights(here / "b"), 0)


def test_init_from_takes_weights_and_scaling(here):
    write_h5(here / "other.h5", **dict(zip("xy", (5 * v for v in regression(9)), strict=True)))
    fit_here(train="data", epochs=2, out="first")
    fit_here(train="other.h5", epochs=0, seed=3, init_from="first", out="second")
    for run in ("first", "second"):
        assert main(["predict", *flags(run=run, data="other.h5", out=f"{run}.h5")]) == 0
    with h5py.File("first.h5") as first, h5py.File("second.h5") as second:
        assert_close(first["prediction"][:], second["prediction"][:], 0)
    fit_here(2, train="data", hidden=5, init_from="first", out="third")


def spoil(here):
    (here / "text.h5").write_text("x,y\n1,2\n")
    (here / "cut.h5").write_bytes((here / "data" / "part0.h5").read_bytes()[:1500])
    write_h5(here / "uneven.h5", x=np.ones((4, 3)), y=np.ones((3, 2)))
    write_h5(here / "wide.h5", x=np.ones((4, 5)), y=np.ones((4, 2)))
    write_h5(here / "words.h5", x=[b"a", b"b"], y=np.ones(2))
    (here / "broken.py").write_text("import no_such_package")
    (here / "typo.yaml").write_text("epoch: 3")
    (here / "tabs.yaml").write_text("model_args:\n\twidth: 3")
    (here / "code.yaml").write_text("lr: !!python/object/apply:os.getpid []")
    (here / "bomb.yaml").write_text(
        "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": "dat"}, "dat.*Did you mean data"),
        ({"inputs": "xx"}, "part0.h5.*'xx'.*Did you mean x"),
        ({"train": "text.h5"}, "text.h5 is not an HDF5 file"),
        ({"train": "cut.h5"}, "cut.h5.*(cut short|truncated)"),
        ({"train": "uneven.h5"}, "uneven.h5.* 4.* 3"),
        ({"train": ["data", "wide.h5"]}, "wide.h5"),
        ({"valid": "wide.h5"}, r"\[3\] in the training data and \[5\] in the validation"),
        ({"train": "words.h5"}, "'x' holds text"),
        ({"train": "data/part1.h5"}, "has no rows"),
        ({"batchsize": 3}, "no flag --batchsize. Did you mean --batch_size"),
        ({"batch_size": 0}, "batch_size must be greater than or equal to 1, not '0'"),
        ({"batch_size": 4, "num_batches": 3}, "batch_size or num_batches, not both"),
        ({"lr": "inf"}, "lr must be a finite number"),
        ({"hidden": "wide"}, "hidden must be a valid integer, not 'wide'"),
        ({"activation": "rleu"}, "Did you mean relu"),
        ({"model": "hdnp"}, "model cannot be 'hdnp'. Did you mean hdnnp"),
        ({"optimizer": "adma"}, "adma.*adam"),
        ({"schedule": "cosine cool=3"}, "Did you mean cooldown"),
        ({"max_time": 60}, "max_time: '60' is not a time"),
        ({"model": "broken.py:net"}, "Cannot import the model.*no_such_package"),
        ({"model": "nowhere:net"}, "Cannot import the model nowhere:net"),
        ({"model": f"{PROGRAMS}/models.py:nett"}, "Did you mean net"),
        ({"model": f"{PROGRAMS}/models.py:net", "model_args": "widht=3"}, "Did you mean width"),
        ({"config": "typo.yaml"}, "no setting 'epoch'. Did you mean epochs"),
        ({"config": "tabs.yaml"}, "tabs.yaml, line 2.*Indent with spaces"),
        ({"config": "code.yaml"}, "code.yaml, line 1 is not valid"),
        ({"config": "bomb.yaml"}, "over 1,000,000 values"),
        ({"config": "missing.yaml"}, "Cannot read the settings file missing.yaml"),
        ({"out": "text.h5"}, "Cannot use .*text.h5 as out"),
        ({"out": "none"}, "Set out to a folder"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(here, capsys, settings, message):
    spoil(here)
    fit_here(2, **{"train": "data", "out": "run"} | settings)
    assert re.fullmatch(f"hpctrain: error: .*{message}.*\n", capsys.readouterr().err)
    assert not (here / "run").exists()


@pytest.mark.parametrize("mistake", [["--inputs", "xx"], ["--epoch", "3"]])
def test_many_ranks_report_bad_input_once(here, mistake):
    done = hpctrain("fit", "--train", "data", "--out", "run", *mistake, ranks=3, status=2)
    assert (done.stderr.count("Did you mean"), done.stderr.count("Traceback")) == (1, 0)


@given(
    st.sampled_from(sorted(set(Settings.model_fields) - {"optimizer_file"})),
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
        lambda inner: (
            st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
        ),
        max_leaves=4,
    ),
)
def test_any_value_gives_settings_that_stay_as_they_are_or_a_message(name, value):
    try:
        settings = make_settings({name: value})
    except InputError as error:
        assert name in str(error)
    else:
        assert repr(make_settings(settings.model_dump())) == repr(settings)


def test_help_answers_without_torch_or_mpi():
    script = f"""
import contextlib, sys
from hpctrain.cli.main import main
for words in [[], *([name] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
assert not {{"torch", "mpi4py.MPI"}} & set(sys.modules)
"""
    assert python("-c", script).stdout.count("usage: hpctrain") == 1 + len(COMMANDS)
