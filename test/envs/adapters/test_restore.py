import copy
import importlib
import itertools
import os
import random
import re
import warnings
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.utils import EzPickle
from gymnasium.vector import AutoresetMode

from rlkit.collectors import Collector
from rlkit.envs import (
    EnvBase,
    EnvPoolEnv,
    FrameSkip,
    GymEnv,
    ParallelEnv,
    PettingZooEnv,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    as_gymnasium,
)
from rlkit.envs.adapters import tape
from rlkit.specs import Categorical, Unbounded
from rlkit.testing import assert_same
from rlkit.training import load, save

pytestmark = [
    pytest.mark.filterwarnings("error:.*new episodes"),
    pytest.mark.filterwarnings("ignore:.*is text"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]


class Console(gymnasium.Env, EzPickle):
    """Like an emulator: a generator of its own, a game that outlasts resets, and no copy."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(3)
    steps = 0

    def __init__(self, length=7):
        EzPickle.__init__(self, length)
        self.length, self.noise, self.memory, self.time = length, random.Random(), np.zeros(4), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.noise.seed(seed)
        self.time = 0
        return self.memory[2:] + self.noise.random(), {}

    def step(self, action):
        self.time, self.steps = self.time + 1, self.steps + 1
        self.memory += self.np_random.random(4) * (action if self.noise.random() < 0.7 else -1)
        return self.memory[2:].copy(), self.noise.random(), self.time == self.length, False, {}


class SavedConsole(Console):
    def state_dict(self):
        return {"noise": self.noise.getstate(), "memory": self.memory, "time": self.time}

    def load_state_dict(self, state):
        self.noise.setstate(state["noise"])
        self.memory, self.time = state["memory"], state["time"]


class Unsavable(SavedConsole):
    def state_dict(self):
        return {"seen": {1, 2}}


class Opaque(gymnasium.Env):
    """Its state is out of sight, as behind a C++ handle. Only a reset rebuilds it."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)
    replay_safe = True

    def __init__(self, length=7, hidden_stream=False):
        self.length, self.hidden_stream = length, hidden_stream

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if not (self.hidden_stream and seed is None and hasattr(self, "draw")):
            self.draw = np.random.default_rng(self.np_random.integers(2**31)).random
        self.clock = itertools.count(1)
        return np.float32([self.draw() + (options or {}).get("offset", 0)]), {}

    def step(self, action):
        return np.float32([self.draw() + action]), 0.0, next(self.clock) == self.length, False, {}


class Weather(Opaque):
    def step(self, action):
        observation, *rest = super().step(action)
        return observation + np.float32(int.from_bytes(os.urandom(3)) / 2**24), *rest


class Bonus(gymnasium.RewardWrapper):
    """It counts all steps, and that shows only in the rewards."""

    count = 0

    def reward(self, reward):
        self.count += 1
        return reward + self.count


class SavedBonus(Bonus):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def gym(name, **options):
    needs = {"v5$": "mujoco", "Lunar|Bipedal": "Box2D", "MiniGrid": "minigrid"}
    for pattern, module in (needs | {"Maze": "gymnasium_robotics"}).items():
        if re.search(pattern, name):
            pytest.importorskip(module)
    return GymEnv(name, **options)


def wrapped():
    return GymEnv(stacked(gymnasium.make("CartPole-v1")))


def stacked(env):
    env = wrappers.RecordEpisodeStatistics(env)
    env = wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.StickyAction(env, 0.3)))
    return wrappers.FrameStackObservation(wrappers.DelayObservation(env, 2), 3)


def vector(mode, kind="sync"):
    return GymEnv(gymnasium.make_vec("CartPole-v1", 3, kind, {"autoreset_mode": mode}))


def mpe(name, **options):
    pytest.importorskip("mpe2")
    return PettingZooEnv(importlib.import_module(f"mpe2.{name}").parallel_env(**options))


def atari():
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    env = gymnasium.make("ALE/Breakout-v5", max_episode_steps=17)
    return GymEnv(wrappers.FrameStackObservation(env, 2))


ENVS = {
    "CartPole": partial(gym, "CartPole-v1"),
    "Pendulum": partial(gym, "Pendulum-v1", max_episode_steps=17),
    "FrozenLake": partial(gym, "FrozenLake-v1"),
    "Blackjack": partial(gym, "Blackjack-v1"),
    "Hopper": partial(gym, "Hopper-v5", info_keys=["x_velocity"]),
    "Ant": partial(gym, "Ant-v5", max_episode_steps=17),
    "Atari": atari,
    "wrappers": wrapped,
    "LunarLander": partial(gym, "LunarLander-v3", max_episode_steps=17, enable_wind=True),
    "BipedalWalker": partial(gym, "BipedalWalker-v3", max_episode_steps=17),
    "Taxi": partial(gym, "Taxi-v4", max_episode_steps=17),
    "MiniGrid": partial(gym, "MiniGrid-DoorKey-5x5-v0", max_episode_steps=17),
    "PointMaze": partial(gym, "PointMaze_UMaze-v3", max_episode_steps=17),
    "safe to replay": lambda: GymEnv(Opaque()),
    "console": lambda: GymEnv(SavedConsole()),
    "console in wrappers": lambda: GymEnv(stacked(wrappers.TimeLimit(SavedConsole(), 6))),
    "a wrapper with state": lambda: GymEnv(SavedBonus(gymnasium.make("CartPole-v1"))),
    "async": partial(vector, AutoresetMode.NEXT_STEP, "async"),
    "an rlkit env inside": lambda: GymEnv(as_gymnasium(gym("CartPole-v1"))),
    **{f"vector {mode.name}": partial(vector, mode) for mode in AutoresetMode},
    "vector under a skip": lambda: TransformedEnv(vector(AutoresetMode.NEXT_STEP), FrameSkip(3)),
    "spread": partial(mpe, "simple_spread_v4", max_cycles=7),
    "speaker": partial(mpe, "simple_speaker_listener_v4", max_cycles=7, continuous_actions=True),
    "serial": lambda: SerialEnv(2, lambda: TransformedEnv(gym("CartPole-v1"), StepCounter(9))),
    "parallel": lambda: ParallelEnv(3, wrapped, 2, start_method="fork"),
}


def collector(make, seed=0, steps=20):
    env = make()
    if seed is not None:
        env.set_seed(seed)
    return Collector(env, frames_per_batch=steps * env.batch_size.numel())


def take(collector, batches=1):
    return torch.cat(list(itertools.islice(collector, batches)), -1)


def check_resume(make, folder, seed=0):
    with collector(make, seed) as first, collector(make, seed) as second:
        take(first, 2)
        save(folder, collector=first)
        expected = take(first, 3)
        load(folder, collector=second)
        assert_same(take(second), expected[..., :20])
        save(folder, collector=second)  # A restored tape goes on, and a used env can be loaded.
        load(folder, collector=first)
        assert_same(take(first, 2), expected[..., 20:])


COSTLY = ("Ant", "PointMaze", "Blackjack", "Taxi")  # Others of their families are quick.


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] if name in COSTLY else []) for name in ENVS],
)
def test_a_simulator_goes_on_bit_for_bit(name, tmp_path):
    check_resume(ENVS[name], tmp_path)


@pytest.mark.parametrize(
    "name",
    ["CartPole", "vector SAME_STEP", pytest.param("async", marks=pytest.mark.slow), "speaker"],
)
def test_so_does_one_that_was_never_seeded(name, tmp_path):
    check_resume(ENVS[name], tmp_path, seed=None)


def test_the_options_of_a_reset_are_replayed():
    first, second = GymEnv(Opaque()), GymEnv(Opaque())
    start = first.reset(seed=0, options={"offset": 50})
    second.load_state_dict(first.state_dict())
    assert start["observation"] > 50
    assert_same(*(env.step(start.clone().set("action", 1)) for env in (first, second)))


@pytest.mark.parametrize("kind", [Console, SavedConsole])
@pytest.mark.filterwarnings("ignore:.*new episodes")
def test_a_load_steps_no_env_that_has_not_allowed_it(kind, tmp_path):
    first, second = (collector(lambda: GymEnv(kind())) for _ in range(2))
    take(first)
    save(tmp_path, collector=first)
    load(tmp_path, collector=second)
    assert second.env.gym_env.steps == 0


def test_a_replay_holds_only_the_running_episode():
    running = collector(lambda: GymEnv(Opaque(7)), steps=500)
    take(running)
    assert running.env.state_dict()["_extra_state"]["simulator"]["actions"].size == 8 * (500 % 7)


def test_an_episode_that_is_too_long_to_replay_is_given_up(monkeypatch):
    monkeypatch.setattr(tape, "LONGEST", 6)
    first, second = (collector(lambda: GymEnv(Opaque(None))) for _ in range(2))
    take(first)
    second.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="new episodes.*too long to replay"):
        take(second)


def test_a_state_that_no_checkpoint_can_hold_does_not_stop_a_save(tmp_path):
    first, second = (collector(lambda: GymEnv(Unsavable())) for _ in range(2))
    take(first)
    with pytest.warns(UserWarning, match="will start new episodes.*Unsavable.*holds more than"):
        save(tmp_path, collector=first)
    with pytest.warns(UserWarning, match="holds more than"):
        load(tmp_path, collector=second)
    assert second.frames == first.frames


def test_a_checkpoint_can_call_only_setters():
    first, second = collector(ENVS["CartPole"]), collector(ENVS["CartPole"])
    take(first)
    state = first.state_dict()
    state["env"]["_extra_state"]["simulator"]["anchor"]["settings"] = {"x": ["close", [], {}]}
    second.load_state_dict(state)
    with pytest.warns(UserWarning, match="new episodes.*close is no setter"):
        take(second)


def test_pixels_are_restored_without_rendering_the_replay(tmp_path):
    class Drawn(Opaque):
        render_mode, frames = "rgb_array", itertools.count()

        def render(self):
            next(self.frames)
            return np.full((2, 2, 3), self.np_random.bit_generator.state["state"]["state"] % 256)

    first, second = (collector(lambda: GymEnv(Drawn(), from_pixels=True)) for _ in range(2))
    take(first)
    before = next(Drawn.frames)
    second.load_state_dict(first.state_dict())
    assert next(Drawn.frames) == before + 1
    assert_same(take(second), take(first))


def test_a_setting_that_was_changed_in_mid_episode_is_restored():
    def make():
        return SerialEnv(2, ENVS["Pendulum"])

    first, second = collector(make), collector(make)
    for gravity in (3.0, 10.0, 5.0):
        take(first)
        first.env.call("set_wrapper_attr", "g", gravity)
    second.load_state_dict(first.state_dict())
    assert second.env.call("g") == [5.0, 5.0]
    assert_same(take(second), take(first))


def test_other_settings_are_kept_and_end_the_episode():
    first, second = collector(ENVS["Pendulum"]), collector(partial(ENVS["Pendulum"], g=1.0))
    take(first)
    second.load_state_dict(first.state_dict())
    assert second.env.gym_env.unwrapped.g == 1.0
    with pytest.raises(RuntimeError, match=r"Reset all.*Pendulum-v1 arrived at another"):
        second.env.step(second.env.rand_action())


def test_a_state_from_before_the_first_reset_keeps_the_seed():
    first, second = collector(ENVS["CartPole"], 3), collector(ENVS["CartPole"], 4)
    take(second)
    second.load_state_dict(first.state_dict())
    assert_same(take(second), take(first))


def test_a_state_is_a_copy():
    first = collector(ENVS["console"])
    take(first)
    state = first.state_dict()
    expected = take(first)
    for own in (state, copy.deepcopy(state), state):
        first.load_state_dict(own)
        assert_same(take(first), expected)


class Plain(EnvBase):
    def __init__(self):
        super().__init__(Unbounded(1), Categorical(2))

    def set_seed(self, seed):
        super().set_seed(seed)
        self.stream = random.Random(seed)

    def _reset(self, mask):
        self.time = 0
        return {"observation": torch.tensor([self.stream.random()])}

    def _step(self, td):
        self.time += 1
        seen, done = torch.tensor([self.stream.random()]), torch.tensor([self.time == 7])
        return {"observation": seen, "reward": torch.zeros(1), "done": done}


def pool():
    pytest.importorskip("envpool")
    return EnvPoolEnv("CartPole-v1", 2)


def mixed():
    factories = [lambda: GymEnv(Opaque()), lambda: GymEnv(Weather())]
    return TransformedEnv(ParallelEnv(2, factories, 2, start_method="fork"), StepCounter())


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (pool, "EnvPool cannot save"),
        (lambda: GymEnv(Weather()), "Weather arrived at another observation"),
        (lambda: GymEnv(Opaque(hidden_stream=True)), "Opaque (raised|arrived)"),
        (mixed, "Weather arrived"),
        (lambda: GymEnv(Console()), "Console must have state_dict.*or declare replay_safe"),
        (lambda: GymEnv(Bonus(gymnasium.make("CartPole-v1"))), "Bonus must have state_dict"),
        (lambda: GymEnv(Bonus(SavedConsole())), "Bonus must have state_dict"),
        (Plain, "Plain keeps stream, time outside register_state"),
        (lambda: SerialEnv(2, Plain), "Plain keeps"),
    ],
)
def test_lost_episodes_are_named_once_and_replaced_by_new_ones(make, why, tmp_path):
    def starts(batch):
        return batch["observation"][batch["is_init"].squeeze(-1)][:, 0].tolist()

    with collector(make) as first:
        seen = starts(take(first, 2))
        save(tmp_path, collector=first)
    resumed = []
    for _ in range(2):
        with collector(make) as second, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            load(tmp_path, collector=second)
            resumed.append(take(second, 2))
        (said,) = [each for each in caught if each.category is UserWarning]
        assert re.search(f"new episodes start.*{why}", str(said.message))
    assert resumed[0]["is_init"][..., 0, :].all()
    assert not set(starts(resumed[0])) & set(seen)
    assert starts(resumed[0]) == starts(resumed[1])


@pytest.mark.parametrize(
    ("saved", "other", "why"),
    [
        (partial(gym, "HalfCheetah-v5"), partial(gym, "Walker2d-v5"), "is HalfCheetah-v5, but"),
        (pool, lambda: SerialEnv(2, ENVS["CartPole"]), "another backend"),
        (lambda: SerialEnv(2, ENVS["CartPole"]), pool, "another backend"),
    ],
)
def test_the_state_of_another_simulator_is_refused(saved, other, why, tmp_path):
    first, second, twin = collector(saved), collector(other), collector(other)
    for each in (first, second, twin):
        take(each)
    save(tmp_path, collector=first)
    with pytest.raises(ValueError, match=f"'collector' does not fit.*{why}"):
        load(tmp_path, collector=second)
    assert_same(take(second), take(twin))


@pytest.mark.parametrize(
    "make",
    [
        pool,
        Plain,
        lambda: GymEnv(Opaque(hidden_stream=True)),
        lambda: ParallelEnv(
            2, lambda: TransformedEnv(Plain(), StepCounter()), 2, start_method="fork"
        ),
    ],
)
def test_a_refused_load_leaves_even_an_unrestorable_env_running(make, tmp_path):
    with collector(make, 1) as first, collector(make) as second, collector(make) as twin:
        for each in (first, first, second, twin):
            take(each)
        save(tmp_path, collector=first, env=first.env, net=torch.nn.Linear(1, 2))
        with pytest.raises(ValueError, match="'net' does not fit"):
            load(tmp_path, collector=second, env=second.env, net=torch.nn.Linear(1, 3))
        assert_same(take(second), take(twin))


def test_an_env_may_be_saved_beside_its_collector(tmp_path):
    first, second = collector(ENVS["CartPole"]), collector(ENVS["CartPole"])
    take(first)
    save(tmp_path, collector=first, env=first.env)
    load(tmp_path, collector=second, env=second.env)
    assert_same(take(second), take(first))


@pytest.mark.parametrize("make", [ENVS["CartPole"], pool])
def test_a_state_from_before_simulators_were_saved_starts_new_episodes(make):
    first, second = collector(make), collector(make)
    old = take(first)
    state = first.state_dict()
    state["env"]["_extra_state"]["simulator"] = None
    second.load_state_dict(state)
    with pytest.warns(UserWarning, match="new episodes"):
        assert not take(second)["observation"][..., 0, :].equal(old["observation"][..., 0, :])
