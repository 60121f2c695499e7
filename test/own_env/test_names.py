"""An observation keeps its key and its value, and switches nothing on, whatever it is called."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlkit.collectors import Collector
from rlkit.data import (
    LazyTensorStorage,
    PrioritizedSampler,
    ReplayBuffer,
    SliceSampler,
    Windows,
    audit,
    label_episodes,
    load_dataset,
    save_dataset,
)
from rlkit.envs import GymEnv, RewardScaling, RewardSum, TransformedEnv, step_mdp
from rlkit.modules import MLP, QValueActor, StochasticActor, ValueOperator
from rlkit.objectives import GAE, ClipPPOLoss, DQNLoss
from rlkit.recipes import collect_dataset, load_policy

NAMES = [
    "discount", "mask", "index", "priority_weight", "advantage", "value_target", "state_value",
    "action_log_prob", "action_value", "cost", "episode", "source", "episode_reward", "active",
    "return_to_go", "history",
]  # fmt: skip
FLOAT = spaces.Box(0, 1, (1,))


class Shop(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, name, space=FLOAT):
        self.name, self.space = name, space
        self.observation_space = spaces.Dict([(name, space), ("time", FLOAT)])

    def look(self):
        self.up = int(self.np_random.integers(2))
        value = np.full(self.space.shape, self.up, self.space.dtype)
        return {self.name: value, "time": np.float32([self.time / 6])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        self.time, reward = self.time + 1, 1.0 + (action == self.up)
        return self.look(), reward, False, self.time == 6, {"price": 3.0}


def collected(name, kind=StochasticActor):
    torch.manual_seed(0)
    env = TransformedEnv(GymEnv(Shop(name)), RewardSum())
    env.set_seed(0)
    actor = kind(MLP(2, 2, [4]), env.action_spec, in_keys=[name, "time"])
    return actor, next(iter(Collector(env, actor, frames_per_batch=18, init_random_frames=6)))


def same_column(name, ours, plain):
    return all(ours[*side, name].equal(plain[*side, "plain"]) for side in ((), ("next",)))


@pytest.mark.parametrize("name", NAMES)
def test_in_rollouts_estimators_and_an_on_policy_loss(name):
    def outcome(key):
        actor, batch = collected(key)
        critic = ValueOperator(MLP(2, 1, [4]), in_keys=[key, "time"])
        batch = GAE(value_network=critic)(batch)
        return batch, ClipPPOLoss(actor, critic, clip_value=0.1)(batch.exclude("next"))

    (batch, terms), (plain, expected) = outcome(name), outcome("plain")
    assert same_column(name, batch, plain)
    assert step_mdp(batch)[name].equal(batch["next", name])
    assert (terms == expected).all()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("sampler", "n_step"),
    [(lambda: None, 1), (PrioritizedSampler, 3), (partial(SliceSampler, slice_len=8, pad=True), 1)],
    ids=["uniform", "prioritized", "slices"],
)
def test_in_samples_and_an_off_policy_loss(name, sampler, n_step):
    def outcome(key):
        actor, batch = collected(key, QValueActor)
        options = {"n_step": n_step, "gamma": 0.5} if n_step > 1 else {}
        buffer = ReplayBuffer(LazyTensorStorage(18), sampler(), 16, seed=0, **options)
        buffer.update_priority(buffer.extend(batch), torch.arange(1.0, 19))
        sample = RewardScaling(loc=1.0)(buffer.sample()) if n_step == 1 else buffer.sample()
        return sample, DQNLoss(actor)(sample)

    (sample, terms), (plain, expected) = outcome(name), outcome("plain")
    assert same_column(name, sample, plain)
    assert (terms == expected).all()


@pytest.mark.parametrize("name", NAMES)
def test_in_datasets_and_windows(name):
    def outcome(key):
        save_dataset(collected(key)[1].select(key, "time", "action", "is_init", "next"), key)
        data = label_episodes(load_dataset(key))
        return data, Windows(data, 4, 8, pad=True, history=1, observation_key=key, seed=0).sample()

    (data, windows), (plain, expected) = outcome(name), outcome("plain")
    assert same_column(name, data, plain)
    assert same_column(name, windows, expected)
    assert data["next", "done"].flatten().tolist() == ([False] * 5 + [True]) * 3
    assert "cost_to_go" not in data
    assert len(audit(name)) == len(audit("plain"))


def parameters(summary):
    return torch.cat([p.flatten() for p in load_policy(summary["out"])[0].parameters()])


@pytest.mark.parametrize(
    ("algorithm", "name", "space", "changes"),
    [
        ("ppo", "mask", spaces.Box(0, 1, (), bool), {}),
        ("ppo", "features", FLOAT, {"recurrent": "gru"}),
        ("ppo", "recurrent_state", FLOAT, {"recurrent": "gru"}),
        ("dqn", "features", FLOAT, {"dueling": True}),
        ("dqn", "index", spaces.Discrete(2), {"prioritized": True}),
        ("ppo-lag", "episode_cost", FLOAT, {"cost_key": "price"}),
        ("ppo-lag", "cost", FLOAT, {"cost_key": "price"}),
        *[("a2c", name, FLOAT, {}) for name in ("reward", "done", "next", "collector", "rlkit")],
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_in_a_whole_run(algorithm, name, space, changes, train):
    ours, plain = (train(algorithm, partial(Shop, n, space), **changes) for n in (name, "plain"))
    assert parameters(ours).equal(parameters(plain))
    assert ours["eval_return"] == plain["eval_return"]
    assert load_policy(ours["out"])[0].predict(Shop(name, space).reset()[0]) in (0, 1)


@pytest.mark.parametrize("name", ["source", "cost"])
def test_in_a_collected_dataset(name, train):
    run = train("a2c", Shop, env_kwargs={"name": name})["out"]
    (source,) = collect_dataset([run], "data", frames=12, env=Shop)
    data = load_dataset("data")
    assert data["next", name][:5].equal(data[name][1:6])
    assert (source["episodes"], "cost" in source) == (2, False)


def test_a_key_that_every_transition_needs_moves_the_observation():
    data = GymEnv(Shop("reward")).rollout(6)
    assert data["observed_reward"].max() <= 1 <= data["next", "reward"].min()
