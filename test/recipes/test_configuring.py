"""Flags, files of settings, bad values, and what a run records about itself."""

import enum
import json
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import rlkit
from rlkit.cli import main
from rlkit.envs import make_env
from rlkit.recipes import a2c, load_policy, ppo, sac
from rlkit.recipes.common.configuring import configure, read_text
from rlkit.training import Run, SavedRun

TINY = {
    "frames": 32, "num_envs": 2, "steps": 8, "hidden_sizes": (8,), "eval_episodes": 1,
    "compile": False, "progress": False, "backend": "gymnasium", "out": "run",
}  # fmt: skip
RESUME = ["train", "a2c", "CartPole-v1", "--out", "run", "--resume"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rlkit.training.runs.run.plot_curve", lambda *arguments: None)


def train(**changes):
    return a2c.train(a2c.defaults("CartPole-v1", **TINY | changes))


def edit(**changes):
    file = Path("run/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--frames 1e6 --lr=1 --log_std_init -2",
            {"frames": 10**6, "lr": 1.0, "log_std_init": -2.0},
        ),
        ("--hidden-sizes 8 --observe", {"hidden_sizes": (8,), "observe": ()}),
        ("--no-compile --anneal-clip --seed 1 --seed 2", {"compile": False, "seed": 2}),
        ("--max-grad-norm None --recurrent gru", {"max_grad_norm": None, "recurrent": "gru"}),
        ("--out 1e3 --info-metrics 7 x", {"out": "1e3", "info_metrics": ("7", "x")}),
        ('--env-kwargs {"g":[1]}', {"env_kwargs": {"g": [1]}}),
    ],
)
def test_flags_become_values_of_their_settings_types(flags, expected):
    config = configure(ppo, "Pendulum-v1", flags.split())
    assert repr({name: getattr(config, name) for name in expected}) == repr(expected)


def test_a_grids_text_becomes_a_value():
    assert read_text(ppo, "hidden_sizes", "8 4") == (8, 4)
    assert read_text(ppo, "anneal_lr", "false") is False
    assert read_text(ppo, "out", "a b") == "a b"


def test_flags_override_a_file_which_overrides_the_defaults():
    text = 'env = "CartPole-v1"\nlr = 1\nepochs = 3\nhidden-sizes = [8]\nmax_grad_norm = "None"\n'
    Path("a.toml").write_text(f"{text}[env_kwargs]\ng = 2\n", "utf-8-sig")
    seen = {}

    def defaults(env, **changes):
        seen.update(changes)
        return ppo.defaults(env, **changes)

    recipe = SimpleNamespace(Config=ppo.Config, defaults=defaults, __name__=ppo.__name__)
    recipe.__file__ = ppo.__file__
    config = configure(recipe, "", ["--epochs", "4", "--config", "a.toml"])
    given = {"lr": 1, "epochs": 4, "hidden_sizes": (8,), "max_grad_norm": None}
    assert seen == given | {"env_kwargs": {"g": 2}}
    assert config == ppo.defaults("CartPole-v1", **seen)
    assert configure(ppo, "Acrobot-v1", ["--config", "a.toml"]).env == "Acrobot-v1"


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        ("--config a.toml", "epoch = 3", "a.toml .* no setting 'epoch'. Did you mean epochs"),
        ("--config a.toml", 'lr = "3e-4"', "In a.toml, lr must be a number, but got '3e-4'"),
        ("--config a.toml", "lr = 1\nseed = one", "a.toml cannot be read .* line 2"),
        ("--config a.toml", "num-envs = 1\nnum_envs = 2", "a.toml sets num_envs twice"),
        ("--config b.toml", "", "b.toml cannot be read"),
        ("--learning-rate 1", "", "no flag --learning-rate. Did you mean --lr"),
        ("--epochs 2.5", "", "--epochs must be a whole number, but got 2.5"),
        ("--epochs", "", "--epochs must be a whole number, but got nothing"),
        ("--compile maybe", "", "--compile must be true or false"),
        ("--no-compile False", "", "--compile must be true or false"),
        ("extra", "", "extra is no flag"),
        ("--noisy", "", "no flag --noisy. It belongs to dqn.$"),
    ],
)
def test_a_bad_flag_or_file_is_refused_by_name(flags, text, message):
    Path("a.toml").write_text(text)
    with pytest.raises(ValueError, match=message):
        configure(ppo, "CartPole-v1", flags.split())


@pytest.mark.parametrize(
    "changes",
    [
        {"lr": "3e-4"}, {"epochs": 2.5}, {"epochs": True}, {"hidden_sizes": 64}, {"compile": "no"},
        {"hidden_sizes": "64"}, {"seed": None}, {"seed": 10**23}, {"gama": 1}, {"out": 3},
    ],
    ids=str,
)  # fmt: skip
def test_a_bad_value_in_python_is_refused_by_name(changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        ppo.defaults("CartPole-v1", **changes)


def test_python_values_that_mean_the_same_are_stored_alike():
    loose = {"frames": 1e3, "seed": np.int64(1), "hidden_sizes": [8], "gamma": 1}
    exact = {"frames": 1000, "seed": 1, "hidden_sizes": (8,), "gamma": 1.0}
    first = ppo.Config(env="a", **loose, out=Path("b"), device=torch.device("cpu"))
    assert repr(first) == repr(ppo.Config(env="a", **exact, out="b"))


class Mood(enum.Enum):
    CALM, WILD = 1, 2


@dataclass(kw_only=True)
class Fancy(a2c.Config):
    mood: Mood = Mood.CALM
    layer: type = nn.ELU
    notes: Path = Path("a")
    pairs: list[tuple[int, str]] = field(default_factory=list)
    sloppy: float = None
    added: int = field(default=1, metadata={"before": 0})


@dataclass(kw_only=True)
class Fancier(Fancy):
    added: int = 2


def test_own_settings_come_back_as_they_were_or_are_refused():
    a2c.train(config := Fancy(env="CartPole-v1", mood=Mood.WILD, pairs=[(1, "a")], **TINY))
    assert load_policy("run")[1] == config
    a2c.train(Fancy(env="CartPole-v1", layer=nn.Tanh, **TINY | {"out": "other"}))
    with pytest.raises(ValueError, match="layer must be a type, but got 'Tanh'"):
        load_policy("other")
    assert load_policy("other", layer=nn.Tanh)[1].layer is nn.Tanh


def test_a_setting_says_which_value_older_runs_had():
    train()
    assert SavedRun("run").config(Fancier).added == 0


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        (ppo, {"num_envs": 10**7}), (ppo, {"steps": 10**12}), (ppo, {"num_workers": 10**5}),
        (ppo, {"threads": 10**5}), (ppo, {"hidden_sizes": (10**6, 10**6)}),
        (ppo, {"channels": (10**6, 10**6)}), (sac, {"buffer_size": 10**13}),
        (sac, {"batch_size": 10**11}), (ppo, {"num_envs": 10**5, "steps": 1}),
    ],
    ids=lambda value: "" if hasattr(value, "train") else str(value),
)  # fmt: skip
def test_a_size_that_cannot_fit_is_refused_by_name(recipe, changes):
    with pytest.raises(ValueError, match=f"{next(iter(changes))}=.*(limit|is free)"):
        recipe.train(recipe.defaults("CartPole-v1", backend="gymnasium", **changes))
    assert not list(Path().iterdir())


def test_the_size_of_an_observation_counts_once_it_is_known(monkeypatch):
    monkeypatch.setattr("rlkit.training.runs.sizes.free_memory", lambda: 1e7)
    config = a2c.defaults("CartPole-v1", **TINY | {"steps": 200_000})  # 32 bytes a frame.
    config.check_fits()
    with pytest.raises(ValueError, match="steps=200000"):
        config.make_training_env()


def test_tensors_hold_more_envs_than_simulators_do():
    assert make_env("CartPole-v1", 10**5, "native").batch_size == (10**5,)
    with pytest.raises(ValueError, match="num_envs=10,000,000"):
        make_env("CartPole-v1", 10**7, "native")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_each_start_records_its_command_versions_and_commit():
    def git(line):
        settings = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
        return subprocess.check_output(["git", *settings, *line.split()], text=True).strip()

    Path("notes").write_text("a")
    for line in "init -q", "add notes", "commit -qm first":
        git(line)
    train()
    Path("notes").write_text("bb")
    assert main([*RESUME, "--frames", "48"]) == 0
    first, second = SavedRun("run").starts
    assert first["git_commit"] == second["git_commit"] == git("rev-parse HEAD")
    assert (first["git_dirty"], second["git_dirty"]) == (False, True)
    assert second["command"] == "rlkit train a2c CartPole-v1 --out run --resume --frames 48"
    assert second["changed"] == {"frames": [32, 48]}
    for module in rlkit, torch, gymnasium:
        assert module.__version__.startswith(first["versions"][module.__name__])


def test_runs_that_start_together_get_folders_of_their_own(monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *_: "now")
    assert len({Run(a2c.defaults("CartPole-v1")).folder for _ in range(20)}) == 20


def test_an_edit_of_config_json_counts_as_a_flag_does(capsys):
    train()
    edit(gamma=0.5)
    assert main(RESUME) == 1
    assert "gamma is 0.99, not 0.5" in capsys.readouterr().err
    assert load_policy("run")[1].gamma == 0.5
    edit(gamma=0.99, activation="relu")
    with pytest.raises(ValueError, match="was trained with activation='tanh': undo the edit"):
        load_policy("run")
    edit(activation="tanh", frames=48)
    with pytest.raises(ValueError, match="has frames=48, but the run is resumed with frames=32"):
        train(resume=True)
    assert main(RESUME) == 0
    assert SavedRun("run").summary()["frames"] == 48


@pytest.mark.parametrize(
    "changes",
    [{"seed": "0"}, {"hidden_sizes": 64}, {"format_version": "1"}, {"world_size": None}],
    ids=str,
)
def test_a_bad_value_in_config_json_is_refused_by_file_and_name(changes):
    train()
    edit(**changes)
    with pytest.raises(ValueError, match=f"{re.escape('config.json')}.* ?{next(iter(changes))}"):
        load_policy("run")
