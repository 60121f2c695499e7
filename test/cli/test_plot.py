import json

import matplotlib
import pytest
from PIL import Image

from rlkit.cli import main
from rlkit.experiments import plot
from rlkit.training.runs.curves import plot_curve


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
    offline, seeds, other = plot(folders, "a.svg")
    assert (seeds.variant, other.variant, offline.variant) == ("ppo, lr=1", "ppo, lr=2", "bc")
    lines = [line.tolist() for line in (seeds.x, seeds.low, seeds.y, seeds.high)]
    assert lines == [[0, 10, 20], [0, 4, 6], [1, 12, 23], [2, 20, 40]]
    assert plot(folders[0], "a.svg", smooth=2)[0].y.tolist() == [0, 20, 45]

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
        return sorted(band.variant for band in plot(folders, "a.svg", against=against))

    assert labels(None) == ["ppo, ranks=1", "ppo, ranks=2"]
    assert labels("train_seconds") == [
        "ppo, compile=False, ranks=1",
        "ppo, compile=True, ranks=1",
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


@pytest.mark.filterwarnings("default:.*left out")
def test_neither_other_code_nor_a_repeated_seed_is_averaged_in(make_run, capsys):
    make_run("a", "frames,train_return\n1,2\n", seed=0)
    make_run("b", "frames,train_return\n1,4\n", seed=1, origin={"loop": "x.py", "code": "1"})
    make_run("c", "frames,train_return\n1,8\n", seed=0)
    assert main(["plot", "runs"]) == 0
    out, err = capsys.readouterr()
    assert out.splitlines()[:2] == [
        "ppo on A-v0: train_return 2 at 1 frames",
        "ppo (x.py) on A-v0: train_return 4 at 1 frames",
    ]
    assert "c repeats the seed" in err


def test_names_are_drawn_as_text(make_run, tmp_path):
    make_run("a", "frames,$a_$\n1,2\n", algorithm="_mine", env="$b_$")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot("runs", "a.svg", metric="$a_$")
        plot_curve([{"frames": 1}], 2, "$c_$", tmp_path / "b.svg")
    drawn = "".join((tmp_path / name).read_text() for name in ("a.svg", "b.svg"))
    assert [n for n in ("$a_$", "$b_$", "$c_$", "_mine") if f">{n}</text>" not in drawn] == []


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
