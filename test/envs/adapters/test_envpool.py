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
        ("Breakout-v5", {"episodic_life": True}),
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


@pytest.mark.parametrize("wrap", [lambda make: make(), lambda make: SerialEnv(1, make)])
@pytest.mark.parametrize("transforms", [[], [StepCounter]])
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


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: EnvPoolEnv("Pongg-v5"), "Did you mean Pong-v5"),
        (lambda: EnvPoolEnv("CartPole-v1", 0), "at least 1"),
        (lambda: EnvPoolEnv("CartPole-v1", 4, batch_size=2), "no batch_size"),
        (lambda: EnvPoolEnv("CartPole-v1", gravity=3), "gravity"),
        (lambda: EnvPoolEnv("TicTacToe-v1"), "several players"),
        (lambda: EnvPoolEnv("Pong-v5", info_keys=["reward"]), "info_reward"),
        (lambda: GymEnv(envpool.make_gymnasium("CartPole-v1")), "use EnvPoolEnv"),
    ],
)
def test_bad_arguments_are_explained(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_auto_takes_envpool_when_it_can_and_says_so(capsys):
    assert make_env("Pendulum-v1", 2).backend == "envpool"
    assert "envpool" in capsys.readouterr().err
    assert make_env("Pendulum-v1", 2, g=3.0).backend == "gymnasium"
