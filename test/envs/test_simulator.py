"""A user's simulator gets what the built-in ones get."""

import copy
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

from rlkit.collectors import Collector
from rlkit.envs import (
    EnvPoolEnv,
    EnvSpecs,
    GymEnv,
    PettingZooEnv,
    RewardSum,
    SerialEnv,
    Simulator,
    SimulatorEnv,
    TransformedEnv,
    make_env,
)
from rlkit.modules import MLP, StochasticActor
from rlkit.recipes import load_policy, sac
from rlkit.specs import Bounded, Categorical, Composite, Unbounded
from rlkit.testing import CountingEnv, assert_same, check_rollout, check_simulator
from rlkit.training import load, save

FORK = "fork" if sys.platform == "linux" else True


class Drift(Simulator):
    """A noisy point that the action pushes, for four steps. It saves nothing."""

    time_limit = 4

    def __init__(self, batch_size=(), noise=1.0):
        super().__init__(EnvSpecs.of(Unbounded(1), Bounded(-1.0, 1.0, 1)), batch_size)
        self.noise, self.steps = noise, np.zeros(self.batch_size, int)

    def reset(self, mask):
        rows = ... if mask is None else mask
        self.steps[rows] = 0
        self.arrays["observation"][rows] = self.rng.normal(size=self.steps[rows].shape)[..., None]

    def step(self, mask):
        self.steps += 1
        place = self.arrays["observation"]
        place += self.arrays["action"] + self.noise * self.rng.normal(size=place.shape)
        self.arrays["reward"] = -abs(place)
        self.arrays["truncated"] = self.steps[..., None] == 4


class SavedDrift(Drift):
    def state_dict(self):
        return {"steps": self.steps, "rng": self.rng.bit_generator.state}

    def load_state_dict(self, state):
        self.steps, self.rng.bit_generator.state = state["steps"], state["rng"]


def test_transitions_follow_from_the_arrays():
    data = SimulatorEnv(Drift(noise=0)).rollout(6, break_when_any_done=False)
    assert data["next", "observation"].equal(data["observation"] + data["action"])
    assert data["next", "reward"].equal(-data["next", "observation"].abs())
    assert data["next", "done"].flatten().tolist() == [0, 0, 0, 1, 0, 0]


@pytest.mark.parametrize("make", [Drift, SavedDrift, partial(SavedDrift, (2, 3))])
def test_it_passes_the_check(make):
    check_simulator(make, steps=9, parallel=make is SavedDrift and FORK)


def zoo():
    pytest.importorskip("mpe2")
    from mpe2 import simple_tag_v4

    return PettingZooEnv(simple_tag_v4.parallel_env(max_cycles=3))


def pool():
    pytest.importorskip("envpool")
    return EnvPoolEnv("CartPole-v1", 2, max_episode_steps=3)


def vector(**options):
    env = gymnasium.make_vec("CartPole-v1", 2, "sync", max_episode_steps=3, **options)
    return GymEnv(gymnasium.vector.VectorWrapper(env) if options else env)


@pytest.mark.parametrize(
    "make",
    [
        lambda: GymEnv("Pendulum-v1", max_episode_steps=3),
        vector,
        partial(vector, vector_kwargs={"autoreset_mode": "SameStep"}),
        pool,
        zoo,
        lambda: SerialEnv(2, CountingEnv),
    ],
    ids=["gym", "sync", "vector", "envpool", "pettingzoo", "serial"],
)
def test_so_do_the_built_in_simulators(make):
    check_simulator(lambda: make().simulator, steps=7)


class ResetsAll(SavedDrift):
    def reset(self, mask):
        super().reset(None)


class ForgetsItsGenerator(SavedDrift):
    def load_state_dict(self, state):
        self.steps = state["steps"]


class IgnoresItsSeed(SavedDrift):
    def seed(self, seed):
        pass


class KeepsItsFirstArrays(SavedDrift):
    def bind(self, arrays):
        if not hasattr(self, "arrays"):
            super().bind(arrays)


class SavesAnObject(SavedDrift):
    def state_dict(self):
        return {"rng": self.rng}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(ResetsAll, 2), 'changed "observation" in the others'),
        (ForgetsItsGenerator, "leaves something out"),
        (IgnoresItsSeed, "alone and in SerialEnv"),
        (KeepsItsFirstArrays, "alone and in SerialEnv"),
        (SavesAnObject, "must hold only"),
    ],
)
def test_a_broken_simulator_fails_the_check(make, message):
    with pytest.raises(AssertionError, match=message):
        check_simulator(make, steps=7)


def test_make_env_takes_the_class_or_a_function():
    whole, members = make_env(Drift, 3), make_env(lambda: Drift(noise=0.5), 3)
    assert isinstance(whole.simulator, Drift)
    assert members.call("noise") == [0.5] * 3
    for env in (whole, members):
        assert (env.rollout(9).batch_size, env.time_limit) == ((3, 4), 4)


def collector(kind, seed, **options):
    torch.manual_seed(0)
    env = TransformedEnv(SerialEnv(2, lambda: SimulatorEnv(kind())), RewardSum())
    env.set_seed(seed)
    return Collector(
        env, StochasticActor(MLP(1, 2), env.action_spec), frames_per_batch=6, **options
    )


def take(collector, batches=1):
    return torch.cat([next(iter(collector)) for _ in range(batches)], -1)


def test_a_compiled_collector_runs_it_in_native_loops(native_turns):
    eager = take(collector(Drift, 0), 4)
    assert_same(take(collector(Drift, 0, compile="strict"), 4), eager, tolerance=1e-4)
    assert sum(native_turns) >= 9


def test_it_resumes_exactly_if_it_declares_its_state(tmp_path):
    first, second = collector(SavedDrift, 0), collector(SavedDrift, 1)
    take(first)
    save(tmp_path, collector=first)
    expected = take(first, 2)
    load(tmp_path, collector=second)
    assert_same(take(second, 2), expected)
    with pytest.raises(ValueError, match="which the saved env lacks"):
        load(tmp_path, collector=collector(Drift, 0))


def test_otherwise_each_resume_starts_the_same_new_episodes(tmp_path):
    first = collector(Drift, 0)
    opening = take(first)
    save(tmp_path, collector=first)
    resumed = []
    for other in (collector(Drift, 1), collector(Drift, 2)):
        load(tmp_path, collector=other)
        with pytest.warns(UserWarning, match="Drift must have state_dict"):
            resumed.append(take(other))
    assert_same(*resumed)
    assert resumed[0]["is_init"][:, 0].all()
    assert not resumed[0]["observation"][:, 0].equal(opening["observation"][:, 0])


class Squad(Simulator):
    """The first of two agents falls at step 1, and time is up at step 3."""

    def __init__(self):
        def team(name, spec):
            return Composite(team=Composite({name: spec}, shape=2))

        super().__init__(
            EnvSpecs.of(Unbounded(1), team("action", Categorical(2, 2)), done_groups=["team"])
        )

    def reset(self, mask):
        self.arrays["observation"] = 0

    def step(self, mask):
        self.arrays["observation"] += 1
        self.arrays["team", "terminated"], self.arrays["team", "truncated"] = [[1], [0]], 0
        self.arrays["truncated"] = self.arrays["observation"] == 3


@pytest.mark.parametrize("wrap", [lambda make: make(), partial(SerialEnv, 1)])
def test_the_other_flags_of_a_group_are_derived(wrap):
    env = wrap(lambda: SimulatorEnv(Squad()))
    check_rollout(env, data := env.rollout(4, break_when_any_done=False))
    assert data["team", "active"].reshape(4, 2).tolist() == [[1, 1], [0, 1], [0, 1], [1, 1]]
    assert data["next", "team", "truncated"].reshape(4, 2)[2].tolist() == [0, 1]


def test_options_reach_a_reset_that_takes_them():
    class Placed(Drift):
        def reset(self, mask, options=None):
            self.arrays["observation"] = (options or {}).get("at", 0)

    env = SerialEnv(2, lambda: SimulatorEnv(Placed()))
    assert env.reset(options={"at": 5})["observation"].tolist() == [[5], [5]]
    assert env.reset()["observation"].tolist() == [[0], [0]]
    with pytest.raises(TypeError, match=r"reset\(self, mask, options=None\)"):
        SimulatorEnv(Drift()).reset(options={"at": 5})


def test_mistakes_are_explained():
    class Misspelt(Drift):
        def step(self, mask):
            self.arrays["rewards"] = 1

    with pytest.raises(KeyError, match=r'no array "rewards".*"reward"'):
        SimulatorEnv(Misspelt()).rollout(1)
    with pytest.raises(TypeError, match="instance of Simulator"):
        SimulatorEnv(Drift)
    with pytest.raises(TypeError, match="must call super"):
        SimulatorEnv(type("Bare", (Drift,), {"__init__": lambda self: None})())
    with pytest.raises(TypeError, match="in SimulatorEnv"):
        TransformedEnv(Drift())


@pytest.mark.parametrize(
    "make", [lambda: SimulatorEnv(Drift()), lambda: make_env("CartPole-v1", 2, "gymnasium")]
)
def test_a_deep_copy_goes_on_alone_as_the_env_does(make):
    env = make()
    root = env.reset(seed=0)
    twin = copy.deepcopy(env)
    own, copied = (each.step(each.rand_action(root.copy())) for each in (env, twin))
    assert_same(copied, own)


def test_a_recipe_trains_on_the_class(tmp_path):
    small = {"frames": 48, "init_random_frames": 32, "batch_size": 8, "hidden_sizes": (8,)}
    quiet = {"eval_episodes": 2, "compile": False, "progress": False}
    summary = sac.train(sac.defaults(SavedDrift, out=str(tmp_path / "run"), **small, **quiet))
    assert summary["eval_length"] == 4
    assert abs(load_policy(tmp_path / "run")[0].predict([0.5])).item() <= 1


class Pair(Simulator):
    """Two agents who are never terminated. Only the root is truncated, after two steps."""

    def __init__(self):
        seen = Composite(agents=Composite(observation=Unbounded((2, 1)), shape=2))
        super().__init__(EnvSpecs.of(seen, Categorical(2), done_groups=["agents"]))

    def reset(self, mask):
        self.arrays["agents", "observation"] = 0

    def step(self, mask):
        self.arrays["agents", "observation"] += 1
        self.arrays["agents", "terminated"] = False
        self.arrays["truncated"] = self.arrays["agents", "observation"][0] == 2


@pytest.mark.parametrize("make", [lambda: SimulatorEnv(Pair()), lambda: make_env(Pair, 1)])
def test_members_that_ended_with_the_root_take_part_in_the_next_episode(make):
    data = make().rollout(4, break_when_any_done=False).reshape(-1)
    assert data["next", "agents", "truncated"][..., 0].T.tolist() == [[0, 1, 0, 1]] * 2
    assert data["agents", "active"].all()
