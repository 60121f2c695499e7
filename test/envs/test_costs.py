"""A cost travels beside the reward, and is never mistaken for one."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rlkit.collectors import evaluate
from rlkit.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from rlkit.envs import (
    FrameSkip,
    GymEnv,
    ParallelEnv,
    PointCircleEnv,
    RewardClipping,
    RewardSum,
    SerialEnv,
    TransformedEnv,
    VelocityCost,
    as_gymnasium,
    check_env_specs,
    make_env,
    step_mdp,
)
from rlkit.training import RunConfig


class Five(gymnasium.Env):
    """Step t of three earns 2 and costs 10 t."""

    observation_space = action_space = gymnasium.spaces.Box(0, 3, (1,))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 2.0, self.time == 3, False, {"cost": 10 * self.time}


class Six(Five):
    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, info.pop("cost"), terminated, truncated, info


class Hidden(Six):
    def step(self, action):
        return tuple(super().step(action))


class Passing(gymnasium.Wrapper):
    pass


def vector(mode):
    return lambda: GymEnv(SyncVectorEnv([Five, Five], autoreset_mode=mode), cost="cost")


@pytest.mark.parametrize(
    "make",
    [
        lambda: GymEnv(Six(), cost=True),
        lambda: GymEnv(Passing(Six()), cost="cost"),
        lambda: GymEnv(Hidden(), cost=True),
        lambda: GymEnv(Five(), cost=True),
        lambda: GymEnv(Five(), cost=lambda info: [info["cost"]]),
        lambda: SerialEnv(2, lambda: GymEnv(Six(), cost=True)),
        lambda: ParallelEnv(2, lambda: GymEnv(Six(), cost=True), start_method="fork"),
        lambda: GymEnv(as_gymnasium(GymEnv(Six(), cost=True)), cost="cost"),
        lambda: GymEnv(as_gymnasium(SerialEnv(2, lambda: GymEnv(Six(), cost=True))), cost="cost"),
        *map(vector, AutoresetMode),
    ],
)
def test_every_source_gives_the_same_costs(make):
    with TransformedEnv(make(), RewardSum(), RewardClipping(-1, 1)) as env:
        data = env.rollout(5, break_when_any_done=False)
        after = data["next"].reshape(-1, 5)[-1]
        assert after["cost"].flatten().tolist() == [10, 20, 30, 10, 20]
        assert after["episode_cost"].flatten().tolist() == [10, 30, 60, 10, 30]
        assert after["reward"].flatten().tolist() == [1] * 5
        assert "cost" not in data
        assert "cost" not in step_mdp(data)
        scores = evaluate(env, episodes=2)
    assert (scores["return"].tolist(), scores["cost"].tolist()) == ([3, 3], [60, 60])


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (Hidden, lambda name: GymEnv(name, cost=True)),
        (Five, lambda name: GymEnv(name, cost=True)),
        (Six, lambda name: RunConfig(env=name, backend="gymnasium", cost_key="cost").make_env(1)),
        (Five, lambda name: RunConfig(env=name, backend="gymnasium", cost_key="cost").make_env(1)),
    ],
)
def test_a_registered_env_keeps_its_cost_and_its_time_limit(kind, make, monkeypatch):
    spec = EnvSpec("Costly-v0", kind, max_episode_steps=2)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with make(spec.id) as env:
        env.set_seed(0)
        after = env.rollout(3, break_when_any_done=False)["next"]
        env.load_state_dict(env.state_dict())
    assert after["cost"].flatten().tolist() == [10, 20, 10]
    assert after["truncated"].flatten().tolist() == [False, True, False]


@pytest.mark.parametrize("options", [{}, {"disable_env_checker": True}, None])
def test_six_values_must_be_declared(options, monkeypatch):
    spec = EnvSpec("Costly-v0", Six, max_episode_steps=2)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with pytest.raises((ValueError, gymnasium.error.Error), match="pass cost=True"):
        (GymEnv(Six()) if options is None else GymEnv(spec.id, **options)).rollout(2)


def test_skipped_frames_and_n_step_samples_add_costs_up():
    skipping = TransformedEnv(GymEnv(Six(), cost=True), FrameSkip(2))
    assert skipping.rollout(2)["next", "cost"].flatten().tolist() == [30, 30]
    sampler = SamplerWithoutReplacement()
    buffer = ReplayBuffer(LazyTensorStorage(3), sampler, 3, n_step=2, gamma=0.5)
    buffer.extend(GymEnv(Six(), cost=True).rollout(3))
    sample = buffer.sample()
    assert sample["next", "cost"][sample["index"].argsort()].flatten().tolist() == [20, 35, 30]


def test_a_cost_that_cannot_be_read_is_explained():
    with pytest.raises(ValueError, match=r"6 values.*cost=True"):
        GymEnv(Hidden()).rollout(1)
    with pytest.raises(KeyError, match=r"info\['costs'\].*'cost'"):
        GymEnv(Five(), cost="costs").rollout(1)
    with pytest.raises(KeyError, match="x_velocity"):
        GymEnv("CartPole-v1", cost=VelocityCost(1)).rollout(1)
    with pytest.raises(ValueError, match="cost"):
        GymEnv(Five(), cost=lambda info: np.nan).rollout(1)
    with pytest.raises(TypeError, match="a key of info"):
        GymEnv(Five(), cost=3.2)
    with pytest.raises(ValueError, match="PointCircle-v0 is a native task"):
        RunConfig(env="PointCircle-v0", backend="native", speed_limit=1.0).make_env(1)
    with pytest.raises(ValueError, match="both give the cost"):
        RunConfig(env="Hopper-v5", speed_limit=1.0, cost_key="cost")
    assert "cost" not in GymEnv(Six(), cost=False).rollout(1)["next"]


@pytest.mark.parametrize("backend", ["gymnasium", "envpool"])
def test_the_speed_limit_costs_one_above_it(backend):
    pytest.importorskip("envpool" if backend == "envpool" else "mujoco")
    with make_env("HalfCheetah-v5", 2, backend, seed=0, cost=VelocityCost(0.5)) as env:
        data = env.rollout(60)
    speed = data["next", "reward"] + 0.1 * data["action"].square().sum(-1, keepdim=True)
    assert data["next", "cost"].equal((speed.abs() > 0.5).float())
    assert 0.1 < data["next", "cost"].mean() < 0.9


def test_the_circle_pays_most_where_it_costs():
    env = PointCircleEnv(batch_size=16)
    check_env_specs(env)

    def reckless(td):
        position = td["observation"][..., :2]
        tangent = torch.stack([-position[..., 1], position[..., 0]], -1)
        outwards = position * (0.8 - position.norm(dim=-1, keepdim=True))
        return td.set("action", (3 * tangent + 6 * outwards).clamp(-1, 1))

    safe, fast = (evaluate(env, policy, 16, seed=0) for policy in (env.scripted_policy, reckless))
    assert safe["cost"].max() == 0
    assert fast["cost"].min() > 80
    assert fast["return"].mean() > 1.3 * safe["return"].mean() > 130
