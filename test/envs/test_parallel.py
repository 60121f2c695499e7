"""ParallelEnv gives what SerialEnv gives. Most tests fork, which starts fastest."""

import copy
import os
import pickle
import random
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

from rlkit.collectors import Collector
from rlkit.envs import (
    EnvBase,
    GymEnv,
    ParallelEnv,
    RewardSum,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
    VecNorm,
    check_env_specs,
)
from rlkit.envs.base import scoring, stepper_of
from rlkit.modules import MLP, StochasticActor
from rlkit.specs import Bounded, Composite, Unbounded
from rlkit.training import load, save

forked = partial(ParallelEnv, num_workers=2, start_method="fork")
cartpole = partial(GymEnv, "CartPole-v1")


class Drones(EnvBase):
    """A group of five, whose members end at different times."""

    def __init__(self, batch_size=(), width=2):
        def drones(**leaves):
            return Composite(drones=Composite(leaves, shape=(5,)))

        super().__init__(
            drones(position=Unbounded((5, width))),
            drones(thrust=Bounded(-1.0, 1.0, (5, width))),
            drones(reward=Unbounded((5, 1))),
            done_groups=["drones"],
            batch_size=batch_size,
        )
        self.register_state("position", Unbounded((5, width)))

    def _reset(self, mask):
        self.position = torch.randn(self.position.shape, generator=self.rng)
        return {("drones", "position"): self.position}

    def _step(self, td):
        self.position = self.position + td["drones", "thrust"]
        distance = self.position.norm(dim=-1, keepdim=True)
        return {
            ("drones", "position"): self.position,
            ("drones", "reward"): -distance,
            ("drones", "terminated"): distance > 1.5,
        }


class Dice(EnvBase):
    """Observes the global generators of torch, NumPy and `random`."""

    def __init__(self):
        super().__init__(Unbounded(3), Bounded(-1.0, 1.0, 1))

    def _reset(self, mask):
        return {"observation": torch.tensor([torch.rand(()), np.random.rand(), random.random()])}

    def _step(self, td):
        return {**self._reset(None), "reward": torch.zeros(1)}

    def where(self):
        return os.getpid(), torch.get_num_threads()

    def scaled(self, x, *, by):
        return x * by


class Noise(Transform):
    def on_step(self, next_td):
        reward = next_td["reward"]
        return next_td.set("reward", reward + torch.rand(reward.shape, generator=self.rng))


class Thrice(Transform):
    _repeats = 3


def rollout(env, seed=0, steps=40):
    env.set_seed(seed)
    return env.rollout(steps, break_when_any_done=False)


def carry_on(env, td, steps=15):
    rows = []
    for _ in range(steps):
        row, td = env.step_and_maybe_reset(env.rand_action(td))
        rows.append(row)
    return torch.stack(rows)


def assert_equal(ours, theirs):
    assert ours.batch_size == theirs.batch_size
    assert set(ours.keys(True)) == set(theirs.keys(True))
    assert (ours == theirs).all()


@pytest.mark.parametrize(
    "factory",
    [
        cartpole,
        lambda: TransformedEnv(cartpole(), StepCounter(15), Noise(), RewardSum()),
        Drones,
        lambda: Drones((3,)),
        lambda: SerialEnv(2, cartpole),
    ],
    ids=["gym", "transformed", "groups", "batched", "serial"],
)
def test_equals_serial_env_with_episodes_that_end_at_different_times(factory):
    with forked(3, factory) as env:
        data = rollout(env)
        check_env_specs(env)
    done = data["next", "done"].flatten(0, -3)
    assert (done.any(0) & ~done.all(0)).any()
    assert_equal(data, rollout(SerialEnv(3, factory)))


def test_a_group_inside_batched_members_keeps_its_shape():
    with forked(2, lambda: Drones((32,))) as env:
        data = rollout(env, steps=4)
    assert data.batch_size == (2, 32, 4)
    assert data["drones"].batch_size == data["next", "drones"].batch_size == (2, 32, 4, 5)


@pytest.mark.parametrize("outer", [SerialEnv, forked], ids=["in serial", "in parallel"])
def test_works_as_a_member_of_another_batch(outer):
    with outer(2, lambda: forked(2, cartpole)) as env:
        assert_equal(rollout(env), rollout(SerialEnv(2, lambda: SerialEnv(2, cartpole))))


def test_masked_steps_and_resets_leave_the_other_rows_alone():
    def run(env):
        with TransformedEnv(env, Thrice()) as skipping:
            data = rollout(skipping, steps=20)
            before = env.reset()["observation"]
            after = env.reset(torch.tensor([False, False, False, True]))["observation"]
        assert (before != after).any(-1).tolist() == [False, False, False, True]
        assert data["next", "reward"].min() < 3
        return data

    assert_equal(run(forked(4, cartpole)), run(SerialEnv(4, cartpole)))


def test_what_is_returned_is_not_a_view_of_the_shared_arrays():
    with forked(2, cartpole) as env:
        td = env.step(env.rand_action(env.reset()))
        kept = td.clone()
        env.rollout(3)
    assert_equal(td, kept)


def test_call_reaches_each_env_in_order():
    factories = [partial(GymEnv, "Pendulum-v1", g=g) for g in (1.0, 2.0, 3.0)]
    with forked(3, factories) as env:
        assert env.call("g") == [1.0, 2.0, 3.0]
        with pytest.raises(AttributeError, match="env 0"):
            env.call("absent")
    with forked(3, Dice) as env:
        assert env.call("scaled", 2, by=3) == [6, 6, 6]
        pids, threads = zip(*env.call("where"), strict=True)
    assert pids[0] != pids[1] == pids[2] != os.getpid()
    assert threads == (1, 1, 1)


def test_modes_and_transforms_reach_across_the_workers():
    def factory():
        return TransformedEnv(cartpole(), Noise(), VecNorm(["observation"]))

    with pytest.warns(UserWarning, match="ParallelEnv has its own VecNorm") as caught:
        env = forked(2, factory)
    assert caught.pop(UserWarning).filename == __file__
    with pytest.warns(UserWarning, match="SerialEnv has its own VecNorm"):
        serial = SerialEnv(2, factory)
    with env:
        assert_equal(rollout(env, steps=5), rollout(serial, steps=5))
        (noise, specs), (norm, _) = stepper_of(env).transforms()
        (own_noise, own_specs), (own_norm, _) = stepper_of(serial).transforms()
        assert (type(noise), specs) == (Noise, own_specs)
        assert torch.equal(noise.rng.get_state(), own_noise.rng.get_state())
        td = cartpole().rollout(3)
        assert_equal(norm.eval().on_step(td["next"].clone()), own_norm.eval().on_step(td["next"]))
        with scoring(env):
            assert env.call("training") == [False, False]
        assert env.call("training") == [True, True]
        assert env.eval().call("training") == [False, False]


def test_a_collector_runs_it_and_gives_its_policy_after_the_close(tmp_path):
    actor = StochasticActor(MLP(4, 2, [8]), cartpole().action_spec)

    def collect(batch):
        torch.manual_seed(0)
        with TransformedEnv(batch, VecNorm(["observation"])) as env:
            env.set_seed(0)
            collector = Collector(env, actor, frames_per_batch=90, total_frames=180)
            data = torch.cat(list(collector), -1)
            save(tmp_path / type(batch).__name__, env=env)
            load(tmp_path / type(batch).__name__, env=env)
        return data, collector.inference_policy()(cartpole().reset(seed=0))

    for ours, theirs in zip(
        collect(forked(3, cartpole)), collect(SerialEnv(3, cartpole)), strict=True
    ):
        assert_equal(ours, theirs)


def test_a_transform_that_cannot_be_pickled_still_runs():
    def factory():
        transform = Noise()
        transform.lock = threading.Lock()
        return TransformedEnv(cartpole(), transform)

    with forked(2, factory) as env:
        assert_equal(rollout(env, steps=5), rollout(SerialEnv(2, factory), steps=5))


def test_a_state_goes_between_serial_and_parallel_envs_in_mid_episode():
    serial = SerialEnv(3, Drones)
    td = serial.step_and_maybe_reset(serial.rand_action(serial.reset(seed=1)))[1]
    with forked(3, Drones) as env, forked(3, Drones, num_workers=3) as other:
        env.load_state_dict(serial.state_dict())
        other.load_state_dict(env.state_dict())
        expected = carry_on(serial, td.clone())
        assert_equal(carry_on(env, td.clone()), expected)
        assert_equal(carry_on(other, td.clone()), expected)
        with pytest.raises(ValueError, match="state is of 2 envs, not of 3"):
            env.simulator.load_state_dict([None, None])


def test_global_generators_differ_between_workers_and_repeat_from_a_seed_or_a_state():
    with forked(2, Dice) as env:
        unseeded = env.reset()["observation"]
        assert (unseeded[0] != unseeded[1]).all()
        first = rollout(env, steps=3)
        assert first["observation"].unique().numel() == 2 * 3 * 3
        assert (rollout(env, seed=1, steps=3)["observation"] != first["observation"]).all()
        assert_equal(rollout(env, steps=3), first)
        td, state = env.reset(), env.state_dict()
        expected = carry_on(env, td.clone())
        env.load_state_dict(state)
        assert_equal(carry_on(env, td), expected)


def test_nothing_is_pickled_in_steps_and_resets(monkeypatch):
    with forked(3, cartpole) as env:
        env.set_seed(0)
        for name in ("rlkit._workers.pool.dumps", "pickle.loads"):
            monkeypatch.setattr(name, lambda *_: pytest.fail("Something was pickled."))
        assert env.rollout(60, break_when_any_done=False)["next", "done"].any()
        with pytest.raises(pytest.fail.Exception):
            env.call("gravity")


def test_envpool_runs_in_a_worker():
    pytest.importorskip("envpool")
    from rlkit.envs import EnvPoolEnv

    factory = partial(EnvPoolEnv, "CartPole-v1", 2)
    with SerialEnv(2, factory) as serial, forked(2, factory, timeout=60) as env:
        assert_equal(rollout(env), rollout(serial))


class Tick(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        return action, 1.0, False, False, {}


@pytest.mark.parametrize("start_method", [None, pytest.param("spawn", marks=pytest.mark.slow)])
def test_new_processes_get_code_that_they_cannot_import_and_registered_ids(
    start_method, monkeypatch
):
    lock = threading.Lock()
    entries = {"ByName-v0": f"{__name__}:Tick", "ByClass-v0": Tick, "Unsendable-v0": lambda: lock}
    for name, entry in entries.items():
        spec = gymnasium.envs.registration.EnvSpec(name, entry, max_episode_steps=4)
        monkeypatch.setitem(gymnasium.registry, name, spec)
    factories = [
        lambda name=name: TransformedEnv(GymEnv(name), Noise()) for name in list(entries)[:2]
    ]
    method = Noise.on_step
    with ParallelEnv(2, factories, 2, start_method=start_method) as env:
        assert_equal(rollout(env), rollout(SerialEnv(2, factories)))
        assert type(stepper_of(env).transforms()[0][0]) is Noise
    assert Noise.on_step is method


@pytest.mark.parametrize("odd", [1, 2, 3])
def test_unlike_envs_are_refused_by_index_and_key(odd):
    factories = [partial(Drones, width=3 if index == odd else 2) for index in range(4)]
    with pytest.raises(ValueError, match=rf"thrust.* in env {odd} and"):
        forked(4, factories)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n": 0}, ValueError, "at least 1"),
        ({"num_workers": 0}, ValueError, "num_workers"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"start_method": "thread"}, ValueError, "forkserver, spawn, fork"),
        ({"factory": [cartpole]}, ValueError, "1 factories for 2"),
        ({"factory": partial(print, threading.Lock())}, TypeError, "factory cannot be sent"),
        ({"factory": dict, "start_method": "fork"}, TypeError, "not a dict"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        ParallelEnv(**{"n": 2, "factory": cartpole, **options})


def test_there_is_a_worker_for_each_core_and_never_more_than_envs(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    with forked(4, Dice, num_workers=None) as env, forked(1, Dice) as single:
        assert (env.num_workers, single.num_workers) == (3, 1)
        assert "num_workers=3" in repr(env)
        for duplicate in (copy.deepcopy, pickle.dumps):
            with pytest.raises(TypeError, match="state_dict"):
                duplicate(env)
