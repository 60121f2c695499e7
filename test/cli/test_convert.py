import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from rlkit.cli import main
from rlkit.data import dataset_info, episode_returns, load_dataset

LOG = """Plant 3

Day;Level;Mode;Flow;Profit
1;0,5;eco;0,1;1
1;1,5;boost;0,2;2
;;;;
2;2,5;eco;0,3;4
2;3,5;eco;0,4;8
2;4,5;eco;0,5;16
3;9,5;eco;0,5;32
"""
CONVERT = "convert log.csv --observation level mode --action flow --reward profit --episode day"


@pytest.fixture(autouse=True)
def _log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text(LOG)


def test_convert_prints_what_it_understood_and_each_row_that_it_left_out(capsys, tmp_path):
    assert main(f"{CONVERT} --episode-end truncated --out data".split()) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[:7] == [
        "3 transitions in 2 episodes: 0 terminated, 2 truncated",
        "Lengths: 1 to 2, mean 1.5",
        "Returns: 3 to 28, mean 15.5",
        "Observation level: an amount from 0.5 to 3.5",
        "Observation mode: a category of 2: 'boost', 'eco'",
        "Action flow: an amount from 0.1 to 0.4",
        "Reward: from 1 to 8",
    ]
    listed = [line.rpartition(": ")[2] for line in lines if line.startswith("Left out of log.csv")]
    assert listed == ["rows 1, 2", "row 6", "rows 5, 9", "row 10"]
    notes = json.loads((tmp_path / "data/dataset.json").read_text())["metadata"]
    assert notes["left_out"][2] == {"where": "log.csv", "why": "cut", "rows": [5, 9]}
    data = load_dataset("data")
    assert episode_returns(data).tolist() == [3, 28]
    assert [column.name for column in dataset_info(data).observation_columns] == ["level", "mode"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (CONVERT, "As flags: --episode-end."),
        (CONVERT.replace("level", "levle"), "Did you mean Level?"),
        ("convert log.csv", "has Day, Level, Mode, Flow, Profit. As flags: --observation."),
        (CONVERT.replace("log.csv", "lug.csv"), "There is no file lug.csv"),
        (f"{CONVERT} --keys action=Flow", "--keys and --no-check are for arrays"),
        (f"{CONVERT} --episode-end terminated", "on a larger disk"),
    ],
)
def test_a_refusal_names_the_way_out_and_leaves_nothing(
    command, message, capsys, tmp_path, monkeypatch
):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    assert main([*command.split(), "--out", "data"]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]


def test_convert_takes_what_load_dataset_reads_with_its_options(capsys):
    np.savez("log.npz", obs=np.arange(6.0), u=[-1, 0, 1] * 2, rew=np.arange(6), done=np.zeros(6))
    flags = "--keys action=u --max-episode-steps 3 --out data"
    assert main(f"convert log.npz log.npz {flags}".split()) == 0
    printed = capsys.readouterr().out
    assert "8 transitions in 4 episodes" in printed
    assert "no next observation (the reward counts in the return): rows 2, 5" in printed
    assert main(["convert", "data", "--out", "again"]) == 0
    data = load_dataset("again")
    assert episode_returns(data).tolist() == [3, 12, 3, 12]
    assert not dataset_info(data).indices
