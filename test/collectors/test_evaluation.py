import warnings
from functools import partial

import pytest
import torch
from torch import nn

from rlkit.collectors import Collector, evaluate
from rlkit.envs import CatFrames, GymEnv, SerialEnv, TransformedEnv, VecNorm
from rlkit.modules import StochasticActor
from rlkit.specs import Composite, Unbounded
from rlkit.testing import CountingEnv, assert_same


@pytest.mark.parametrize(
    ("episodes", "expected"), [(1, [2]), (4, [2, 60] * 2), (5, [2, 60, 2, 60, 2])]
)
def test_short_episodes_do_not_crowd_out_long_ones(episodes, expected):
    env = SerialEnv(2, [partial(CountingEnv, 2), partial(CountingEnv, 60)])
    result = evaluate(env, episodes=episodes)
    assert result["return"].tolist() == result["length"].tolist() == expected


def test_it_takes_the_mode_and_changes_nothing():
    net = nn.Sequential(nn.Linear(1, 2), nn.Dropout(0.9))
    with torch.no_grad():
        net[0].weight.zero_(), net[0].bias.copy_(torch.tensor([0.0, 0.1]))
    norm = VecNorm(["observation", "reward"])
    env = TransformedEnv(CountingEnv(30, echo=True), norm)
    env.rollout(10)
    actor, generator = StochasticActor(net, env.action_spec), torch.get_rng_state()
    assert evaluate(env, actor, 2)["return"].tolist() == [60, 60]
    assert evaluate(env, actor, 2, deterministic=False)["return"].max() < 60
    assert (norm.statistics().count, norm.training, net[1].training) == (11, True, True)
    assert torch.get_rng_state().equal(generator)
    assert env.rollout(1)["next", "reward"].item() not in (1, 2)


@pytest.mark.parametrize("training", [False, True])
def test_normalisers_inside_a_batch_are_frozen_and_put_back(training):
    with warnings.catch_warnings(action="ignore"):
        env = SerialEnv(
            2, lambda: TransformedEnv(CountingEnv(), VecNorm(["reward"]).train(training))
        )
    assert evaluate(env, episodes=2)["return"].tolist() == [3, 3]
    for (norm,) in env.call("transform"):
        assert (norm.statistics("reward").count, norm.training) == (0, training)


def test_members_earn_only_while_they_are_active():
    rewards = Composite(team=Composite(reward=Unbounded((3, 1)), shape=(3,)))
    result = evaluate(CountingEnv(3, reward_spec=rewards, done_groups=["team"]), episodes=1)
    assert result["returns", "team", "reward"].tolist() == [[3, 2, 1]]
    assert result["return"].tolist() == [2]


def test_a_seed_repeats_the_episodes():
    first, again, other = (evaluate(GymEnv("CartPole-v1"), seed=s)["return"] for s in (1, 1, 2))
    assert first.equal(again)
    assert not first.equal(other)


def test_compiled_it_gives_the_same_scores(native_turns):
    env = TransformedEnv(GymEnv("Pendulum-v1"), VecNorm(), CatFrames(2))
    actor = StochasticActor(nn.Linear(6, 2), env.action_spec)
    env.rollout(20)
    policy = Collector(env, actor, frames_per_batch=1).inference_policy()
    eager, compiled = (
        evaluate(GymEnv("Pendulum-v1"), policy, 2, seed=0, cut_at=30, compile=mode)
        for mode in (False, "strict")
    )
    assert_same(compiled, eager, tolerance=1e-3)
    assert sum(native_turns) >= 50


def test_endless_episodes_and_no_episodes_are_refused():
    with pytest.raises(RuntimeError, match="StepCounter"):
        evaluate(CountingEnv(10**9), max_steps=40)
    with pytest.raises(ValueError, match="at least 1"):
        evaluate(CountingEnv(), episodes=0)


def test_misplaced_envs_and_networks_are_explained():
    env = TransformedEnv(CountingEnv(), VecNorm())
    actor = StochasticActor(nn.Linear(1, 2), env.action_spec)
    with pytest.raises(ValueError, match="normalised twice"):
        evaluate(env, Collector(env, actor, frames_per_batch=1).inference_policy())
    with pytest.raises(TypeError, match="Wrap this network"):
        evaluate(env, nn.Sequential(nn.Linear(1, 2)))
    with pytest.raises(TypeError, match="Wrap a Gymnasium env"):
        evaluate(GymEnv("CartPole-v1").gym_env)
