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
        "Observation mode: a category of 2: 'boost' (0), 'eco' (3)",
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
        (CONVERT, "Pass --episode-end terminated if the task ended them, or --episode-end tr"),
        (CONVERT.replace("level", "levle"), "Did you mean Level?"),
        ("convert log.csv", "with --observation. log.csv has Day, Level, Mode, Flow, Profit."),
        (CONVERT.replace("log.csv", "lug.csv"), "There is no file lug.csv"),
        (CONVERT.replace("log.csv", "time=3/log.csv"), "There is no file time=3/log.csv"),
        (f"{CONVERT} --max-gap 3", "--max-gap 3.0 must be positive, and needs a column for --time"),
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


def test_the_summary_shows_what_is_too_weak_a_sign_for_a_refusal(capsys, tmp_path):
    rows = [f"{n // 5},{20 + n % 7},eco,{n % 2},{n % 3},1,ok" for n in range(60)]
    rows[31] = "6,-9999,ceo,1,1,1,ok"
    (tmp_path / "log.csv").write_text("\n".join(["day,level,mode,flow,fan,profit,note", *rows]))
    command = CONVERT.replace("flow", "flow fan")
    assert main(f"{command} --episode-end truncated --out data".split()) == 0
    printed = capsys.readouterr().out
    assert "mode: a category of 2: 'ceo' (1), 'eco' (47)\n" in printed
    assert "flow: a category of 2: 0 (24), 1 (24)\n" in printed
    assert "fan: a category of 3: 0 (16), 1 (16), 2 (16)\n" in printed
    assert "Unused columns: note\nThe order of the rows was taken as" in printed
    assert "log.csv, row 33: level is -9999, far from all" in printed
    assert printed.count("far from all") == 1
    assert "rows 6, 11, 16, 21, 26 and 7 more, which dataset.json lists" in printed


def test_a_refusal_spells_options_as_flags_and_leaves_cells_as_they_are(capsys, tmp_path):
    def refusal(command):
        assert main([*command.split(), "--episode-end", "terminated", "--out", "data"]) == 1
        return capsys.readouterr().err

    header = "day,level,mode,flow,profit,Tank no\n"
    (tmp_path / "log.csv").write_text(header + "1,1,eco,0.5,1,T1\n1,2,eco,0.5,1,T2\n" * 9)
    assert "--episode day 'Tank no' to tell the episodes apart, or --in-order if" in refusal(
        CONVERT
    )
    (tmp_path / "log.csv").write_text(header + "1,1,eco,0.5,at time=3 or so,T1")
    assert "'at time=3 or so'" in refusal(CONVERT)
    np.savez("log.npz", obs=[0, np.nan], u=[0, 1], rew=[1, 1])
    assert "as in --keys action=NAME." in refusal("convert log.npz")
    assert "Pass --no-check to" in refusal("convert log.npz --keys action=u")


def test_rewards_that_would_all_be_lost_are_refused_in_arrays_too():
    np.savez("log.npz", obs=np.arange(4.0), act=[0] * 4, rew=[0, 5, 0, 7], episode=[0, 0, 1, 1])
    with pytest.raises(ValueError, match=r"would have a reward.*episode_end='terminated'"):
        load_dataset("log.npz", episode_end="truncated")
    assert load_dataset("log.npz", episode_end="terminated")["next", "reward"].sum() == 12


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
