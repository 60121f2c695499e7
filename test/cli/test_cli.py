import csv
import io
import json
import shutil
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

from rlkit.cli import main
from rlkit.testing import CountingGymEnv

TINY = ["--frames", "512", "--num-envs", "2", "--steps", "64", "--epochs", "1", "--no-compile"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "first"
    flags = [*TINY, "--normalize-observations", "--eval-episodes", "5", "--out", str(folder)]
    assert main(["train", "ppo", "CartPole-v1", *flags]) == 0
    return folder


def test_a_run_folder_holds_settings_metrics_curve_and_summary(run):
    config, summary = (json.loads((run / f"{n}.json").read_text()) for n in ("config", "summary"))
    assert (config["algorithm"], config["epochs"], config["gamma"]) == ("ppo", 1, 0.99)
    assert (summary["frames"], summary["compiled"], summary["compile_seconds"]) == (512, False, 0)
    assert summary["train_seconds"] > 0
    with (run / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["frames"]) for row in rows] == [128, 256, 384, 512]
    # CartPole pays 1 a step, so finished episodes account for all but the frames still running.
    paid = sum(float(row["train_return"]) * int(row["episodes"]) for row in rows)
    assert 512 - 2 * 100 < round(paid) <= 512
    assert Image.open(run / "curve.png").width > 400


def in_a_new_process(*arguments):
    command = [sys.executable, "-m", "rlkit", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_module_is_a_command():
    assert "rlkit train ALGO ENV" in in_a_new_process("--help")


@pytest.mark.parametrize("new_process", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_eval_prints_the_same_score_last(run, new_process, capsys):
    if new_process:
        output = in_a_new_process("eval", run, "--episodes", "5")
    else:
        assert main(["eval", str(run), "--episodes", "5"]) == 0
        output = capsys.readouterr().out
    expected = json.loads((run / "summary.json").read_text())["eval_return"]
    assert float(output.splitlines()[-1]) == pytest.approx(expected, abs=0.005)


def test_videos_never_overwrite_each_other(run):
    for _ in range(2):
        assert main(["eval", str(run), "--episodes", "1", "--video"]) == 0
    for name in ("video.gif", "video-2.gif"):
        with Image.open(run / name) as video:
            assert (video.size, video.n_frames > 3) == ((600, 400), True)


def failure(capsys, *arguments):
    assert main(list(map(str, arguments))) != 0
    message = capsys.readouterr().err
    assert "Traceback" not in message
    return message


def test_a_used_folder_is_left_alone(run, capsys):
    before = contents(run)
    assert "not an empty folder" in failure(capsys, "train", "ppo", "CartPole-v1", "--out", run)
    assert contents(run) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean train"),
        ("train", "Name an algorithm"),
        ("train pop CartPole-v1", "Did you mean ppo"),
        ("train ppo", "Name an env"),
        ("train ppo Cartpole", "Did you mean CartPole-v"),
        ("train ppo CartPole-v1 --frames 0", "frames must be positive"),
        ("train ppo CartPole-v1 --lr nan", "lr must be positive"),
        ("train ppo CartPole-v1 --gamma 1.5", "gamma"),
        ("train ppo CartPole-v1 --device gpu", "device 'gpu' cannot be used"),
        ("eval nowhere", "not a run folder"),
    ],
)
def test_bad_input_is_explained_and_leaves_nothing(
    arguments, message, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert message in failure(capsys, *arguments.split())
    assert not list(tmp_path.iterdir())


def test_a_diverging_env_or_loss_is_explained(capsys, tmp_path, monkeypatch):
    class Diverging(CountingGymEnv):
        def step(self, action):
            return np.float32([np.nan]), *super().step(action)[1:]

    spec = gym.envs.registration.EnvSpec("Diverging-v0", Diverging, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    message = failure(capsys, "train", "ppo", spec.id, *TINY, "--out", tmp_path / "a")
    assert '"observation" from Diverging-v0 is not finite' in message
    message = failure(
        capsys, "train", "ppo", "Pendulum-v1", *TINY, "--lr", 1e30, "--out", tmp_path / "b"
    )
    assert "nothing was updated" in message


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:20], "is not the config"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "Upgrade rlkit"),
        (lambda text: text.replace('"epochs"', '"epoch"'), "Did you mean epochs"),
        (lambda text: text.replace("CartPole-v1", "Acrobot-v1"), "policy"),
    ],
)
def test_a_damaged_run_is_explained(run, edit, message, capsys, tmp_path):
    config = shutil.copytree(run, tmp_path / "copy") / "config.json"
    config.write_text(edit(config.read_text()))
    assert message in failure(capsys, "eval", config.parent)


def test_help_shows_the_defaults_that_are_tuned_for_the_env(capsys):
    assert main(["train", "ppo", "HalfCheetah-v5", "--help"]) == 0
    assert "0.98" in capsys.readouterr().out


def test_help_fits_a_pipe_that_has_no_greek_letters(monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", pipe)
    assert main(["train", "ppo", "CartPole-v1", "--help"]) == 0
    assert b"GAE's ?" in pipe.buffer.getvalue()
