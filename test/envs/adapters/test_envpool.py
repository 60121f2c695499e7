import subprocess
import sys

import numpy as np
import pytest
import torch

from rlkit.envs import (
    EnvPoolEnv,
    GymEnv,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    check_env_specs,
    make_env,
    spawn_seeds,
)
from rlkit.testing import assert_same, check_rollout

envpool = pytest.importorskip("envpool")
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("CartPole-v1", {}),
        ("Pendulum-v1", {"max_episode_steps": 30}),
        ("Hopper-v5", {}),
        pytest.param("Breakout-v5", {"episodic_life": True}, marks=pytest.mark.slow),
        ("Breakout-v5", {"episodic_life": True, "max_episode_steps": 45}),
    ],
)
def test_transitions_are_the_raw_pools_without_its_filler_steps(env_id, options):
    data = EnvPoolEnv(env_id, 2, seed=3, **options).rollout(100, break_when_any_done=False)
    assert (data["next", "done"].sum(1) >= 1).all()
    for row, seed in zip(data, spawn_seeds(3, 2), strict=True):
        raw = envpool.make_gymnasium(env_id, num_envs=1, seed=seed, **options)
        observation, _ = raw.reset()
        for td in row:
            np.testing.assert_array_equal(td["observation"], np.float32(observation[0]))
            action = td["action"].numpy()[None]
            observation, reward, terminated, truncated, _ = raw.step(action)
            np.testing.assert_array_equal(td["next", "observation"], np.float32(observation[0]))
            got = [td["next", key].item() for key in ("reward", "terminated", "truncated")]
            assert got == [reward[0], terminated[0], truncated[0]]
            if terminated[0] or truncated[0]:
                observation = raw.step(action)[0]


@pytest.mark.parametrize(
    ("wrap", "transforms"),
    [
        (lambda make: SerialEnv(1, make), [StepCounter]),
        pytest.param(lambda make: SerialEnv(1, make), [], marks=pytest.mark.slow),
        pytest.param(lambda make: make(), [StepCounter], marks=pytest.mark.slow),
        pytest.param(lambda make: make(), [], marks=pytest.mark.slow),
    ],
)
def test_a_lost_life_continues_the_game_even_when_all_envs_lose_one(wrap, transforms):
    env = wrap(lambda: EnvPoolEnv("Breakout-v5", episodic_life=True, info_keys=["lives"]))
    env = TransformedEnv(env, *(make() for make in transforms)) if transforms else env
    env.set_seed(0)
    data = env.rollout(150, break_when_any_done=False)
    assert data["lives"][data["is_init"].squeeze(-1)].tolist()[:3] == [5, 4, 3]


@pytest.mark.parametrize("env_id", ["CheetahRun-v1", "LunarLander-v3", "FrozenLake-v1"])
def test_other_families_keep_their_specs(env_id):
    env = EnvPoolEnv(env_id, 2)
    check_env_specs(env)
    check_rollout(env, env.rollout(20, break_when_any_done=False))


def test_a_transforms_time_limit_resets_running_envs():
    env = TransformedEnv(EnvPoolEnv("CartPole-v1", 4, seed=0), StepCounter(15))
    data = env.rollout(200, break_when_any_done=False)
    check_rollout(env, data)
    assert (data["next", "truncated"] & ~data["next", "terminated"]).any()
    assert data["observation"][data["is_init"].squeeze(-1)].abs().max() <= 0.05


def constant(env, action, steps):
    """The outcomes of one env that repeats an action."""
    actions = torch.full((1, *env.action_spec.shape), action, dtype=env.action_spec.dtype)
    data = env.rollout(steps, lambda td: td.set("action", actions), break_when_any_done=False)
    return data[0]["next"]


def steps_with(flags):
    return (flags.flatten().nonzero().flatten() + 1).tolist()


@pytest.mark.parametrize(
    "env_id",
    [
        "CliffWalking-v1",
        "Catch-v0",
        "LunarLander-v3",
        "CheetahRun-v1",
        "PointMaze_UMaze-v3",
        "MiniGrid-Empty-5x5-v0",
        "Maze-v0",
        "Sokoban-v0",
        "Parking-v0",
        pytest.param("MetaWorld/Assembly-v3", marks=pytest.mark.slow),
        pytest.param("AlohaHandOver-v1", marks=pytest.mark.slow),
        pytest.param("D1Basic-v1", marks=pytest.mark.slow),
        pytest.param("gfootball/academy_empty_goal-v1", marks=pytest.mark.slow),
    ],
)
def test_a_time_limit_ends_the_episodes_of_every_family(env_id, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # ViZDoom leaves files there.
    env = EnvPoolEnv(env_id, seed=0, max_episode_steps=3)
    data = constant(env, 0, 10)
    assert env.time_limit == 3
    assert steps_with(data["truncated"]) == [3, 6, 9]
    assert not data["terminated"].any()


@pytest.mark.parametrize(
    ("env_id", "limit", "time_limit", "ends"),
    [
        ("Pendulum-v1", None, 200, [200]),
        ("Pendulum-v1", 230, 230, [230]),
        ("Pendulum-v1", -1, None, []),
        ("CliffWalking-v1", None, None, []),
        ("MiniGrid-Empty-5x5-v0", None, 100, [100, 200]),
        ("MiniGrid-Empty-5x5-v0", -1, None, []),
        ("Sokoban-v0", 150, 150, [120, 240]),
    ],
)
def test_none_is_the_default_limit_and_minus_one_is_none(env_id, limit, time_limit, ends):
    env = EnvPoolEnv(env_id, seed=0, max_episode_steps=limit)
    assert env.time_limit == time_limit
    assert steps_with(constant(env, 0, 250)["truncated"]) == ends


@pytest.mark.parametrize(
    ("env_id", "options", "time_limit", "end"),
    [
        ("CartpoleBalance-v1", {}, 1000, 1000),
        ("LevelBasedForaging-v0", {"max_episode_steps": -1}, None, 100),
        ("Highway-v0", {"duration": 45, "vehicles_count": 0}, None, 45),
        ("BabyAI-GoToLocal-v0", {}, None, 64),
    ],
)
def test_a_tasks_own_truncation_stays_one(env_id, options, time_limit, end):
    env = EnvPoolEnv(env_id, seed=0, **options)
    data = constant(env, 0, end + 1)
    assert env.time_limit == time_limit
    assert steps_with(data["truncated"]) == [end]
    assert not data["terminated"].any()


@pytest.mark.parametrize(
    ("env_id", "action"),
    [("CartPole-v1", 0), ("Hopper-v5", 1), pytest.param("Breakout-v5", 1, marks=pytest.mark.slow)],
)
def test_a_termination_on_the_last_step_is_terminated_and_truncated(env_id, action):
    end = steps_with(constant(EnvPoolEnv(env_id, seed=0), action, 150)["terminated"])[0]
    data = constant(EnvPoolEnv(env_id, seed=0, max_episode_steps=end), action, end)
    assert steps_with(data["terminated"]) == steps_with(data["truncated"]) == [end]


def test_a_minigrid_goal_on_the_last_step_is_terminated():
    env = EnvPoolEnv("MiniGrid-Empty-5x5-v0", max_episode_steps=5)
    way = iter(torch.tensor([[2], [2], [1], [2], [2]]))
    data = env.rollout(5, lambda td: td.set("action", next(way)))["next"]
    assert steps_with(data["terminated"]) == steps_with(data["truncated"]) == [5]


@pytest.mark.slow
def test_a_time_limit_counts_the_whole_game_and_starts_another():
    options = {"seed": 0, "episodic_life": True, "info_keys": ["lives"]}
    second = steps_with(constant(EnvPoolEnv("Breakout-v5", **options), 1, 60)["terminated"])[1]
    data = constant(EnvPoolEnv("Breakout-v5", **options, max_episode_steps=second), 1, second + 1)
    assert steps_with(data["truncated"]) == [second]
    assert data["terminated"][second - 1]
    assert data["lives"][-2:].tolist() == [3, 5]


def test_each_env_of_a_batch_has_its_own_count():
    env = EnvPoolEnv("CartPole-v1", 4, seed=0, max_episode_steps=15)
    for row in env.rollout(200, break_when_any_done=False)["next"]:
        lengths = np.diff([0, *steps_with(row["done"])])
        assert lengths.min() < lengths.max() == 15
        assert row["truncated"][row["done"]].tolist() == (lengths == 15).tolist()


def test_seeds_take_effect_and_share_no_stream():
    env = EnvPoolEnv("CartPole-v1", 4)
    first, other, again = (env.reset(seed=seed) for seed in (0, 1, 0))
    assert_same(first, again)
    assert len(torch.cat([first, other])["observation"].unique(dim=0)) == 8


@pytest.mark.parametrize(
    "action", [torch.zeros(2, 3), torch.zeros(4, 3), torch.zeros(3, 2), torch.full((3, 3), 2.0)]
)
def test_actions_that_would_crash_or_fool_the_pool_never_reach_it(action):
    env, twin = (EnvPoolEnv("Hopper-v5", 3, seed=0) for _ in range(2))
    td, good = env.reset(), twin.rand_action(twin.reset())
    td.batch_size = []
    with pytest.raises(ValueError, match='The action "action"'):
        env.step(td.set("action", action))
    assert_same(env.step(good.clone()), twin.step(good))


def test_ended_and_closed_pools_are_not_stepped():
    env = EnvPoolEnv("Pendulum-v1", 2, max_episode_steps=1)
    env.step(env.rand_action(env.reset()))
    with pytest.raises(RuntimeError, match="have ended"):
        env.step(env.rand_action())
    env.close()
    with pytest.raises(RuntimeError, match="closed"):
        env.step(env.rand_action())


def test_a_pool_from_before_a_fork_raises_instead_of_hanging(monkeypatch):
    env = EnvPoolEnv("CartPole-v1")
    td = env.rand_action(env.reset())
    monkeypatch.setattr("os.getpid", lambda: -1)
    with pytest.raises(RuntimeError, match="fork"):
        env.step(td)


FORKS = """
import gc, os, signal, envpool
from rlkit.envs import EnvPoolEnv, GymEnv, ParallelEnv

def status_of_a_fork(work):
    if not (child := os.fork()):
        signal.alarm(30)
        work()
        os._exit(0)
    return os.waitpid(child, 0)[1]

def leave_as_garbage(pool):
    pool.reset()
    cycle = [pool]
    cycle.append(cycle)

def collect_and_make():
    gc.collect()
    return GymEnv("CartPole-v1")

gc.disable()
env = EnvPoolEnv("Hopper-v5", 8, num_threads=8)
env.reset()
print(status_of_a_fork(env.close), env.rollout(2).shape[1])
leave_as_garbage(EnvPoolEnv("Hopper-v5", 8, num_threads=8))
print(status_of_a_fork(gc.collect))
leave_as_garbage(envpool.make_gymnasium("Hopper-v5", num_envs=8, num_threads=8))
with ParallelEnv(2, collect_and_make, 2, start_method="fork") as batch:
    print(batch.rollout(3).shape[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_fork_does_not_free_the_pools_of_its_parent():
    """In a program of its own, since the forks of the test process free nothing."""
    done = subprocess.run(
        [sys.executable, "-c", FORKS], capture_output=True, text=True, timeout=120
    )
    assert done.stdout.split() == ["0", "2", "0", "3"], done.stderr


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: EnvPoolEnv("Pongg-v5"), "Did you mean Pong-v5"),
        (lambda: EnvPoolEnv("CartPole-v1", 0), "at least 1"),
        (lambda: EnvPoolEnv("CartPole-v1", 4, batch_size=2), "no batch_size"),
        (lambda: EnvPoolEnv("CartPole-v1", gravity=3), "gravity"),
        (lambda: EnvPoolEnv("CartPole-v1", max_episode_steps=0), "max_episode_steps"),
        (lambda: EnvPoolEnv("Hopper-v5", xml_file="hopper.xml"), 'backend="gymnasium"'),
        (lambda: EnvPoolEnv("TicTacToe-v1"), "several players"),
        (lambda: EnvPoolEnv("Pong-v5", info_keys=["reward"]), "info_reward"),
        (lambda: GymEnv(envpool.make_gymnasium("CartPole-v1")), "use EnvPoolEnv"),
    ],
)
def test_bad_arguments_are_explained(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_auto_takes_envpool_when_it_can_and_says_so(capsys):
    assert make_env("CartPole-v1", 2).backend == "envpool"
    assert "envpool" in capsys.readouterr().err
    assert make_env("CartPole-v1", 2, sutton_barto_reward=True).backend == "gymnasium"
