import json

import pytest
from PIL import Image

from rlkit.cli import main
from rlkit.training.runs.curves import bands, read_curve
from rlkit.training.runs.metrics import read_metrics


@pytest.fixture
def make_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(name, table, **settings):
        (folder := tmp_path / "runs" / name).mkdir(parents=True)
        settings = {"algorithm": "ppo", "env": "A-v0", "lr": 1, "out": name, **settings}
        (folder / "config.json").write_text(json.dumps({"format_version": 1, **settings}))
        (folder / "metrics.csv").write_text(table)
        return folder

    return make


def test_seeds_make_a_band_over_the_range_that_all_cover(make_run, capsys):
    folders = [
        make_run("a", "frames,train_return\n0,0\n10,\n20,40\n30,50\n", seed=0),
        make_run("b", "frames,train_return\n0,2\n10,4\n20,6\n", seed=1, compile=False),
        make_run("c", "frames,train_return\n0,1\n10,3\n", seed=0, lr=2),
        make_run("d", "updates,eval_return\n5,7\n", algorithm="bc"),
    ]
    seeds, other, offline = bands([read_curve(folder, None, None, 1) for folder in folders])
    assert (seeds.label, other.label, offline.label) == ("ppo, lr=1", "ppo, lr=2", "bc")
    lines = [line.tolist() for line in (seeds.x, seeds.low, seeds.mean, seeds.high)]
    assert lines == [[0, 10, 20], [0, 4, 6], [1, 12, 23], [2, 20, 40]]
    assert read_curve(folders[0], None, None, 2).y.tolist() == [0, 20, 45]

    assert main(["plot", "runs", "runs/a"]) == 0
    assert "train_return 23 at 20 frames, 2 runs from 6 to 40" in capsys.readouterr().out
    assert main(["plot", "runs/a/metrics.csv"]) == 0
    assert [Image.open(name).height for name in ("plot.png", "plot-2.png")] == [960, 480]


def test_runs_on_other_ranks_or_timed_another_way_are_not_seeds(make_run):
    table = "frames,train_seconds,train_return\n1,2,3\n"
    folders = [
        make_run("a", table, compile=True),
        make_run("b", table, compile=False, world_size=1),
        make_run("c", table, compile=True, world_size=2),
    ]

    def labels(against):
        return [b.label for b in bands([read_curve(f, None, against, 1) for f in folders])]

    assert labels(None) == ["ppo, ranks=1", "ppo, ranks=2"]
    assert labels("train_seconds") == [
        "ppo, compile=True, ranks=1",
        "ppo, compile=False, ranks=1",
        "ppo, compile=True, ranks=2",
    ]


@pytest.mark.filterwarnings("default:.*left out")
def test_runs_that_have_no_values_yet_are_named_and_left_out(make_run, capsys):
    make_run("a", "frames,train_return\n1,2\n")
    make_run("no-episode", "frames,loss\n1,2\n", seed=1)
    (make_run("no-row", "", seed=2) / "metrics.csv").unlink()
    assert main(["plot", "runs"]) == 0
    out, err = capsys.readouterr()
    assert "train_return 2 at 1 frames" in out
    assert ("no-episode" in err, "no-row" in err, err.count("left out")) == (True, True, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "rlkit plot"),
        ("nowhere", "not a run folder"),
        ("runs --metric los", "Did you mean loss"),
        ("runs --against seconds", "no values of seconds"),
        ("runs --smooth 0", "smooth"),
    ],
)
def test_bad_input_is_explained(make_run, capsys, arguments, message):
    make_run("a", "frames,train_return,loss\n1,2,3\n")
    assert main(["plot", *arguments.split()]) != 0
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "frames,x\n1000,0.125\n2000,-1234.5\n",
        "\ufeffsep=;\r\nMy run;\r\n\r\nframes;x\r\n1000;0,125\r\n;\r\n2000;-1234,5",
        "frames;X;other\n1000;0,125;0.5\n2000;-1234,500;1.5\n",
        "Frames;x;note\n2.000;-1.234,5;good\n1.000;1,25E-01;\n",
        '"frames", "x",\n"1,000", .125,\n"2,000","-1,234.50",\n',
        "frames\tx\n1\u202f000\t0,125\n2 000\t−1 234,5\n",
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
        (b"frames;x;a;b\n1;1,234;0.5;0,5\n", "may be 1.234 or 1234"),
        (b"frames,x\n1,12-Mar\n", "line 2: x is '12-Mar', which is not a number"),
        (b"frames,x\n1,0,5\n", "line 2: there are more cells"),
        (b"frames,x\n,5\n", "line 2: frames is empty"),
        (b"frames,x,x\n1,2,3\n", "two columns"),
        ("frames,x\n1,2\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_doubtful_table_is_refused(tmp_path, content, message):
    (path := tmp_path / "metrics.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_metrics(path, ["frames"])
