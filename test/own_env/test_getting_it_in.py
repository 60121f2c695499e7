"""Every form of ENV, through every command, and what a run folder may build by itself."""

import csv
import json
import random
import shutil
import sys
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from PIL import Image

from rlkit.cli import main
from rlkit.collectors import evaluate
from rlkit.data import load_dataset
from rlkit.envs import GymEnv, PendulumEnv, as_gymnasium, make_env
from rlkit.recipes import load_policy, ppo
from rlkit.testing import CountingEnv, CountingGymEnv

PLANT = '''
import gymnasium, numpy as np
from os import system
from gymnasium.spaces import Box

class Plant(gymnasium.Env):
    """It pays its size on each step, and never ends."""
    action_space, replay_safe = Box(10, 20, (1,)), True
    def __init__(self, size=1, render_mode=None):
        self.size, self.observation_space = size, Box(0, 1, (size,))
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(self.size, "f"), {}
    def step(self, action):
        return self.reset()[0], self.size, False, False, {"heat": 7, "name": "a", "log": object()}
    def render(self):
        return self.np_random.integers(256, size=(4, 6, 3), dtype="B")

class Double(gymnasium.RewardWrapper):
    replay_safe = True
    def reward(self, reward):
        return 2 * reward

class CartPole(Plant):
    pass

def make(size):
    return Plant(size)

gymnasium.register("Plant-v0", "my_env:Plant", max_episode_steps=50)
'''
SMALL = "--frames 32 --num-envs 2 --steps 8 --epochs 1 --eval-episodes 2 --no-compile --no-progress"


@pytest.fixture(autouse=True)
def _my_env(monkeypatch):
    Path("my_env.py").write_text(PLANT)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_env", None)
    gymnasium.registry.pop("Plant-v0", None)


@pytest.fixture
def rlkit(capsys):
    def run(line, *more, status=0):
        assert main([*line.split(), *more]) == status, capsys.readouterr()
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def last_number(text):
    return float(text.split()[-1])


@pytest.mark.parametrize("env", ["my_env:Plant", "my_env:make", "my_env:Plant-v0"])
def test_every_command_builds_the_same_env(env, rlkit):
    flags = f"--wrappers my_env:Double --max-episode-steps 5 --info-metrics heat {SMALL}"
    printed = rlkit(f"train ppo {env} --out run {flags}", "--env-kwargs", '{"size": 3}')
    assert last_number(printed) == 2 * 3 * 5
    assert "Mean info_heat: 7\n" in (printed := rlkit("eval run --video"))
    assert last_number(printed) == 30
    with Image.open("run/video.gif") as video:
        assert (video.size, video.n_frames) == ((6, 4), 5)
    rlkit("collect run --frames 10 --out data --no-progress")
    data = load_dataset("data")
    assert data["next", "reward"].unique().tolist() == [6]
    assert data["next", "truncated"].sum() == 2
    assert 10 <= data["action"].min() <= data["action"].max() <= 20
    assert last_number(rlkit(f"train ppo {env} --out run --resume --frames 64")) == 30
    rows = list(csv.DictReader(Path("run/metrics.csv").read_text().splitlines()))
    assert {(row["info_heat"], row["info_heat_last"]) for row in rows} == {("7.0", "7.0")}


def test_a_policy_loads_and_exports_with_no_env(rlkit):
    rlkit(f"train ppo my_env:Plant --max-episode-steps 5 --out run {SMALL}")
    Path("my_env.py").unlink()
    del sys.modules["my_env"]
    assert 10 <= load_policy("run")[0].predict([0.5]).item() <= 20
    assert rlkit("export run").split()[-1] == str(Path("run/policy.pt2"))
    assert "Run the command where that file is" in rlkit("eval run", status=1)


@pytest.mark.slow
def test_workers_give_the_same_run(train):
    runs = [train("ppo", "my_env:Plant", max_episode_steps=5, num_workers=n) for n in (None, 2)]
    first, second = (load_policy(run["out"])[0].state_dict() for run in runs)
    assert all(first[name].equal(second[name]) for name in first if "weight" in name)


@pytest.mark.parametrize("algorithm", ["a2c", "reinforce", "sac", "dqn"])
def test_python_takes_a_class_or_a_function(algorithm, train):
    assert train(algorithm, CountingGymEnv, env_kwargs={"length": 4})["eval_return"] == 4
    summary = train(algorithm, partial(CountingGymEnv, 5), wrappers=[lambda env: env])
    assert summary["eval_return"] == 5
    config = load_policy(summary["out"])[1]
    with pytest.raises(ValueError, match="defined in the script or notebook"):
        config.make_env(1)


def test_an_rlkit_env_is_one_batch_and_takes_a_time_limit(train):
    assert type(make_env(PendulumEnv, 3)) is PendulumEnv
    summary = train("ppo", CountingEnv, env_kwargs={"length": 9}, max_episode_steps=4)
    assert (summary["eval_return"], summary["backend"]) == (4, "native")
    assert train("ppo", lambda: CountingEnv(6))["eval_return"] == 6


def test_a_class_is_not_taken_for_the_id_of_that_name(tiny):
    config = tiny("ppo", "my_env:CartPole")
    assert config.make_env(1).observation_spec["observation"].shape == (1,)
    assert ppo.defaults("my_env:CartPole").frames == ppo.Config.frames
    assert ppo.defaults("gymnasium:CartPole-v1").frames != ppo.Config.frames


@pytest.mark.parametrize("name", ["Catch-v0", "CartPole-v1", "Pong-v5", "Navigation-v0"])
def test_what_the_user_registered_wins(name, monkeypatch, train):
    spec = gymnasium.envs.registration.EnvSpec(name, lambda: CountingGymEnv(4))
    monkeypatch.setitem(gymnasium.registry, name, spec)
    assert train("ppo", name)["eval_return"] == 4


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("LunarLander-v3", "Box2D"),
        pytest.param("ALE/Pong-v5", "ale_py", marks=pytest.mark.slow),
        ("PointMaze_UMaze-v3", "gymnasium_robotics"),
    ],
)
def test_ids_of_well_known_packages_work(name, module, train):
    pytest.importorskip(module)
    summary = train("ppo", name, max_episode_steps=3, frames=32)
    assert (summary["eval_length"], summary["backend"]) == (3, "gymnasium")


def test_a_text_observation_is_left_out_and_named(train):
    pytest.importorskip("minigrid")
    with pytest.warns(UserWarning, match='"mission" of MiniGrid-Empty-5x5-v0 is text'):
        summary = train("ppo", "MiniGrid-Empty-5x5-v0", max_episode_steps=3)
    observation, _ = gymnasium.make("MiniGrid-Empty-5x5-v0").reset()
    assert load_policy(summary["out"])[0].predict(observation) in range(7)


def plant(folder, **settings):
    config = json.loads(Path(folder, "config.json").read_text())
    Path(folder, "config.json").write_text(json.dumps(config | settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "os:mkdir", "env_kwargs": {"path": "marker"}},
        {"env": "my_env:system", "env_kwargs": {"command": "mkdir marker"}},
        {"env": "numpy:savetxt", "env_kwargs": {"fname": "marker", "X": [1]}},
        {"env": "run.inside:Plant"},
        {"wrappers": ["run.inside:Double"]},
        {"wrappers": ["numpy:array"]},
    ],
    ids=str,
)
def test_a_run_folder_calls_nothing_else_by_itself(settings, rlkit, train):
    train("ppo", "my_env:Plant", max_episode_steps=5, out="run")
    Path("run/inside.py").write_text(f"open('marker', 'w').close()\n{PLANT}")
    plant("run", **settings)
    commands = ["eval run", "eval run --video", "collect run --frames 9 --out data"]
    for command in commands:
        assert "name it again" in rlkit(command, status=1)
    if "env" not in settings:
        resume = "train ppo my_env:Plant --out run --resume --frames 99"
        assert "keeps its settings" in rlkit(resume, status=1)
        shutil.rmtree("run/checkpoint")  # It knows what the run was trained with.
        Path("run/summary.json").unlink()
        assert "name it again" in rlkit(resume, status=1)
    assert not Path("marker").exists()


def test_what_is_named_again_is_built(rlkit):
    command = "train ppo gymnasium:make --out run --max-episode-steps 4"
    rlkit(f"{command} {SMALL}", "--env-kwargs", '{"id": "CartPole-v1"}')
    assert "--env gymnasium:make" in rlkit("eval run", status=1)
    assert last_number(rlkit("eval run --env gymnasium:make")) == 4
    assert last_number(rlkit(f"{command} --resume --frames 64")) == 4


def test_an_installed_class_needs_no_naming(rlkit):
    env, wrapper = "gymnasium.envs.classic_control:CartPoleEnv", "FlattenObservation"
    flags = f"--wrappers gymnasium.wrappers:{wrapper} --max-episode-steps 4 {SMALL}"
    rlkit(f"train ppo {env} --out run {flags}")
    assert last_number(rlkit("eval run")) == 4


BROKEN = """
from my_env import *
class Wide(Plant):
    def step(self, action):
        self.time = getattr(self, "time", 0) + 1
        return np.zeros(1 + (self.time == 3)), 0, False, False, {}
class Diverges(Plant):
    def step(self, action):
        self.time = getattr(self, "time", 0) + 1
        return [0], np.inf if self.time == 3 else 0, False, False, {}
class Typo(Plant):
    def step(self, action):
        return self.missing
class Old(Plant):
    def step(self, action):
        return [0], 0, False, {}
class Bare(Plant):
    def reset(self, **_):
        return np.zeros(1)
"""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["my_evn:Plant"], ["neither installed nor in the working folder", "Did you mean my_env"]),
        (["my_env:Plnt"], ["my_env.py defines no Plnt", "Did you mean Plant"]),
        (["my_env.py:Plant"], ["without .py"]),
        (["unparsed:Plant"], ["Importing unparsed", "SyntaxError", "line 1"]),
        (["raising:Plant"], ["NameError", "raising.py, line 2"]),
        (["broken:Wide", "--env-kwargs", '{"sise": 3}'], ["Did you mean size", "--env-kwargs"]),
        (["my_env:Plant-v0", "--env-kwargs", '{"sise": 3}'], ["sise", "--env-kwargs"]),
        (["my_env:Plant", "--wrappers", "gymnasium.wrappers:TimeLimit"], ["with the env alone"]),
        (["broken:Wide"], ['"observation" from Wide has shape (2,)', "at step 3 of an episode"]),
        (["broken:Diverges"], ['"reward" from Diverges', "in env 0 at step 3 of an episode"]),
        (["broken:Typo"], ["AttributeError", "broken.py, line 13", "in Typo at step 1"]),
        (["broken:Old"], ["returned 4 values", "terminated, truncated"]),
        (["broken:Bare"], ["must return (observation, info)"]),
    ],
    ids=lambda each: each[0],
)
def test_bad_input_is_explained(arguments, expected, rlkit, monkeypatch):
    files = {"broken": BROKEN, "unparsed": "class (:", "raising": "\nnope"}
    for name, code in files.items():
        Path(f"{name}.py").write_text(code)
        monkeypatch.delitem(sys.modules, name, raising=False)
    message = rlkit("train ppo", *arguments, *SMALL.split(), status=1)
    assert [text for text in expected if text not in message] == []


def test_keywords_that_a_run_cannot_store_are_refused(capsys):
    assert main(["train", "ppo", "my_env:Plant", "--env-kwargs", "{size: 3}"]) == 2
    assert "must be a JSON object" in capsys.readouterr().err
    for kwargs in ({"table": np.zeros(2)}, {"prices": {1: 2}}):
        with pytest.raises(TypeError, match="inside a function of your own"):
            ppo.defaults("my_env:Plant", env_kwargs=kwargs)


@pytest.mark.parametrize(
    "make",
    [
        lambda: GymEnv("CartPole-v1"),
        lambda: make_env("CartPole-v1", 2, "gymnasium"),
        lambda: GymEnv(gymnasium.make_vec("CartPole-v1", 2, "sync")),
        lambda: GymEnv(as_gymnasium(GymEnv("CartPole-v1"))),
        lambda: GymEnv(as_gymnasium(make_env("CartPole-v1", 2, "gymnasium"))),
    ],
)
def test_the_options_of_a_reset_reach_the_env_once(make):
    env = make()
    assert (env.reset(options={"low": 0.03, "high": 0.03})["observation"] == 0.03).all()
    assert (env.reset()["observation"] != 0.03).all()


def test_an_rlkit_env_takes_options_or_refuses_them():
    class Started(CountingEnv):
        def _reset(self, mask, options=None):
            return {"observation": torch.tensor([(options or {}).get("at", 0.0)])}

    assert Started().reset(options={"at": 5.0})["observation"] == 5
    with pytest.raises(TypeError, match=r"_reset\(self, mask, options=None\)"):
        CountingEnv().reset(options={"at": 5.0})


class Dice(CountingGymEnv):
    def __init__(self):
        super().__init__()
        self.bias = np.random.random()

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation + random.random(), self.bias + np.random.random(), *rest


@pytest.mark.parametrize("workers", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_the_seed_fixes_an_env_that_draws_from_the_global_generators(workers, train):
    def outcome(seed):
        np.random.seed(), random.seed()
        summary = train("ppo", Dice, seed=seed, num_workers=workers)
        return summary["eval_return"], load_policy(summary["out"])[0].predict([1.0]), summary

    runs = [outcome(seed) for seed in ((0, 0, 1) if workers is None else (0, 0))]
    assert runs[0][:2] == runs[1][:2]
    assert workers or runs[0][0] != runs[2][0]


def test_evaluate_seeds_the_global_generators_and_puts_them_back():
    env, before = GymEnv(Dice()), (np.random.get_state()[1].tolist(), random.getstate())
    assert evaluate(env, seed=0)["return"].equal(evaluate(env, seed=0)["return"])
    assert (np.random.get_state()[1].tolist(), random.getstate()) == before
