"""metrics.csv as spreadsheets save it."""

import numpy as np
import pytest

from rlkit.training.runs.metrics import read_metric_columns, read_metrics


@pytest.mark.parametrize(
    "text",
    [
        "frames,x\n1000,0.125\n2000,-1234.5\n",
        "\ufeffsep=;\r\nMy run;\r\n\r\nframes;x\r\n1000;0,125\r\n;\r\n2000;-1234,5",
        "X;frames;other\n0,125;1000;0,5\n  \nX;frames;other\n-1234,500;2000;1,5\n",
        "Frames;x;note\n2.000;-1.234,5;good\n1.000;1,25E-01;\n",
        '"frames", "x",\n"1,000", .125,\n"2,000","-1,234.50",\n',
        "frames\tx\n1\u202f000\t0,125\n2 000\t−1 234,5\n",
        "frames,x,note\n1000,0.125\n2000,-1234.5,,\n",
        "frames;x\n1000;0.125\n2000;-1234,5\n",
    ],
)
def test_a_spreadsheets_dialect_gives_the_same_numbers(tmp_path, text):
    (path := tmp_path / "metrics.csv").write_bytes(text.encode())
    expected = [{"frames": 1000, "x": 0.125}, {"frames": 2000, "x": -1234.5}]
    assert read_metrics(path, ["frames"], ["x"]) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"frames;x\n1;1,234\n", "line 2: x is '1,234', which may be 1.234 or 1234"),
        (b"frames;x;a\n1;0.5;0,5\n2;1,234;\n", "line 3: x is '1,234', which may be"),
        (b"frames,x\n1,12-Mar\n", "line 2: x is '12-Mar', which is not a number"),
        (b"frames,x\n1,0,5\n", "line 2 has 3 cells, but the header has 2"),
        (b"frames,x\n,5\n", "line 2: frames is empty"),
        (b"frames,x,x\n1,2,3\n", "two columns"),
        ("frames,x\n1,2\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_doubtful_table_is_refused(tmp_path, content, message):
    (path := tmp_path / "metrics.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_metrics(path, ["frames"])


def test_a_runs_own_table_keeps_whole_numbers_names_and_a_row_that_was_cut_short(tmp_path):
    (path := tmp_path / "metrics.csv").write_text('frames,\'-x,"a,\nb"\n2,nan,\n1,0.5,7\n,,\n3,1.0')
    rows = [
        {"frames": 1, "-x": 0.5, "a,\nb": 7},
        {"frames": 2, "-x": np.nan},
        {"frames": 3, "-x": 1.0},
    ]
    assert repr(read_metrics(path, ["frames"])) == repr(rows)
    columns = read_metric_columns(path, ["updates", "frames"], ["a,\nb", "absent"])
    np.testing.assert_equal(columns, {"frames": [1, 2, 3], "a,\nb": [7, np.nan, np.nan]})


def test_a_header_may_be_retyped_in_words(tmp_path):
    (path := tmp_path / "metrics.csv").write_text("Frames,Train Return\n1,2\n")
    assert read_metrics(path, ["frames"], ["train_return"]) == [{"frames": 1, "train_return": 2}]
