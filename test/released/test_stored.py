"""What each release stored opens, scores and resumes as it did under that release."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from rlkit.cli import main
from rlkit.data import load_dataset

HERE = Path(__file__).parent
RUNS = sorted(file.parent for file in HERE.glob("*/*/config.json"))
NEEDS = {"mujoco": "mujoco", "envpool": "envpool", "multi-agent": "mpe2"}


def scores(stored):
    return json.loads((stored.parent / "scores.json").read_text())[stored.name]


@pytest.fixture(params=RUNS, ids=lambda run: f"{run.parent.name}-{run.name}")
def stored(request, tmp_path, monkeypatch):
    """A stored run, of which the working folder has a copy named `run`."""
    pytest.importorskip(NEEDS.get(request.param.name, "torch"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rlkit.training.runs.run.plot_curve", lambda *_: None)  # It takes longest.
    monkeypatch.syspath_prepend(HERE)
    shutil.copytree(request.param, "run")
    shutil.copytree(request.param.parent / "dataset", "dataset")
    return request.param


def test_a_run_scores_as_it_did(stored, capsys):
    assert main(["eval", "run"]) == 0
    printed = float(capsys.readouterr().out.split()[-1])
    assert printed == pytest.approx(scores(stored)["eval_return"], rel=1e-3, abs=0.01)


def test_a_run_goes_on_as_it_would_have(stored, capsys):
    config, expected = json.loads(Path("run/config.json").read_text()), scores(stored)
    command = ["train", config["algorithm"], config["env"], "--out", "run", "--resume"]
    assert main([*command, *expected["longer"]]) == 0
    cut = "new episodes start" in capsys.readouterr().err
    assert cut == (stored.name in ("envpool", "own-env", "six-values"))
    if stored.name in ("own-env", "six-values"):  # They declare nothing, so their data differ now.
        return
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["eval_return"] == pytest.approx(expected["resumed_return"], rel=1e-3)
    *_, row = csv.DictReader(Path("run/metrics.csv").read_text().splitlines())
    found = {name: float(row[name]) for name in expected["last_row"]}
    assert found == pytest.approx(expected["last_row"], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    "folder", sorted(HERE.glob("*/dataset")), ids=lambda folder: folder.parent.name
)
def test_a_dataset_holds_what_it_did(folder):
    columns = load_dataset(folder).flatten_keys().items()
    sums = {key: column.double().sum().item() for key, column in columns}
    assert sums == pytest.approx(scores(folder), rel=1e-9)
