"""Text tables as people save them give the clean table's rows, or one clear refusal."""

import bz2
import csv
import gzip
import lzma
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.packing import as_lists, packing, table

pack = pytest.fixture(packing)

CLEAN = "a,b,c\n1.5,-2,0.003\n1234.5,5,6\n"
EXPECTED = {"x": [[1.5, -2], [1234.5, 5]], "y": [[0.003], [6]]}
ROWS = CLEAN.partition("\n")[2]
SAVED_AS = {
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "comma and tab": CLEAN.replace(",", ",\t"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "upper case": CLEAN.upper(),
    "quotes": '"a","b","c"\n"1.5","-2","0.003"\n"1,234.5","5","6"',
    "decimal commas": "a;b;c\n1,5;-2;0,003\n1.234,5;5;6\n",
    "quoted decimal commas": 'a,b,c\n"1,5",-2,"0,003"\n"1 234,5",5,6\n',
    "decimal commas and blanks": "a b c\n1,5 -2 0,003\n1234,5 5 6\n",
    "titles": "sep=,\nRun of 3 May, cold\n\nRows,2,\n,,\n" + CLEAN,
    "units": "a,b,c\nm,m/s,kg\n" + ROWS,
    "no units": "a,b,c\n-,-,-\n" + ROWS,
    "empty rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "comments": '# 5" pipe\n' + CLEAN.replace("\n", "\n# next, please\n#7,8,9\n"),
    "long preamble": f"# {'x' * 70}\n" * 1000 + CLEAN,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators under the header": "a,b,c\n" + ROWS.replace("\n", ",\n"),
    "margin": ",a,b,c\n,1.5,-2,0.003\n,1234.5,5,6\n",
    "joined files": "a,b,c\n1.5,-2,0.003\n\ufeffa,b,c\n1234.5,5,6\n",
    "savetxt": "# a b c\n" + ROWS.replace(",", " "),
    "fortran": "   a   b   c\n ---- ---- ----\n  1.5D+00 \t -2.  3.0d-3\n 0.12345+004  +5  6\n",
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("text", SAVED_AS.values(), ids=SAVED_AS)
def test_the_same_table_saved_in_other_ways(pack, text):
    assert as_lists(pack(table(text), "--targets", "c")) == EXPECTED


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_tables(pack, suffix, library):
    data = library.compress(CLEAN.encode())
    assert as_lists(pack(table(data, f"t.csv.{suffix}"))) == EXPECTED
    assert "cannot be read" in pack.refusal(table(data[:-9], f"cut.csv.{suffix}"))


@pytest.mark.parametrize("separator", [",", " ", "\t"])
def test_without_a_header_every_row_is_kept_to_the_last_bit(pack, separator):
    random = np.random.default_rng(0)
    values = random.normal(size=(50, 5)) * 10.0 ** random.integers(-300, 300, (50, 5))
    np.savetxt("t.txt", values, delimiter=separator)
    fields = pack("t.txt", "--targets", "1")
    assert_array_equal(np.hstack([fields["y"], fields["x"]]), values)


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
def test_awkward_ids_survive(pack, separator):
    ids = ["run 7", 'a "b", c; d', "two\n# lines", "007", "é"]
    with Path("t.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [[name, i, 0.5] for i, name in enumerate(ids)]
        csv.writer(file, delimiter=separator).writerows([["the name", "a", "b"], *rows])
    fields = pack("t.csv")
    assert (fields["ids"].tolist(), fields["x"][:, 0].tolist()) == (ids, [0, 1, 2, 3, 4])


@pytest.mark.parametrize(
    ("text", "message", "flags", "x"),
    [
        ("a;b\n1,234;5\n", "line 2: '1,234' may", "--decimal=,", [[1.234]]),
        ("a;b\n1.234;5\n", "line 2: '1.234' may", "--decimal=,", [[1234]]),
        ('a,b\n"1,234",0.5\n', "line 2: '1,234' in column a may", "--decimal=.", [[1234]]),
        ("0,1\n5.5,6\n", "line 1: '0 | 1' may be names", "--header=1", [[5.5]]),
        ("0,1\n5.5,6\n", "--header 0 if none", "--header=0", [[0], [5.5]]),
        ("400,410,420,430\n3,1,2,4\n", "may be names", "--header=1", [[3, 1, 2]]),
        ("400,410,fat\n3,1,2\n", "line 1: '400 | 410 | fat'", "--header=1", [[3, 1]]),
        ("n,a,b\nq,1,2\n#2,3,4\n", "line 3: '#2' may start", "--comment=", [[1], [3]]),
        ("n,a,b\nq,1,2\n#2,3,4\n", "--comment '#'", "--comment=#", [[1]]),
        ("a\n1,5\n2,5\n", "--separator", "--separator=;", [[1.5], [2.5]]),
        ("a:b\n1:2\n", "no rows of numbers", "--separator=:", [[1]]),
        ("°C,b\n1,2\n".encode("cp1252"), "--encoding", "--encoding=cp1252", [[1]]),
        ("a,b\n1,2\n".encode("utf-16"), "--encoding", "--encoding=utf-16", [[1]]),
    ],
)
def test_what_is_ambiguous_is_refused_until_a_flag_settles_it(pack, text, message, flags, x):
    assert message in pack.refusal(table(text))
    assert pack("t.csv", flags)["x"].tolist() == x


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows of numbers"),
        (CLEAN + "\0\0\0", "line 4: it has NUL"),
        ("a,b\n", "no rows of numbers"),
        (CLEAN + "\n# note\n7,,9\n", "line 6: column b is empty"),
        ("a,b,c\n7,,9\n" + ROWS, "line 2: column b is empty"),
        (CLEAN + "7,8", "line 4: '7,8' has 2 cells"),
        (CLEAN + "7,5,8,\n", "line 4: '7,5,8,' has 4 cells"),
        (CLEAN + "7,1O,9\n", "line 4: '1O' in column b is not a plain number"),
        ("a,b,c\n7,oops,9\n" + ROWS, "line 2: 'oops' in column b"),
        ("7,oops,9\n" + ROWS, "line 1: '7 | oops | 9' is neither"),
        (CLEAN + "7,8,inf\n", "line 4: column c is infinite"),
        (CLEAN + '7,"8,9\n1,2,3\n', "line 4: a quote is not closed"),
        ("a,b,c\n1,12%,3\n2,13%,4\n", "line 2: '12%' in column b"),
        ("a;b\n1,5;2,5\n3.5;4\n", "line 3: '3.5' in column a does not have the decimal mark ','"),
        ("n,a,b\np,1,2\nq,3,4\nTotal,4,6\n", "line 4: 'Total' looks like a summary"),
        ("air temp  b\n1 2\n3 4\n", "one name for each of the 2 columns"),
    ],
)
def test_broken_tables_are_refused_with_their_line(pack, text, message):
    assert message in pack.refusal(table(text))


def test_a_wide_table_keeps_its_names(pack):
    names = [f"gene {i}" for i in range(6000)]
    fields = pack(table(f"{','.join(names)}\n{','.join(['1', '2'] * 3000)}\n"))
    assert fields["x"].tolist() == [([1, 2] * 3000)[:-1]]
    assert list(pack.attrs["x_columns"]) == names[:-1]


def test_limits(pack):
    assert "the limit is 200,000" in pack.refusal(table("1," * 200_001))
    assert "line 2: it has over 8,388,608" in pack.refusal(table("a\n" + "1" * 9_000_000))
