"""An env's units and the names of its observations do not change what is learned."""

import math
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box
from tensordict import TensorDict

from rlkit.data import save_dataset
from rlkit.envs import GymEnv, NormalizeAction, TransformedEnv
from rlkit.recipes import load_policy
from rlkit.recipes.common.registry import find_recipe
from rlkit.training import load

NAMES = ["discount", "mask", "index", "advantage", "features", "cost", "episode_reward", "action"]


class Tank(gymnasium.Env):
    """The same task in any units, under any names."""

    def __init__(self, low=-1.0, width=2.0, unit=1.0, zero=0.0, pay=1.0, names=("a", "b")):
        self.low, self.width, self.unit, self.zero, self.pay = low, width, unit, zero, pay
        self.action_space, self.names = Box(low, low + width, (2,)), names
        self.observation_space = spaces.Dict([(name, Box(-np.inf, np.inf, (1,))) for name in names])

    def look(self):
        seen = np.float32(self.zero + self.unit * self.level)
        return dict(zip(self.names, seen[:, None], strict=True))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.time = self.np_random.normal(size=2), 0
        return self.look(), {}

    def step(self, action):
        self.level, self.time = self.level + (action - self.low) / self.width - 0.5, self.time + 1
        return self.look(), -self.pay * abs(self.level).sum(), False, self.time == 6, {}


def other_units(seed):
    rng = np.random.default_rng(seed)
    width, unit, pay = (10.0 ** rng.uniform(-4, 4, 3)).tolist()
    low, zero = width * rng.uniform(-3, 3), unit * rng.uniform(-10, 10)
    names = rng.permutation(NAMES)[:2].tolist()
    return {"low": low, "width": width, "unit": unit, "zero": zero, "pay": pay, "names": names}


def weights(summary):
    """Those of the actor, the critics and their targets."""

    class Learned:
        state_dict = dict

        def load_state_dict(self, state):
            self.found = [
                v.flatten() for k, v in state["loss"].items() if "weight" in k or "bias" in k
            ]

    load(f"{summary['out']}/checkpoint", learner=(learned := Learned()))
    return torch.cat(learned.found)


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [
        ("ppo", {}),
        ("sac", {"n_step": 2, "prioritized": True}),
        pytest.param("td3", {}, marks=pytest.mark.slow),
    ],
)
def test_units_and_names_leave_the_first_updates_equal(algorithm, changes, train):
    run = partial(train, algorithm, Tank, lr=1e-2, adam_eps=1e-4, **changes)
    plain = run()
    assert (weights(plain) - weights(run(lr=1e-9))).abs().max() > 0.01  # It did learn.
    for seed in range(4):
        units = other_units(seed)
        other = run(env_kwargs=units)
        torch.testing.assert_close(weights(other), weights(plain), atol=2e-4, rtol=0)
        assert other["eval_return"] == pytest.approx(units["pay"] * plain["eval_return"], rel=1e-3)


@pytest.mark.parametrize("algorithm", ["bc", "td3bc", "cql", "iql", "bear", "plas"])
def test_so_they_do_offline(algorithm, train):
    def run(name, units):
        env = GymEnv(Tank(**units))
        env.set_seed(0)
        save_dataset(env.rollout(60, break_when_any_done=False), name)
        return train(algorithm, Tank, env_kwargs=units, dataset=name, lr=1e-3)

    plain, other = run("plain", {}), run("other", units := other_units(1))
    # Adam's first steps are as large for a gradient that is only rounding.
    assert (weights(other) - weights(plain)).abs().quantile(0.95) < 1e-5
    assert other["eval_return"] == pytest.approx(units["pay"] * plain["eval_return"], rel=1e-2)


class Probe(gymnasium.Env):
    """Random observations. It refuses an action outside its space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        return self.observation_space.sample(), 1.0, False, self.time == 4, {}


def box(low, high, dtype=np.float32):
    return Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)


BIG, VECTOR = np.finfo(np.float32).max, Box(-1, 1, (3,))
BOXES = {
    "whole": box([-10, 0], [10, 1], np.int64),
    "bytes": box([0], [255], np.uint8),
    "all of int64": box([0], [2**63 - 1], np.int64),
    "huge": box([-BIG, -BIG], [BIG, BIG]),
    "mixed": box([-1, 5, -np.inf, -np.inf, 3], [1, np.inf, 5, np.inf, 3]),
    "one open": box([-1, -np.inf], [1, np.inf]),
    "float64": box([[0.1, 0.1]], [[0.7, 0.7]], np.float64),
    "scalar": Box(-1, 2, ()),
}


@pytest.mark.parametrize(
    ("algorithm", "name"),
    [
        pytest.param(algorithm, name, marks=[] if quick else [pytest.mark.slow])
        for algorithm in ("ppo", "sac", "td3", "iql")
        for name in BOXES
        for quick in [algorithm == "ppo" or (algorithm != "td3" and name in ("whole", "mixed"))]
    ],
)
def test_any_box_gets_actions_of_its_own(algorithm, name, train):
    make, more = partial(Probe, VECTOR, BOXES[name]), {}
    if algorithm == "iql":
        env = TransformedEnv(GymEnv(make()), scale := NormalizeAction())
        data = env.rollout(20, break_when_any_done=False)
        save_dataset(scale.on_action(data), "data")
        more = {"dataset": "data"}
    summary = train(algorithm, make, **more)
    assert summary["eval_return"] == 4
    assert BOXES[name].contains(load_policy(summary["out"])[0].predict(VECTOR.sample()))


def sent(space, actions):
    scale = NormalizeAction()
    TransformedEnv(GymEnv(Probe(VECTOR, space)), scale)
    data = scale.on_action(TensorDict(action=torch.tensor(actions), batch_size=[len(actions)]))
    return data["action"], scale(data)["action"]


def test_each_kind_of_bound_is_mapped_as_described():
    own, back = sent(BOXES["mixed"], [[0.5] * 5, [-3.0] * 5])
    soft = [math.log1p(math.exp(x)) for x in (0.5, -0.5, -3, 3)]
    expected = [[0.5, 5 + soft[0], 5 - soft[1], 0.5, 3], [-1, 5 + soft[2], 5 - soft[3], -3, 3]]
    torch.testing.assert_close(own, torch.tensor(expected))
    torch.testing.assert_close(back[0], torch.tensor([0.5] * 4 + [0.0]))


def test_whole_numbers_get_equal_shares():
    own, _ = sent(box([2], [5], np.int8), torch.linspace(-1, 1, 400)[:, None].tolist())
    assert own.flatten().long().bincount().tolist() == [0, 0, 100, 100, 100, 100]


def test_an_offline_policy_keeps_to_the_range_of_its_data_where_the_env_has_none(train):
    make = partial(Probe, VECTOR, box([-np.inf], [np.inf]))
    actions = iter([500.0, 700.0] * 10)
    policy = lambda td: td.set("action", torch.tensor([next(actions)]))  # noqa: E731
    save_dataset(GymEnv(make()).rollout(20, policy, break_when_any_done=False), "data")
    summary = train("bc", make, dataset="data")
    assert 500 < load_policy(summary["out"])[0].predict(VECTOR.sample()) < 700


class Level(gymnasium.Env):
    """The reward is for telling a high observation from a low one."""

    action_space = spaces.Discrete(2)

    def __init__(self, low, high, shape, dtype, pay=1.0):
        self.observation_space, self.values = Box(0, high, shape, dtype), (low, high)
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.up, space = int(self.np_random.integers(2)), self.observation_space
        return np.full(space.shape, self.values[self.up], space.dtype), {}

    def step(self, action):
        reward = self.pay * (action == self.up)
        return self.reset()[0], reward, True, False, {}


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
@pytest.mark.parametrize("level", [(9000, 9010, (2,), np.int64), (1e-7, 2e-7, (), np.float32)])
def test_numbers_of_any_size_and_dtype_are_learned_from(algorithm, level, train):
    more = {"epochs": 4} if algorithm == "ppo" else {"updates_per_frame": 0.5}
    summary = train(
        algorithm, partial(Level, *level), frames=192, lr=2e-2, eval_episodes=20, **more
    )
    assert summary["eval_return"] == 1


@pytest.mark.parametrize(
    ("shape", "high", "seen"),
    [
        ((40, 44), 255, (1, 40, 44)),
        ((32, 32, 3), 255, (3, 36, 36)),
        ((2, 36, 40, 3), 255, (6, 36, 40)),
        ((2, 3, 36, 40), 255, (6, 36, 40)),
        ((40, 40, 1), 5, (1, 40, 40)),
    ],
)
def test_pictures_of_any_layout_are_convolved_at_full_contrast(shape, high, seen, tiny):
    config = tiny("dqn", partial(Level, high, high, shape, np.uint8))
    collector = find_recipe("dqn").make_collector(config)
    image = next(iter(collector))["observation"][0, 0]
    assert (image.shape, image.max()) == (seen, 255)
    assert any(isinstance(part, torch.nn.Conv2d) for part in collector.policy.modules())


@pytest.mark.parametrize("pay", [1e-3, -1e3])
def test_the_support_of_c51_follows_the_returns(pay, train):
    class Steady(Probe):
        def step(self, action):
            observation, _, _, ended, info = super().step(action)
            return observation, pay, ended, False, info

    summary = train("dqn", partial(Steady, VECTOR, spaces.Discrete(2)), distribution="c51")
    (support,) = [v for k, v in load_policy(summary["out"])[0].named_buffers() if "support" in k]
    whole = sum(0.99**step for step in range(4))  # Each scaled reward has the size 1.
    expected = sorted(math.copysign(whole, pay) * share for share in (-0.1, 1.1))
    assert support[[0, -1]].tolist() == pytest.approx(expected, rel=1e-4)


def test_a_given_support_is_in_the_units_of_the_env(train):
    make = partial(Level, 0, 1, (1,), np.float32, 1000.0)
    summary = train("dqn", make, distribution="c51", v_min=0.0, v_max=1000.0)
    (support,) = [v for k, v in load_policy(summary["out"])[0].named_buffers() if "support" in k]
    assert support[0] == 0
    assert 1.1 < support[-1] < 2  # About half of the rewards are 1000, and the others 0.


def test_the_buffer_holds_raw_observations_and_rewards(train):
    units = {"unit": 1e-3, "zero": 500.0, "pay": 1e6}
    summary = train("sac", Tank, env_kwargs=units)
    config = load_policy(summary["out"])[1]
    with config.make_buffer(config.make_training_env()) as buffer:
        load(f"{summary['out']}/checkpoint", buffer=buffer)
        assert (buffer[:]["a"] - 500).abs().max() < 0.01
        assert buffer[:]["next", "reward"].mean() < -1e5


def test_offline_frames_are_stacked_as_the_policy_stacks_them(tiny):
    env = GymEnv(Tank())
    save_dataset(data := env.rollout(18, break_when_any_done=False), "data")
    config = tiny("bc", Tank, frame_stack=3, dataset="data")
    batch = next(config.load_transitions().batches(64, "cpu"))
    levels = data["a"].flatten().tolist()
    for row in batch:
        step = levels.index(row["a"][-1].item())
        expected = [levels[max(step - back, step // 6 * 6)] for back in (2, 1, 0)]
        assert row["a"].tolist() == expected
        assert row["next", "a"].tolist() == [*expected[1:], data["next", "a"][step].item()]
