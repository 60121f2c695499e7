"""Every recipe on a GPU: captured, resumed, and then loaded on the CPU."""

from dataclasses import replace

import pytest
import torch

from rlkit.data import save_dataset
from rlkit.envs import CartPoleEnv, PendulumEnv, RingEnv
from rlkit.recipes import load_policy
from rlkit.recipes.registry import ALGORITHMS, find_recipe
from rlkit.training.scores import score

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
    ("impala", "CartPole-v1", ONLINE),
    ("dqn", "CartPole-v1", REPLAY | {"prioritized": True, "dueling": True}),
    ("dqn", "Pong-v5", REPLAY | {"backend": "envpool", "save_buffer": True, "buffer_size": 200}),
    ("sac", "CartPole-v1", REPLAY | NATIVE),
    ("sac", "Pendulum-v1", REPLAY),
    ("ddpg", "Pendulum-v1", REPLAY | {"noise": "ou"}),
    ("td3", "Pendulum-v1", REPLAY | NATIVE),
    ("redq", "Pendulum-v1", REPLAY | {"actor_delay": 2}),
    *((name, "Pendulum-v1", OFFLINE) for name in ("bc", "td3bc", "cql", "iql", "bear", "plas")),
    ("cql", "CartPole-v1", OFFLINE),
    ("diffuser", "Ring-v0", OFFLINE | {"widths": (4,), "sample_steps": 2, "compile": True}),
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


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("algorithm", "env", "settings"), CASES, ids=[f"{a}-{e}-{s['backend']}" for a, e, s in CASES]
)
def test_it_trains_resumes_and_loads_on_the_cpu(algorithm, env, settings, tmp_path):
    if settings["backend"] == "envpool":
        pytest.importorskip("envpool")
    unit = "updates" if "updates" in settings else "frames"
    if unit == "updates":
        settings = settings | {"dataset": dataset(env, tmp_path / "data"), "curve_points": 1}
    recipe = find_recipe(algorithm)
    config = recipe.defaults(
        env, **settings, device="cuda", eval_episodes=1, progress=False, out=str(tmp_path / "run")
    )
    assert recipe.train(config)["compiled"]
    before = load_policy(config.out)[0]

    longer = recipe.train(replace(config, resume=True, **{unit: 2 * settings[unit]}))
    assert (longer[unit], longer["compiled"]) == (2 * settings[unit], True)
    policy, saved = load_policy(config.out)
    assert all(weight.is_cpu for weight in policy.parameters())
    assert not all(map(torch.equal, policy.parameters(), before.parameters()))
    assert score(saved, policy, 1, 0).isfinite().all()
