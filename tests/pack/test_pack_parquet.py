"""Folders of Parquet files are packed as the one table that pandas reads from them."""

import numpy as np
import pandas as pd
from numpy.testing import assert_array_equal

from hpctrain.cli.main import main
from hpctrain.data import ShardedDataset
from tests.weather import everything

TABLE = pd.DataFrame(
    {"a": np.arange(8.0), "year": [2020, 2021] * 4, "site": ["a/b"] * 3 + ["c"] * 5, "y": 0.5}
)


def packed(path, *words, fields=("x", "y")):
    out = path.with_name("shards")
    assert main(["pack", str(path), "--targets", "y", *words, "--out", str(out)]) == 0
    return everything(ShardedDataset(out, fields))


def test_the_columns_of_partitions_come_from_the_names_of_their_folders(tmp_path):
    TABLE.to_parquet(path := tmp_path / "table", partition_cols=["year", "site"])
    rows, expected = packed(path, fields=("x", "ids")), pd.read_parquet(path)
    assert_array_equal(rows["x"], expected[["a", "year"]].astype(float))
    assert rows["ids"].tolist() == expected.site.tolist()


def test_empty_parts_add_nothing_and_a_named_index_is_no_input(tmp_path, capsys):
    table = TABLE.set_axis(pd.Index(np.arange(8) ** 2, name="number"))
    (path := tmp_path / "table").mkdir()
    table[:0].to_parquet(path / "0.parquet")
    assert main(["pack", str(path), "--out", str(tmp_path / "none")]) != 0
    assert "There are no rows" in capsys.readouterr().err
    table.to_parquet(path / "1.parquet")
    assert_array_equal(packed(path)["x"], table[["a", "year"]])
