"""Files as people save them give the same dataset, and bad cells are named."""

import gzip
import pickle
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import torch

from rlkit.data import TableColumn, dataset_info, load_table

blocks = pytest.mark.usefixtures("_blocks")
ROLES = {"action": "a", "reward": "r", "episode_end": "terminated"}


def _values(data):
    return [data[key].flatten().tolist() for key in ("observation", "action", ("next", "reward"))]


@blocks
@pytest.mark.parametrize(
    "text",
    [
        "x,a,r / 0.5,0.25,1,,, / -1234.5,1.5,2 / 2000,3.0,3",
        "\ufeffsep=;\r\nPlant\r\n\r\n X ;A;R\r\n0,5;0,25;1\r\n;;\r\n"
        "-1.234,5;1,5;2\r\n2.000;3;3\r\n",
        "x\ta\tr\r0,5\t0,25\t1\r−1\u202f234,5\t1,5\t2\r2\xa0000\t3\t3\r\r",
        '"x", "a", "r", / .5, 2.5E-1, 1, / "-1,234.50", "1.5", +2, / "2,000",3,3,',
        'x,a,r / "0,5","0,25",1 / "-1234,5","1,5",2 / 2.000,3,3',
        'r|note|a|x / 1|"two\nlines, ""quoted"""|0.25|0.5 /    / '
        "r|note|a|x / 2||1.5|-1234.5 / 3||3|2e3",
    ],
)
def test_a_spreadsheets_dialect_gives_the_same_numbers(read, text):
    assert _values(read(text)) == [[0.5, -1234.5, 2000], [0.25, 1.5, 3], [1, 2, 3]]


def test_options_settle_what_a_file_leaves_open(read, tmp_path):
    text = "x;a;r / 1.234;on;1 / 2.500;é;1"
    with pytest.raises(
        ValueError, match=r"row 2: x is '1.234', which may be 1.234 or 1234.*decimal="
    ):
        read(text)
    assert _values(read(text, decimal=","))[0] == [1234, 2500]
    for encoding in ("cp1252", "utf-16"):
        content = text.replace(" / ", "\n").encode(encoding)
        with pytest.raises(ValueError, match=r"log\.csv is not text in utf-8.*encoding="):
            read(content)
        data = read(content, encoding=encoding, decimal=".")
        assert dataset_info(data).action_columns[0].labels == ("on", "é")
    (file := tmp_path / "log.csv.gz").write_bytes(gzip.compress(b"x,a,r\n2.5,0.5,1\n"))
    assert _values(load_table(file, observation="x", **ROLES)) == [[2.5], [0.5], [1]]


@blocks
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("high,0.5,1", "row 5: x is 'high', which is not a number.*categories="),
        ("3 kg,0.5,1", "row 5: x is '3 kg', which is not a number"),
        (",0.5,1", "row 5: x is empty.*delete the row and pass time= and max_gap="),
        ("nan,0.5,1", "row 5: x is '?(?i:nan)"),
        ("1e39,0.5,1", "row 5: x is .*not a finite float32"),
        ("1,,1", "row 5: a is empty"),
        ("1,0.5,#DIV/0!", "row 5: r is '#DIV/0!', which is not a number"),
        ("1,0.5", "row 5: r is empty"),
        ("1,0,5,1", "row 5 has 4 cells, but the header has 3"),
        ('"1,0.5,1', "row 5 cannot be split"),
    ],
)
def test_a_bad_cell_is_named_by_file_row_and_column(read, row, message):
    with pytest.raises(ValueError, match=rf"log\.csv, {message}"):
        read(f"Title / x,a,r / 1.5,0.5,1.5 /  / {row} / 2,0.5,1")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("Level,a,r / 1,1,1", {"observation": "levl"}, "no column 'levl'.*Did you mean Level"),
        ("x,a,r / 1,1,1", {"observation": "s_*"}, r"no column 's_\*'.*It has x, a, r"),
        ("x,x,a,r / 1,1,1,1", {}, "two columns named 'x'"),
        ("x,a,r1,r2 / 1,1,1,1", {"reward": "r?"}, "takes one column, but fits r1, r2"),
        ("x,a,r / 1,1,1", {"observation": ["x", "a"]}, "both an observation and an action"),
        ("x,a,r / 1,1,1", {"observation": ["x", "r"]}, "both an observation and the reward"),
        ("x,a,r / 1,1,1", {"cost": "x"}, "both an observation and the cost"),
        ("x,a,r / 1,1,1", {"decimal": ";"}, "decimal must be one of"),
        ("x,a,r", {}, "no rows under its header"),
        ("", {}, "is empty"),
        ("x,a,r / 1700000001,1,1 / 1700000060,1,1", {}, "x lies between.*steps of 1.3e"),
        ("x,a,b,r / 1,on,0.5,1", {"action": ["a", "b"]}, "category 'a' and the amount 'b'"),
        (pickle.dumps([1]), {}, "Pickles are never loaded"),
        (b"PAR1 and no more", {}, "is damaged"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(read, text, options, message):
    with pytest.raises((ValueError, KeyError), match=message):
        read(text, **options)


def test_columns_keep_their_names_and_the_order_given(read):
    text = "Air Temp,s_1,reward,s_2,depth [m],a,r / 1,2,Eco,3,4,0.5,0 / 5,6,turbo,7,8,0.5,0"
    data = read(text, observation=["depth [m]", "reward", "s_*", "air_temp"])
    assert data["observation"].tolist() == [[4, 2, 3, 1], [8, 6, 7, 5]]
    assert data["observed_reward"].tolist() == [0, 1]
    assert dataset_info(data).observation_columns[:3] == (
        TableColumn("depth [m]", ("observation",), 0),
        TableColumn("reward", ("observed_reward",), None, ("Eco", "turbo")),
        TableColumn("s_1", ("observation",), 1),
    )
    rest = dataset_info(read(text, observation="*")).observation_columns
    assert [column.name for column in rest] == ["Air Temp", "s_1", "reward", "s_2", "depth [m]"]


@pytest.mark.parametrize(
    ("cells", "options", "labels", "indices"),
    [
        (["on", " ON", "cafe\u0301", "on", "café"], {}, ("café", "on"), [1, 1, 0, 1, 0]),
        (["TRUE", "false"], {}, (False, True), [1, 0]),
        (["10", "-1", "2"], {}, (-1, 2, 10), [2, 0, 1]),
        (["0.50", "10.0", "2", "0.5"], {"categories": "a"}, (0.5, 2, 10), [0, 2, 1, 0]),
        (["007", "7", "NA"], {"categories": "a"}, ("007", "7", "NA"), [0, 1, 2]),
        (["10", "-1"], {"amounts": "a"}, (), [[10], [-1]]),
    ],
)
def test_text_and_whole_numbers_become_categories(read, cells, options, labels, indices):
    data = read("x,a,r / " + " / ".join(f"1,{cell},0" for cell in cells), **options)
    assert repr(dataset_info(data).action_columns[0].labels) == repr(labels)
    assert data["action"].tolist() == indices


def test_many_whole_numbers_may_be_either_and_several_categories_are_one_index(read):
    with pytest.raises(ValueError, match=r"only whole numbers in a.*amounts= or in categories="):
        read("x,a,r / " + " / ".join(f"1,{n},0" for n in range(30)))
    watts = read("x,a,r / " + " / ".join(f"1,{7 * n},0" for n in range(101)))
    assert watts["action"].tolist() == [[7.0 * n] for n in range(101)]
    data = read("x,a,b,r / 1,on,1,0 / 1,off,3,0 / 1,on,2,0", action=["a", "b"])
    places = np.unravel_index(data["action"].numpy(), (2, 3))
    assert np.array(places).tolist() == [[1, 0, 1], [0, 2, 1]]


def test_tables_share_their_labels_only_if_they_are_read_together(read):
    texts = "x,a,r / 1,off,0 / 2,on,0", "R;A;X / 0;on;3,5 / 0;up;4"
    data = read(*texts)
    assert _values(data)[:2] == [[1, 2, 3.5, 4], [0, 1, 1, 2]]
    assert data["episode"].tolist() == [0, 0, 1, 1]
    with pytest.raises(ValueError, match=r"labels of their columns a.*in one call"):
        torch.cat([read(text) for text in texts])
    with pytest.raises(ValueError, match=r"log1\.csv has x, x2 for the observation"):
        read(texts[0], "x,x2,a,r / 1,2,on,0", observation="x*")


def test_a_pandas_frame_gives_its_index_categories_and_missing_values():
    pd = pytest.importorskip("pandas")
    stamps = pd.date_range("2024-10-27 01:00", periods=4, freq="h", tz="Europe/Berlin", name="at")
    columns = {
        "x": [1.0, 2, 3, 4],
        "gear": pd.Categorical([3, 1, 3, 1]),
        "a": pd.array([5, 7, 5, None], "Int64"),
        "r": [1, 2, 3, np.nan],
    }
    frame = pd.DataFrame(columns, stamps).iloc[[2, 0, 3, 1]]
    data = load_table(frame, observation=["x", "gear"], time="at", **ROLES)
    assert _values(data) == [[1, 2, 3], [0, 1, 0], [1, 2, 3]]
    assert data["next", "gear"].tolist() == [0, 1, 0]
    assert dataset_info(data).observation_columns[1].labels == (1, 3)


def test_rows_as_dicts_are_not_taken_for_a_table_each():
    with pytest.raises(TypeError, match="Make a data frame"):
        load_table([{"x": 1.0, "a": 0.5, "r": 1}] * 2, observation="x", **ROLES)


def test_a_list_in_a_parquet_file_is_a_column_for_each_element(tmp_path):
    file = tmp_path / "log [1].parquet"
    pl.DataFrame({"x": [[1.0, 2], [3.0, 4]], "a": [0.5, 0.5], "r": [0, 1]}).write_parquet(file)
    assert load_table(file, observation="x.*", **ROLES)["observation"].tolist() == [[1, 2], [3, 4]]


@pytest.mark.slow
def test_polars_is_imported_only_to_read_a_table():
    code = "import sys, rlkit.cli.convert, rlkit.recipes; sys.exit('polars' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
