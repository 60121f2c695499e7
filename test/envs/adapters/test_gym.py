import copy
import json
import math
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rlkit.envs import (
    GymEnv,
    Predictor,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    check_env_specs,
    make_env,
)
from rlkit.envs.description import describe, specs_from
from rlkit.specs import Unbounded
from rlkit.testing import CountingEnv, CountingGymEnv, assert_same, check_rollout


class Echo(gym.Env):
    """Observes the action that it received."""

    def __init__(self, space, observation=None, reward=0.0):
        self.observation_space = self.action_space = space
        self.observation, self.reward, self.received = observation, reward, []

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        self.received.append(action)
        return (
            action if self.observation is None else self.observation,
            self.reward,
            False,
            False,
            {},
        )


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Hopper-v5"])
def test_a_rollout_equals_a_loop_over_gymnasium(env_id):
    env, raw = GymEnv(env_id), gym.make(env_id)
    env.set_seed(5)
    data = env.rollout(210, break_when_any_done=False)
    assert data["next", "done"].any()
    observation, _ = raw.reset(seed=5)
    for td in data:
        np.testing.assert_array_equal(td["observation"], np.float32(observation))
        action = td["action"].numpy() if td["action"].ndim else td["action"].item()
        observation, reward, terminated, truncated, _ = raw.step(action)
        np.testing.assert_array_equal(td["next", "observation"], np.float32(observation))
        assert td["next", "reward"].item() == np.float32(reward)
        assert (td["next", "terminated"], td["next", "truncated"]) == (terminated, truncated)
        if terminated or truncated:
            observation, _ = raw.reset()


def test_nested_spaces_with_offsets_reach_the_env_as_it_wants_them():
    inner = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-1, 1, (2,), np.float64)])
    grid = spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[5, 0], [0, -9]])
    raw = Echo(spaces.Dict(z=inner, a=grid, bits=spaces.MultiBinary(2)))
    env = GymEnv(raw)
    check_env_specs(env)
    data = env.rollout(30)
    assert all(raw.action_space.contains(action) for action in raw.received)
    assert [a["z"][0] for a in raw.received[-30:]] == (data["action", "z", "0"] - 1).tolist()
    for key in ("a", "bits", ("z", "0"), ("z", "1")):
        assert data["next", key].equal(data["action", key])
    assert data["next", "z", "1"].dtype == torch.float32


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_no_auto_reset_mode_gives_a_filler_step(mode):
    env = GymEnv(SyncVectorEnv([CountingGymEnv] * 2, autoreset_mode=mode))
    data = env.rollout(6, break_when_any_done=False)[1]
    pairs = torch.cat([data["observation"], data["next", "observation"]], -1).tolist()
    assert pairs == [[0, 1], [1, 2], [2, 3]] * 2


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("kind", [SyncVectorEnv, partial(AsyncVectorEnv, context="fork")])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_vector_envs_equal_a_serial_env_under_a_time_limit_too(mode, kind):
    make = partial(CountingGymEnv, (1, 6), start=7, echo=True)
    keys = {"action": "taken"}
    vector = GymEnv(kind([make] * 3, autoreset_mode=mode), info_keys=keys)
    serial = SerialEnv(3, lambda: GymEnv(make(), info_keys=keys))
    rollouts = []
    for inner in (vector, serial):
        with TransformedEnv(inner, StepCounter(4)) as env:
            env.set_seed(0)
            rollouts.append(env.rollout(40, break_when_any_done=False))
            check_rollout(env, rollouts[-1])
    assert_same(*rollouts)
    assert rollouts[0]["next", "taken"].equal(rollouts[0]["action"])


def test_gymnasiums_own_vector_cartpole_resets_only_the_envs_that_ended():
    envs = GymEnv(gym.make_vec("CartPole-v1", 3)), make_env("CartPole-v1", 3, "gymnasium")
    for env in envs:
        env.set_seed(0)
    assert_same(*(env.rollout(80, break_when_any_done=False) for env in envs))


def test_a_vector_env_that_ignores_the_reset_mask_is_refused():
    class Careless(SyncVectorEnv):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)

    env = GymEnv(Careless([partial(CountingGymEnv, 2), partial(CountingGymEnv, 5)]))
    with pytest.raises(ValueError, match="outside reset_mask"):
        env.rollout(4, break_when_any_done=False)


def test_a_vector_env_is_not_stepped_past_an_end():
    env = GymEnv(SyncVectorEnv([partial(CountingGymEnv, 5), partial(CountingGymEnv, 1)]))
    env.step(env.rand_action(env.reset()))
    with pytest.raises(RuntimeError, match=r"Envs \[1\] .* have ended"):
        env.step(env.rand_action())


def test_pixels_are_the_rendered_frames():
    env = GymEnv("CartPole-v1", from_pixels=True)
    data = env.rollout(3)
    assert data["pixels"].shape == (3, 400, 600, 3)
    np.testing.assert_array_equal(data["next", "pixels"][-1], env.gym_env.render())


@pytest.mark.parametrize("policy", [None, lambda td: td.set("action", torch.zeros(2))])
@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (partial(Echo, observation=np.zeros(1)), r"shape \(1,\) but its spec asks for \(2,\)"),
        (partial(Echo, observation=np.array(["a", "b"])), "do not fit"),
        (
            partial(Echo, observation=np.array([0, math.nan])),
            '"observation" from Echo is not finite',
        ),
        (partial(Echo, reward=math.inf), '"reward" from Echo is not finite'),
        (partial(Echo, reward=np.zeros(2)), '"reward" from Echo has shape'),
    ],
)
def test_output_that_contradicts_the_space_is_refused(raw, message, policy):
    with pytest.raises(ValueError, match=message):
        GymEnv(raw(spaces.Box(-1, 1, (2,)))).rollout(2, policy)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GymEnv("CartPol-v1"), "Did you mean CartPole-v1"),
        (lambda: GymEnv("CartPole-v9"), "Did you mean CartPole-v"),
        (lambda: make_env("halfcheeta-v5"), "Did you mean HalfCheetah-v5"),
        (lambda: make_env("CartPole-v1", backend="gym"), "backends are"),
        (lambda: make_env("CartPole-v1", 0), "at least 1"),
        (lambda: make_env("Hopper-v5", backend="native"), "no native task"),
        (lambda: GymEnv("Hopper-v5", info_keys=["x_velocty"]), "Did you mean x_velocity"),
        (lambda: GymEnv(CountingGymEnv(), from_pixels=True), "rgb_array"),
        (lambda: GymEnv(Echo(spaces.Text(3))), "Text space"),
        (lambda: GymEnv(CountingGymEnv), "an id or a Gymnasium env"),
    ],
)
def test_bad_arguments_are_explained(make, message):
    with pytest.raises((ValueError, KeyError, TypeError), match=message):
        make()


def test_a_missing_extra_says_what_to_install(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.mujoco")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "mujoco", None)
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(ImportError, match=r"pip install 'gymnasium\[mujoco\]'"):
        make_env("Hopper-v5")
    with pytest.raises(ImportError, match="pip install 'envpool'"):
        make_env("CartPole-v1", backend="envpool")
    assert make_env("CartPole-v1").backend == "gymnasium"


@pytest.mark.parametrize("policy", [None, lambda td: td.set("action", torch.tensor(0))])
def test_an_index_outside_its_space_is_refused(policy):
    with pytest.raises(ValueError, match=r"outside Categorical.* holds 5"):
        GymEnv(Echo(spaces.Discrete(2), observation=5)).rollout(2, policy)


def test_bounds_that_float32_rounds_outwards_are_kept():
    raw = Echo(spaces.Box(-0.1, 0.1, (1,), np.float64))
    GymEnv(raw).rollout(1, lambda td: td.set("action", torch.tensor([0.1])))
    assert raw.received[0].tolist() == [0.1]


def test_an_entry_of_info_can_be_given_its_spec():
    env = GymEnv(CountingGymEnv(), info_keys={"action": "n"})
    assert env.observation_spec["n"].dtype == torch.int64
    env = GymEnv("Hopper-v5", info_keys={"x_velocity": Unbounded((), torch.float64)})
    assert env.rollout(1)["next", "x_velocity"].dtype == torch.float64


@pytest.mark.parametrize(
    ("wrapper", "mode"),
    [
        ("RecordEpisodeStatistics", None),
        ("NormalizeObservation", "sync"),
        ("DictInfoToList", "sync"),
    ],
)
def test_vector_wrappers_that_cannot_work_are_refused_at_once(wrapper, mode):
    env = getattr(gym.wrappers.vector, wrapper)(gym.make_vec("CartPole-v1", 2, mode))
    with pytest.raises(ValueError, match="wrappers on the members"):
        GymEnv(env)


def test_an_id_that_names_a_file_is_told_to_name_its_module():
    with pytest.raises(ValueError, match=r"Name its module, without \.py"):
        GymEnv("mine.py:Pick-v0")


def test_a_copy_reads_the_masks_of_its_own_env():
    class Turns(Echo):
        action_masks = (1, 0)

        def step(self, action):
            self.action_masks = self.action_masks[::-1]
            return super().step(action)

    env = GymEnv(Turns(spaces.Discrete(2)))
    assert copy.deepcopy(env).rollout(4)["action"].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("kind", [CountingEnv, CountingGymEnv])
def test_a_time_limit_of_minus_one_is_none_for_every_kind_of_env(kind):
    env = make_env(kind, max_episode_steps=-1, length=5)
    assert env.rollout(9).shape == (1, 5)


def test_one_metric_may_be_named_without_a_list():
    assert make_env("Navigation-v0", info_metrics="is_success").backend == "native"
    with pytest.raises(ValueError, match="Leave out info_metrics="):
        make_env("Navigation-v0", info_metrics="error")


def test_threads_for_envpool_do_not_stop_a_task_that_gymnasium_runs():
    assert make_env("Pendulum-v1", 2, num_threads=1).backend == "gymnasium"


@pytest.mark.parametrize("stored", [False, True])
def test_predict_lifts_entries_of_info_as_the_env_does(stored):
    def policy(td):
        return td.set("action", td["last"])

    env = GymEnv(CountingGymEnv(), info_keys={"action": "last"})
    specs = specs_from(json.loads(json.dumps(describe(env.specs)))) if stored else env.specs
    predictor, raw = Predictor(policy, specs), CountingGymEnv()
    assert predictor.predict(*raw.reset()) == env.reset()["last"] == 0
    observation, *_, info = raw.step(1)
    assert predictor.predict(observation, info) == 1
    with pytest.raises(KeyError, match='needs "last"'):
        predictor.predict(observation)
