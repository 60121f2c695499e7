"""Every recipe compiled: beside eager code on the CPU, and captured on a GPU."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch

from rlkit.data import save_dataset
from rlkit.envs import CartPoleEnv, PendulumEnv, RingEnv
from rlkit.recipes import load_policy
from rlkit.recipes.common.registry import ALGORITHMS, find_recipe
from rlkit.training.runs.scores import play

from .goal_envs import Rover


class Lights(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (36, 36, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)
    replay_safe = True

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        image = self.np_random.integers(256, size=(36, 36, 3), dtype=np.uint8)
        return image, float(action), bool(image[0, 0, 0] < 40), False, {}


ONLINE = {"frames": 96, "num_envs": 2, "steps": 8, "hidden_sizes": (8,), "backend": "gymnasium"}
EPOCHS = ONLINE | {"epochs": 2, "minibatch_size": 8}
REPLAY = ONLINE | {"init_random_frames": 16, "batch_size": 8, "updates_per_frame": 0.25}
OFFLINE = {"updates": 20, "batch_size": 8, "hidden_sizes": (8,), "backend": "native"}
NATIVE = {"backend": "native"}
CASES = [
    ("a2c", "CartPole-v1", ONLINE),
    ("reinforce", "CartPole-v1", ONLINE | NATIVE),
    ("ppo", "Pendulum-v1", EPOCHS),
    ("ppo", "Pendulum-v1", EPOCHS | NATIVE),
    ("ppo", "CartPole-v1", EPOCHS | {"recurrent": "lstm", "seq_len": 2}),
    ("ppo-lag", "PointCircle-v0", EPOCHS | NATIVE),
    ("mappo", "Navigation-v0", EPOCHS | NATIVE),
    ("impala", "CartPole-v1", ONLINE | {"start_method": "fork"}),
    ("dqn", "CartPole-v1", REPLAY | {"prioritized": True, "dueling": True}),
    ("dqn", "Pong-v5", REPLAY | {"backend": "envpool", "save_buffer": True, "buffer_size": 200}),
    ("dqn", "CartPole-v1", REPLAY | NATIVE | {"noisy": True, "distribution": "c51"}),
    ("pqn", "CartPole-v1", EPOCHS | NATIVE),
    ("qmix", "TwoStep-v0", REPLAY | NATIVE),
    ("sac", "CartPole-v1", REPLAY | NATIVE),
    ("sac", "Pendulum-v1", REPLAY),
    ("ddpg", "Pendulum-v1", REPLAY | {"noise": "ou"}),
    ("td3", "Pendulum-v1", REPLAY | NATIVE),
    ("redq", "Pendulum-v1", REPLAY | {"actor_delay": 2}),
    ("tqc", "Pendulum-v1", REPLAY),
    ("crossq", "Pendulum-v1", REPLAY | NATIVE | {"actor_delay": 2}),
    *((name, "Pendulum-v1", OFFLINE) for name in ("bc", "td3bc", "cql", "iql", "bear", "plas")),
    ("cql", "CartPole-v1", OFFLINE),
    ("diffuser", "Ring-v0", OFFLINE | {"widths": (4,), "sample_steps": 2, "compile": True}),
]


MEMORY = {"memory_size": 4, "seq_len": 4, "burn_in": 2}
VARIANTS = [
    ("ppo", "Pendulum-v1", EPOCHS | {"rnd": True}),
    ("dqn", "CartPole-v1", REPLAY | MEMORY | {"recurrent": "gru"}),
    ("dqn", Lights, REPLAY | {"channels": (2,), "frame_stack": 2, "n_step": 3}),
    ("sac", "Pendulum-v1", REPLAY | MEMORY | {"recurrent": "lstm"}),
    ("sac", "Pendulum-v1", REPLAY | {"network": "droq", "prior_data": True}),
    ("sac", Rover, REPLAY | {"her": True, "network": "simba"}),
]


def test_no_recipe_is_left_out():
    assert {case[0] for case in CASES} == set(ALGORITHMS)


def dataset(env, folder):
    if env == "Ring-v0":
        data = RingEnv.demonstrations(4, seed=0)
    else:
        task = PendulumEnv() if env == "Pendulum-v1" else CartPoleEnv()
        data = task.rollout(400, break_when_any_done=False)
    save_dataset(data, folder)
    return str(folder)


def config_of(algorithm, env, settings, folder):
    if settings["backend"] == "envpool":
        pytest.importorskip("envpool")
    if "updates" in settings:
        settings = settings | {"dataset": dataset(env, folder / "data"), "curve_points": 1}
    if "prior_data" in settings:
        settings = settings | {"prior_data": dataset(env, folder / "data")}
    quiet = {"eval_episodes": 1, "progress": False, "out": str(folder / "run")}
    if env in ("CartPole-v1", "Pendulum-v1"):
        quiet["max_episode_steps"] = 20
    return find_recipe(algorithm).defaults(env, **settings, **quiet)


def each_of(cases):
    names = [
        f"{a}-{getattr(env, '__name__', env)}-{settings['backend']}" for a, env, settings in cases
    ]
    return pytest.mark.parametrize(("algorithm", "env", "settings"), cases, ids=names)


@each_of([case for case in CASES if case[1] != "Pong-v5"])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_compiled_and_eager_runs_learn_the_same_weights(
    algorithm, env, settings, tmp_path, monkeypatch
):
    def weights(compile, **changes):
        run = replace(config, compile=compile, out=str(tmp_path / f"{compile}{changes}"), **changes)
        assert find_recipe(algorithm).train(run)["compiled"] == compile
        return torch.cat([each.flatten() for each in load_policy(run.out)[0].parameters()])

    monkeypatch.setattr("rlkit.training.runs.run.plot_curve", lambda *arguments: None)
    monkeypatch.setattr("rlkit.recipes.diffuser.plot_plans", lambda *arguments: None)
    config = config_of(algorithm, env, settings, tmp_path)
    eager, compiled, slower = weights(False), weights(True), weights(False, lr=config.lr / 2)
    assert torch.dist(compiled, eager) < 0.02 * torch.dist(slower, eager)


@pytest.mark.cuda
@each_of(CASES + VARIANTS)
def test_on_a_gpu_it_trains_resumes_and_loads_on_the_cpu(algorithm, env, settings, tmp_path):
    settings = {name: value for name, value in settings.items() if name != "start_method"}
    recipe, unit = find_recipe(algorithm), "updates" if "updates" in settings else "frames"
    config = config_of(algorithm, env, settings | {"device": "cuda"}, tmp_path)
    assert recipe.train(config)["compiled"]
    before = load_policy(config.out)[0]

    longer = recipe.train(replace(config, resume=True, **{unit: 2 * settings[unit]}))
    assert (longer[unit], longer["compiled"]) == (2 * settings[unit], True)
    policy, saved = load_policy(config.out)
    assert all(weight.is_cpu for weight in policy.parameters())
    assert not all(map(torch.equal, policy.parameters(), before.parameters()))
    assert play(saved, policy, 1, 0)["return"].isfinite().all()


@pytest.mark.cuda
@each_of([("ppo", "Pendulum-v1", EPOCHS | NATIVE), ("sac", "Pendulum-v1", REPLAY)])
def test_on_a_gpu_a_resumed_run_equals_an_unbroken_one(algorithm, env, settings, tmp_path):
    def interrupt(row):
        if row["frames"] >= 48:
            raise InterruptedError

    recipe = find_recipe(algorithm)
    whole = config_of(algorithm, env, settings | {"device": "cuda"}, tmp_path)
    broken = replace(whole, out=str(tmp_path / "broken"))
    recipe.train(whole)
    with pytest.raises(InterruptedError):
        recipe.train(broken, callback=interrupt)
    recipe.train(replace(broken, resume=True))
    weights = (dict(load_policy(run.out)[0].named_parameters()) for run in (whole, broken))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
