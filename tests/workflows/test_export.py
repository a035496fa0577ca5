"""Models that leave the toolkit: `export` and `load_model`."""

import re
import resource
import shutil
import warnings

import h5py
import numpy as np
import pytest
import torch

from hpctrain import DistributedTrainer, InputError, load_model
from hpctrain.cli.main import main
from tests.programs import exportable
from tests.support import PROGRAMS, ROOT, hpctrain, python, write_h5
from tests.training import fit_here, flags, regression

MODELS = PROGRAMS / "exportable.py"
SUFFIXES = {"torchscript": ".pt", "onnx": ".onnx", "pt2": ".pt2"}
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


def command(name, status=0, **options):
    assert main([name, *flags(**options)]) == status


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    x, y = regression(9)
    random = np.random.default_rng(1)
    return write_h5(
        tmp_path_factory.mktemp("data") / "rows.h5",
        x=x * [1, 2, 0.5] + 20, y=y * 30 - 100, z=x[:, 0], f=x,
        field=random.normal(3, 2, (9, 2, 5)), kind=np.arange(9) % 3,
    )  # fmt: skip


@pytest.fixture
def trained(data, tmp_path):
    def fit(name="run", **settings):
        if "model" in settings:
            settings["model"] = f"{MODELS}:{settings['model']}"
        fit_here(train=data, out=tmp_path / name, epochs=2, print_loss=False, **settings)
        return tmp_path / name

    return fit


@pytest.mark.slow
def test_exports_match_predict_in_a_program_without_hpctrain(data, trained, tmp_path):
    several = {"inputs": ["field", "kind"], "targets": ["y", "z"]}
    runs = {
        "mlp": (trained("mlp", activation="tanh"), ["x"]),
        "mlps": (trained("mlps", activation="linear", **several), several["inputs"]),
        "pair": (trained("pair", model="Pair", standardize=True, **several), several["inputs"]),
        "double": (trained("double", dtype="float64"), ["x"]),
        "forces": (trained("forces", model="Forces", targets="f", standardize=True), ["x"]),
    }
    cases = [
        *((name, kind, "float32") for name in ("mlp", "mlps", "pair") for kind in SUFFIXES),
        *(("double", kind, "float64") for kind in SUFFIXES),
        ("mlp", "torchscript", "float64"),  # MOOSE calls it with float64 of shape [1, inputs]
        ("double", "torchscript", "float32"),
        ("forces", "torchscript", "float32"),
    ]
    folder, columns = tmp_path / "exports", h5py.File(data)
    for number, (name, kind, dtype) in enumerate(cases):
        run, inputs = runs[name]
        command(
            "export", run=run, format=kind, dtype=dtype, out=f"{folder}/{number}{SUFFIXES[kind]}"
        )
        rows = {n: columns[n][:].astype(int if n == "kind" else dtype) for n in inputs}
        np.savez(folder / f"{number}.in.npz", **rows)
    python(PROGRAMS / "run_exports.py", folder)

    for number, (name, _, dtype) in enumerate(cases):
        command("predict", run=runs[name][0], data=data, out=tmp_path / f"{number}.h5")
        expected = h5py.File(tmp_path / f"{number}.h5").values()
        tolerance = 1e-12 if (name, dtype) == ("double", "float64") else 1e-4
        for found, one in zip(
            np.load(folder / f"{number}.out.npz").values(), expected, strict=True
        ):
            assert found.dtype == dtype
            np.testing.assert_allclose(found, [one[:]] * 2, rtol=tolerance, atol=tolerance)


def test_the_console_shows_the_ports_and_nothing_from_the_exporter(trained, tmp_path):
    out = tmp_path / "model.onnx"
    result = hpctrain("export", *flags(run=trained(), format="onnx", out=out))
    assert result.stderr == ""
    assert result.stdout.splitlines() == [
        f"Wrote {out}, which matches the trained model.",
        "  x: float32 [rows, 3]",
        "  prediction: float32 [rows, 2]",
    ]


def test_load_model_works_in_original_units(data, trained):
    run, x, y = (
        trained(hidden=[], dtype="float64"),
        h5py.File(data)["x"][:],
        h5py.File(data)["y"][:],
    )
    weight, bias = torch.load(run / "model.pt", weights_only=True)["weights"].values()
    scaled = (x - x.mean(0)) / x.std(0, ddof=1) @ weight.numpy().T + bias.numpy()
    model = load_model(run)
    assert not model.training
    found = model(torch.from_numpy(x)).detach()
    np.testing.assert_allclose(found, scaled * y.std(0, ddof=1) + y.mean(0), rtol=1e-12)


def test_a_run_that_was_given_an_object_needs_it_named_again(tmp_path, capsys):
    random, model, run = np.random.default_rng(0), exportable.Pair(width=5), tmp_path / "run"
    inputs = random.normal(size=(8, 2, 5)).astype("f4"), np.arange(8) % 3
    targets = random.normal(size=(8, 2)), random.normal(size=8)
    DistributedTrainer(model, out=run, epochs=2, report=False).fit((inputs, targets))
    tensors = [torch.from_numpy(values) for values in inputs]
    expected = model.eval()(*tensors)

    with pytest.raises(InputError, match="Name it again"):
        load_model(run)
    loaded = load_model(run, exportable.Pair(width=5))
    assert type(loaded) is exportable.Pair
    torch.testing.assert_close(loaded(*tensors), expected)

    options = {"run": run, "format": "torchscript", "out": tmp_path / "pair.pt"}
    command("export", 2, **options)
    assert "--model file.py:name" in capsys.readouterr().err
    command("export", 2, **options, model=f"{MODELS}:Pair")
    assert "belong to another model" in capsys.readouterr().err
    command("export", **options, model=f"{MODELS}:Pair", model_args="width=5")
    assert "input_2: int64 [rows]" in capsys.readouterr().out
    torch.testing.assert_close(torch.jit.load(options["out"])(*tensors), expected)


def test_the_example_potential_exports_with_its_forces(tmp_path):
    positions, out = np.random.default_rng(0).normal(size=(5, 4, 3)), tmp_path / "out.pt"
    data = write_h5(tmp_path / "data.h5", x=positions, e=positions[:, 0, 0], f=positions)
    model = f"{ROOT}/docs/examples/energies_and_forces.py:network"
    fit_here(train=data, targets=["e", "f"], model=model, epochs=1, out=tmp_path / "run")
    command("export", run=tmp_path / "run", format="torchscript", dtype="float64", out=out)
    potential, x = torch.jit.load(out), torch.from_numpy(positions)
    nudge = torch.zeros_like(x)
    nudge[:, 2, 1] = 1e-6
    slope = (potential(x + nudge)[0] - potential(x - nudge)[0]) / 2e-6
    torch.testing.assert_close(potential(x)[1][:, 2, 1], -slope)


def test_branches_are_kept_if_they_compile(trained, tmp_path):
    out, far = tmp_path / "out.pt", torch.full((2, 3), 100.0)
    run = trained(model="Branching")
    command("export", run=run, format="torchscript", out=out)
    torch.testing.assert_close(torch.jit.load(out)(far), -load_model(run).layer(far))


def test_a_trace_is_refused_if_it_would_keep_one_branch(trained, tmp_path, capsys):
    options = {"run": trained(model="Line"), "format": "torchscript", "out": tmp_path / "out.pt"}
    for model in ("UncompiledBranching", "Clipped", "Flagged"):
        command("export", 2, **options, model=f"{MODELS}:{model}")
        assert re.search(r"exportable.py, line \d+ turns a tensor", capsys.readouterr().err)
    command("export", 2, **options, model=f"{MODELS}:OtherForManyRows")
    assert "uses the number of rows in Python" in capsys.readouterr().err
    assert not options["out"].exists()


def test_a_traced_model_may_read_its_shapes_and_weights(trained, tmp_path):
    run, x = trained(model="Careful", standardize=True), torch.randn(5, 3)
    command("export", run=run, format="torchscript", out=tmp_path / "out.pt")
    torch.testing.assert_close(torch.jit.load(tmp_path / "out.pt")(x), load_model(run)(x))


@pytest.mark.slow
def test_a_fourier_neural_operator_exports_as_pt2_for_any_rows(tmp_path):
    pytest.importorskip("neuralop")
    x, run = torch.randn(8, 2, 6, 10), tmp_path / "run"
    sizes = ["n_modes=[4,4]", "hidden_channels=3", "n_layers=1", "in_channels=2", "out_channels=2"]
    data = write_h5(tmp_path / "data.h5", x=x.numpy(), y=x.numpy())
    fit_here(train=data, model="neuralop.models:FNO", model_args=sizes, epochs=1, out=run)
    command("export", run=run, format="torchscript", out=tmp_path / "out.pt")
    command("export", run=run, format="pt2", out=tmp_path / "out.pt2")
    exported, model = torch.export.load(tmp_path / "out.pt2").module(), load_model(run)
    for rows in x.split([1, 7]):
        torch.testing.assert_close(exported(rows), model(rows))


@pytest.mark.parametrize(
    ("model", "kind", "cause"),
    [
        ("FixedBatch", "torchscript", "Expected 3 elements"),
        ("ThroughNumpy", "torchscript", "a trace would hold only for the example rows"),
        ("FixedBatch", "onnx", "Try --format torchscript"),
        ("Branching", "onnx", "data-dependent"),
        ("OtherForManyRows", "onnx", "with a batch of 2049"),
    ],
)
@pytest.mark.slow
def test_a_model_that_cannot_be_exported_leaves_the_old_file(
    trained, tmp_path, capfd, model, kind, cause
):
    run, out = trained(model=model), tmp_path / "exports" / "old"
    command("export", run=trained("earlier"), format="torchscript", out=out)
    old = out.read_bytes()
    capfd.readouterr()
    command("export", 2, run=run, format=kind, out=out)
    printed, (message,) = (text.splitlines() for text in capfd.readouterr())
    assert not printed
    assert f"cannot be exported as {kind}" in message
    assert cause in message
    assert [path.read_bytes() for path in out.parent.iterdir()] == [old]


def test_an_export_that_loses_the_digits_of_its_inputs_is_refused(tmp_path, capsys):
    x, y = regression()
    fit_here(train=write_h5(tmp_path / "far.h5", x=x + 1e7, y=y), out=tmp_path / "run", epochs=1,
             dtype="float64")  # fmt: skip
    command("export", 2, run=tmp_path / "run", format="torchscript", dtype="float32",
            out=tmp_path / "out.pt")  # fmt: skip
    message = capsys.readouterr().err
    assert "is off by up to" in message
    assert "Try --dtype float64" in message


def test_real_rows_serve_where_made_up_ones_do_not(data, trained, tmp_path, capsys):
    options = {"run": trained(model="NeedsLargeInputs"), "format": "torchscript"}
    command("export", 2, **options, out=tmp_path / "out.pt")
    assert "Give real rows with --data" in capsys.readouterr().err
    command("export", **options, out=tmp_path / "out.pt", data=data)
    x = torch.full((4, 3), 7.0)
    expected = load_model(options["run"]).layer((x - 5).log())
    torch.testing.assert_close(torch.jit.load(tmp_path / "out.pt")(x), expected)


def test_targets_that_cannot_be_written_or_must_not_be(data, trained, tmp_path, capsys):
    run = trained()
    for out, cause in {
        run / "model.pt": "is the trained model itself",
        run: "is a folder",
        data: "is one of the files in --data",
        data / "out.pt": f"Cannot write {data / 'out.pt'}",
    }.items():
        command("export", 2, run=run, format="torchscript", out=out, data=data)
        assert cause in capsys.readouterr().err


def test_only_an_earlier_export_is_replaced(data, trained, tmp_path, capsys):
    run, other = trained(), tmp_path / "other"
    shutil.copytree(run, other)
    (other / "summary.json").unlink()
    shutil.copy(run / "model.pt", tmp_path / "copy.pt")
    torch.jit.save(torch.jit.script(torch.nn.Linear(1, 1)), tmp_path / "foreign.pt")
    (tmp_path / "link.pt").symlink_to(data)
    (tmp_path / "dangling.pt").symlink_to(tmp_path / "unmounted")
    command("predict", run=run, data=data, out=tmp_path / "predictions.h5")
    shutil.copy(MODELS, tmp_path / "net.py")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for name in (
        "other/model.pt", "other/summary.json", "other/checkpoints/step-99.pt", "copy.pt",
        "foreign.pt", "link.pt", "dangling.pt", "predictions.h5", "net.py",
    ):  # fmt: skip
        command("export", 2, run=run, format="torchscript", out=tmp_path / name)
        assert name in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("kind", SUFFIXES)
def test_an_export_replaces_those_with_and_without_a_mark(trained, tmp_path, kind):
    run, out, inputs = trained(), tmp_path / f"out{SUFFIXES[kind]}", (torch.zeros(3, 3),)
    if kind == "torchscript":
        torch.jit.save(torch.jit.trace(load_model(run), inputs), out)
    elif kind == "pt2":
        torch.export.save(torch.export.export(load_model(run), inputs), out)
    else:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(load_model(run), inputs, out, dynamo=True, external_data=False)
    out.chmod(0o600)
    command("export", run=trained("plain", model="Line"), format=kind, out=out)
    command("export", run=run, format="torchscript", out=out)
    assert out.stat().st_mode & 0o777 == 0o600


def test_a_full_disk_gets_one_message_and_leaves_no_draft(trained, tmp_path, capsys):
    run, limits = trained(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        command("export", 2, run=run, format="torchscript", out=tmp_path / "full" / "out.pt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "out.pt: File too large" in capsys.readouterr().err
    assert not list((tmp_path / "full").iterdir())


def test_a_missing_extra_is_named(trained, tmp_path):
    script = (
        "import sys; sys.modules['onnx'] = None\n"
        "from hpctrain.cli.main import main; sys.exit(main())"
    )
    words = flags(run=trained(), format="onnx", out=tmp_path / "out.onnx")
    (message,) = python("-c", script, "export", *words, status=2).stderr.splitlines()
    assert "pip install 'hpctrain[onnx]'" in message
