"""What the tests of `hpctrain pack` share."""

from pathlib import Path

import h5py
import numpy as np

from hpctrain.cli.main import main


class Packing:
    """Runs `hpctrain pack` in the current folder, and reads the shards with h5py."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *words):
        status = main(["pack", *map(str, words), "--out", "out"])
        self.said, errors = self._capsys.readouterr()
        assert (status, errors) == (0, "")
        parts = {}
        for path in sorted(Path("out").glob("*.h5")):
            with h5py.File(path) as file:
                self.attrs = dict(file.attrs)
                for name, data in file.items():
                    parts.setdefault(name, []).append(
                        (data.asstr() if data.dtype == "O" else data)[:]
                    )
        return {name: np.concatenate(values) for name, values in parts.items()}

    def refusal(self, *words, out="out"):
        before = contents(Path())
        assert main(["pack", *map(str, words), "--out", out]) == 2
        assert contents(Path()) == before
        said, errors = self._capsys.readouterr()
        assert (said, errors.count("\n")) == ("", 1)
        return errors


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def table(text, name="t.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def as_lists(fields):
    return {name: values.tolist() for name, values in fields.items()}


def packing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Packing(capsys)
