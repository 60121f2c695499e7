import copy
import enum
import importlib
import itertools
import os
import random
import re
import warnings
from functools import partial
from types import SimpleNamespace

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
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]


class Console(gymnasium.Env, EzPickle):
    """Like an emulator: generators of its own, a game that outlasts resets, and no copy."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(3)

    def __init__(self, length=7):
        EzPickle.__init__(self, length)
        self.length, self.sticky, self.noise = length, random.Random(), None
        self.memory = np.zeros(4)
        self.screen = self.memory[2:]  # A view, which must stay one.

    def reset(self, *, seed=None, options=None):
        if seed is not None or self.noise is None:
            self.sticky.seed(seed)
            self.noise = self.also_noise = np.random.RandomState(seed)
        self.time = 0
        return self.screen.copy(), {}

    def step(self, action):
        self.time += 1
        self.memory += self.noise.rand(4) * (action if self.sticky.random() < 0.7 else -1)
        return self.screen.copy(), self.also_noise.rand(), self.time == self.length, False, {}


class Levels(gymnasium.Env):
    """It points at one of its objects after another, and at rows of a table."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2)

    firsts = itertools.cycle(range(3))

    def __init__(self):
        self.levels = [SimpleNamespace(height=float(i), visits=0) for i in range(3)]
        self.table = np.arange(20, dtype=np.float32).reshape(10, 2)
        self.level, self.row, self.episodes = self.levels[next(self.firsts)], self.table[0], 0

    def reset(self, *, seed=None, options=None):
        self.episodes, self.time = self.episodes + 1, 0
        self.level = self.levels[self.episodes % 3]
        self.level.visits += 1
        return self.row.copy(), {}

    def step(self, action):
        self.time += 1
        self.row = self.table[self.time + action]
        seen = self.row + np.float32([self.level.height, self.level.visits])
        return seen, 0.0, self.time == 7, False, {}


class Opaque(gymnasium.Env):
    """Its state is out of sight, as behind a C++ handle. Only a reset rebuilds it."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, length=7, hidden_stream=False):
        self.length, self.hidden_stream = length, hidden_stream

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if not (self.hidden_stream and seed is None and hasattr(self, "draw")):
            self.draw = np.random.default_rng(self.np_random.integers(2**31)).random
        self.clock = itertools.count(1)
        return np.float32([self.draw()]), {}

    def step(self, action):
        return np.float32([self.draw() + action]), 0.0, next(self.clock) == self.length, False, {}


class Weather(Opaque):
    def step(self, action):
        observation, *rest = super().step(action)
        return observation + np.float32(int.from_bytes(os.urandom(3)) / 2**24), *rest


Side = enum.Enum("Side", ["SHORT", "FLAT", "LONG"], start=0)
MARKETS = {"open": [SimpleNamespace(price=float(i), fees=[i]) for i in range(5)]}


class Trader(gymnasium.Env):
    """It points at objects that are not its own: members of an enum, and rows of tables."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (4,)), spaces.Discrete(3)

    def __init__(self):
        self.days = [SimpleNamespace(number=i) for i in range(300)]
        self.side = self.last_side = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.last_side, self.side, self.time = self.side or Side.FLAT, Side.FLAT, 0
        self.market = MARKETS["open"][self.np_random.integers(5)]
        self.day = self.days[self.np_random.integers(300)]
        return self.step(1)[0], {}

    def step(self, action):
        self.side, self.time = list(Side)[action], self.time + 1
        seen = np.float32([self.side.value, self.market.price, *self.market.fees, self.day.number])
        return seen, float(self.last_side.value), self.time == 8, False, {}


def gym(name, **options):
    if name.endswith("v5"):
        pytest.importorskip("mujoco")
    return GymEnv(name, **options)


def wrapped():
    env = wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
    env = wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.StickyAction(env, 0.3)))
    return GymEnv(wrappers.FrameStackObservation(wrappers.DelayObservation(env, 2), 3))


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
    "levels": lambda: GymEnv(Levels()),
    "console": lambda: GymEnv(Console()),
    "an rlkit env inside": lambda: GymEnv(as_gymnasium(gym("CartPole-v1"))),
    **{f"vector {mode.name}": partial(vector, mode) for mode in AutoresetMode},
    "vector under a skip": lambda: TransformedEnv(vector(AutoresetMode.NEXT_STEP), FrameSkip(3)),
    "spread": partial(mpe, "simple_spread_v4", max_cycles=7),
    "speaker": partial(mpe, "simple_speaker_listener_v4", max_cycles=7, continuous_actions=True),
    "serial": lambda: SerialEnv(2, lambda: TransformedEnv(gym("CartPole-v1"), StepCounter(9))),
    "parallel": lambda: ParallelEnv(3, wrapped, 2, start_method="fork"),
}
ONLY_FROM_A_RESET = {
    "opaque": lambda: GymEnv(Opaque()),
    "async": partial(vector, AutoresetMode.NEXT_STEP, "async"),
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


@pytest.fixture
def short_tapes(monkeypatch):
    monkeypatch.setattr(tape, "SHORTEST", 5)
    monkeypatch.setattr(tape, "STEPS_PER_COST", 0)


@pytest.mark.parametrize("name", ENVS | ONLY_FROM_A_RESET)
def test_a_simulator_goes_on_bit_for_bit(name, tmp_path, short_tapes):
    check_resume((ENVS | ONLY_FROM_A_RESET)[name], tmp_path)


@pytest.mark.parametrize("seed", range(4))
def test_objects_that_an_env_only_points_at_are_not_overwritten(seed, tmp_path, short_tapes):
    envs, markets = [Trader(), Trader()], copy.deepcopy(MARKETS)
    check_resume(partial(next, map(GymEnv, envs)), tmp_path, seed)
    assert [(side.name, side.value) for side in Side] == [("SHORT", 0), ("FLAT", 1), ("LONG", 2)]
    assert markets == MARKETS
    assert all([day.number for day in env.days] == list(range(300)) for env in envs)


@pytest.mark.parametrize("name", ["CartPole", "vector SAME_STEP", "async", "speaker"])
def test_so_does_one_that_was_never_seeded(name, tmp_path):
    check_resume((ENVS | ONLY_FROM_A_RESET)[name], tmp_path, seed=None)


@pytest.mark.parametrize("name", [name for name in ENVS if name not in ("serial", "parallel")])
def test_an_episode_longer_than_the_tape_goes_on_too(name, tmp_path, monkeypatch):
    monkeypatch.setattr(tape, "LONGEST", 6)
    check_resume(ENVS[name], tmp_path)


def test_a_tape_stays_short_whether_episodes_end_or_not(monkeypatch):
    monkeypatch.setattr(tape, "LARGEST", 8 * 1500)
    for length, most in ((7, 1007), (None, 1500)):
        running = collector(lambda length=length: GymEnv(Opaque(length)), steps=500)
        sizes = []
        for _ in itertools.islice(running, 8):
            own = running.env._simulator.tape
            sizes.append(len(own.actions) // 8 + len(own.events))
        assert most // 2 < max(sizes) <= most + 1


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
        (Plain, "Plain keeps stream, time outside register_state"),
        (lambda: SerialEnv(2, Plain), "Plain keeps"),
    ],
)
def test_lost_episodes_are_named_once_and_replaced_by_new_ones(make, why, tmp_path, short_tapes):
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
def test_a_refused_load_leaves_even_an_unrestorable_env_running(make, tmp_path, short_tapes):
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
