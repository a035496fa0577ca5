"""Files of atoms, and Parquet tables."""

import gzip
from pathlib import Path

import ase.io
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from numpy.testing import assert_allclose, assert_array_equal

from tests.atoms.structures import BOHR, HARTREE, carbon, read_runner, silicon

RUNNER = """\
begin
comment two atoms
lattice 5 0 0
lattice 1 5 0
lattice 0 0 5
atom 0 0 0 O -0.2 0 0.1 0.2 0.3
atom 1.5 0 0 H 0.2 0 -0.1 -0.2 -0.3
energy -75.5
end
begin
atom 0 0 0 H 0 0 0 0 0
energy -0.5
end
"""
XYZ = """\
2
Properties=species:S:1:pos:R:3:REF_forces:R:3 REF_energy=-2.5 kind=dimer
O 0 0 0 1 2 3
H 1 0 0 -1 -2 -3
1
Properties=species:S:1:pos:R:3 REF_energy=-1 spin=1
H 0 0 0
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def packed(command, *words):
    said = command("pack", *words, "--out", "shards")
    files = [h5py.File(path) for path in sorted(Path("shards").glob("*.h5"))]
    return {name: np.concatenate([file[name] for file in files]) for name in files[0]}, said


def test_runners_file_over_several_shards(command):
    fields, _ = packed(command, carbon("input.data"), "--shard_size", "20KB")
    expected = read_runner(carbon("input.data"))
    assert 5 < len(list(Path("shards").iterdir())) < 12
    for name in ("numbers", "positions", "forces"):
        assert_array_equal(fields[name], np.concatenate([one[name] for one in expected]))
        assert list(fields[f"{name}_lengths"]) == [len(one[name]) for one in expected]
    assert list(fields["energy"]) == [one["energy"] for one in expected]
    assert not fields["pbc"].any() and set(fields["charge"]) == {0, 1}


def test_extended_xyz_in_atomic_units(command):
    fields, _ = packed(command, silicon("test.xyz"), "--units", "atomic")
    expected = ase.io.read(silicon("test.xyz"), ":")
    assert_allclose(fields["cell"], [atoms.cell.array / BOHR for atoms in expected])
    assert_allclose(
        fields["energy"], [atoms.get_potential_energy() / HARTREE for atoms in expected]
    )
    forces = np.concatenate([atoms.get_forces() for atoms in expected])
    assert_allclose(fields["forces"], forces * BOHR / HARTREE)
    assert [kind.decode() for kind in fields["config_type"]] == [
        a.info["config_type"] for a in expected
    ]
    assert h5py.File("shards/shard-00000-00000.h5")["forces"].attrs["units"] == "hartree/bohr"


@pytest.mark.parametrize(("name", "clean"), [("input.data", RUNNER), ("frames.xyz", XYZ)])
def test_files_as_people_save_them(command, name, clean):
    Path(name).write_text(clean)
    expected, _ = packed(command, name)
    variants = [clean.replace("\n", "\r\n"), "\ufeff" + clean, f"\n{clean}\n\n", clean.rstrip()]
    if clean is RUNNER:
        shouted = clean.upper().replace("TWO ATOMS", "two atoms")
        variants += [
            shouted,
            clean.replace(" 0", "\t0"),
            "# a title\n" + clean.replace("75.5", "7.55D1"),
        ]
    else:
        variants.append(clean.replace("-3\n", "-3\n\n"))
    for text in variants:
        Path(name).write_bytes(text.encode())
        np.testing.assert_equal(packed(command, name)[0], expected)
    Path(f"{name}.gz").write_bytes(gzip.compress(clean.encode()))
    np.testing.assert_equal(packed(command, f"{name}.gz")[0], expected)


def test_fields_under_other_names_and_in_only_some_structures(command):
    Path("frames.xyz").write_text(XYZ)
    fields, said = packed(command, "frames.xyz")
    assert_array_equal(fields["energy"], [-2.5, -1])
    assert_array_equal(fields["forces"], [[1, 2, 3], [-1, -2, -3], [np.nan] * 3])
    assert_array_equal(fields["spin"], [np.nan, 1])
    assert "from REF_energy" in said and "forces is NaN in 1 of them" in said
    Path("frames.xyz").write_text(XYZ.replace("kind=dimer", "xtb_energy=3"))
    assert "Give --targets" in command("pack", "frames.xyz", "--out", "shards", status=2)
    assert packed(command, "frames.xyz", "--targets", "xtb_energy")[0]["energy"][0] == 3


def test_labels_by_their_method_and_stress_in_any_convention(command):
    head = (
        '1\nLattice="2 0 0 0 2 0 0 0 2" Properties=species:S:1:pos:R:3:forces_xtb:R:3 energy_xtb=-1'
    )
    infos = [
        'stress_xtb="1 6 5 6 2 4 5 4 3" stress="0 0 0 0 0 0 0 0 0" config_weight=3',
        'virial_xtb="-8 -48 -40 -48 -16 -32 -40 -32 -24" config_energy_weight=2',
        'stress_xtb="1 2 3 4 5 6"',
        'stress_xtb="1 2 3 4 5 6" pbc="F F F"',
        "energy_sigma=0.1",
    ]
    Path("frames.xyz").write_text("".join(f"{head} {info}\nH 0 0 0 1 2 3\n" for info in infos))
    fields, _ = packed(command, "frames.xyz", "--units", "atomic")
    assert_allclose(fields["energy"] * HARTREE, -1)
    assert_allclose(fields["forces"] * HARTREE / BOHR, [[1, 2, 3]] * 5)
    assert_allclose(fields["stress"] * HARTREE / BOHR**3, [range(1, 7)] * 3 + [[np.nan] * 6] * 2)
    assert list(fields["weight"]) == [3, 1, 1, 1, 1]
    assert list(fields["energy_weight"]) == [1, 2, 1, 1, 1]


def test_the_named_columns_of_runner_2(command):
    Path("input.data").write_text(
        "begin position(3) element forces(3) charge set=test\n"
        "atom 0 0 0 O 1 2 3 -0.5\natom 0 0.2 1 H 4 5 6 0.5\nenergy -3\nend\n"
        "begin position(3) element\natom 0 0 0 H\nenergy -1\nend\n"
    )
    fields, _ = packed(command, "input.data")
    assert_array_equal(fields["positions"], [[0, 0, 0], [0, 0.2, 1], [0, 0, 0]])
    assert_array_equal(fields["forces"], [[1, 2, 3], [4, 5, 6], [np.nan] * 3])
    assert_array_equal(fields["charges"], [-0.5, 0.5, np.nan])
    Path("input.data").write_text("begin element position(3)\natom H 0 0 0\nend\n")
    assert "start with position(3)" in command("pack", "input.data", "--out=shards", status=2)


def test_a_programs_output_is_known_by_its_content(command):
    Path("run.txt").write_text(
        "ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n1\nITEM: BOX BOUNDS pp pp pp\n0 4\n0 4\n0 4\n"
        "ITEM: ATOMS id element x y z\n1 Si 1 2 3\n"
    )
    assert packed(command, "run.txt")[0]["positions"].tolist() == [[1, 2, 3]]
    Path("run.txt").write_text("# by Program PWSCF\nvolume energy\n1 2\n3 4\n")
    assert packed(command, "run.txt")[0]["y"].tolist() == [[2], [4]]


@pytest.mark.parametrize("name", ["frames.traj", "frames.db"])
def test_other_formats_of_ase(command, name):
    atoms = Atoms("CO", [[0, 0, 0], [0, 0, 1.1]], cell=[4, 4, 4], pbc=[1, 1, 0])
    atoms.calc = SinglePointCalculator(atoms, energy=-3.0, forces=np.ones((2, 3)))
    ase.io.write(name, [atoms, atoms])
    fields, _ = packed(command, name)
    assert fields["pbc"].tolist() == [[True, True, False]] * 2
    assert list(fields["numbers"]) == [6, 8] * 2 and list(fields["energy"]) == [-3, -3]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("input.data", RUNNER.replace("0 H 0 0", "0 Q 0 0"), "structure 2, line 11: 'Q' is not an"),
        ("input.data", RUNNER.replace(" -0.3", ""), "structure 1, line 7: The line has 8 values"),
        (
            "input.data",
            RUNNER.replace("-0.5", "NaN"),
            "structure 2, line 12: 'NaN' is not a finite",
        ),
        (
            "input.data",
            RUNNER.replace("lattice 0 0 5\n", ""),
            "structure 1, line 8: It has 2 lattice",
        ),
        (
            "input.data",
            RUNNER.replace("0 0 5", "0 0 0"),
            "structure 1, line 1: it is periodic, and",
        ),
        ("input.data", RUNNER.replace("end\nbegin\n", ""), "structure 1, line 10: It has a second"),
        ("input.data", RUNNER[:-4], "structure 2, line 10: the file is cut short"),
        (
            "frames.xyz",
            XYZ.replace("H 1 0 0", "H 1 x 0"),
            "structure 1, line 4: ASE cannot read it",
        ),
        ("frames.xyz", XYZ.replace("H 1 0 0 -1", "H 1"), "structure 1, line 4: ASE cannot read it"),
        ("frames.xyz", XYZ.replace("2\nP", "1\nP"), "structure 2, line 4: it must start with its"),
        ("frames.xyz", XYZ[:-8], "structure 2, line 5: the file ends after 0 of its 1 atoms"),
    ],
)
def test_a_broken_structure_is_refused_with_its_number_and_line(command, name, text, words):
    Path(name).write_text(text)
    assert f"{name}, {words}" in command("pack", name, "--out", "shards", status=2)
    assert not Path("shards").exists()


def test_units_are_converted_only_where_that_is_right(command):
    Path("input.data").write_text(RUNNER)
    Path("cloud.xyz").write_text("1 2 3\n4 5 6\n")
    assert "holds none" in command("pack", "cloud.xyz", "--units=atomic", "--out=shards", status=2)
    assert "kJ/mol" in command("pack", "input.data", "--units=Ry,bohr", "--out=shards", status=2)
    for flag, units in {"": None, "metal": "eV/angstrom", "kj/mol,nm": "kJ/mol/nm"}.items():
        fields, said = packed(command, "input.data", *(["--units", flag] if flag else []))
        assert list(fields["energy"]) == [-75.5, -0.5] and ("names no units" in said) == (not flag)
        with h5py.File("shards/shard-00000-00000.h5") as shard:
            assert shard["forces"].attrs.get("units") == units
    assert packed(command, "cloud.xyz")[0]["x"].tolist() == [[1, 2], [4, 5]]


def test_parquet_tables(command):
    table = pa.table(
        {
            "name": pa.array(["a", None, "c"]).dictionary_encode(),
            "count": pa.array([1, 2, 3], pa.int16()),
            "vector": pa.array([[0.5, 1], [2, 3], [4, 5]], pa.list_(pa.float32())),
            "when": pa.array([1, 2, 3], pa.timestamp("s")),
            "label": [7, None, 9],
        }
    )
    Path("parts").mkdir()
    for number in (2, 10):
        pq.write_table(table[number // 10 :], f"parts/part-{number}.parquet", row_group_size=2)
    fields, said = packed(command, "parts")
    assert fields["x"].tolist() == [[1, 0.5, 1], *[[2, 2, 3], [3, 4, 5]] * 2]
    assert fields["y"][:, 0].tolist() == [7, 0, 9, 0, 9] and fields["w"][:, 0].tolist() == [
        1,
        0,
        1,
        0,
        1,
    ]
    assert list(fields["ids"][:3]) == [b"a", b"", b"c"] and "nor text): when" in said
    pq.write_table(pa.table({"x": [[1.0], [2.0, 3.0]], "y": [1, 2]}), "uneven.parquet")
    Path("cut.parquet").write_bytes(Path("uneven.parquet").read_bytes()[:-20])
    for name, words in (("uneven", "row 1: the list in x is not 1 long"), ("cut", "as Parquet")):
        assert words in command("pack", f"{name}.parquet", "--out", "other", status=2)
