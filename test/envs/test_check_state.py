"""`check_state` refuses what a load would, and changes nothing."""

from functools import partial

import pytest
import torch
from torch import nn

from rlkit.collectors import Collector
from rlkit.envs import (
    CatFrames,
    FrameSkip,
    GymEnv,
    ObservationNorm,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    VecNorm,
)
from rlkit.modules import QValueActor
from rlkit.testing import CountingEnv, CountingGymEnv, assert_same
from rlkit.training import load, save


class Watched(CountingGymEnv):
    calls = 0

    def step(self, action):
        Watched.calls += 1
        return super().step(action)


class Picky(CountingEnv):
    def __init__(self, version=1):
        super().__init__((2, 9))
        self.version, self.loads = version, 0

    def get_extra_state(self):
        return {**super().get_extra_state(), "version": self.version}

    def set_extra_state(self, state):
        super().set_extra_state(state)
        if state["version"] != self.version:
            raise ValueError("another version")


def chain(*more, inner=lambda: GymEnv(Watched((2, 9)))):
    return TransformedEnv(SerialEnv(2, inner), StepCounter(), VecNorm(), *more)


def running(make, seed, width=1):
    env = make()
    env.set_seed(seed)
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(env.observation_spec["observation"].shape[0], width))
    actor = QValueActor(net.append(nn.Linear(width, 2)), env.action_spec)
    collector = Collector(env, actor, frames_per_batch=3 * env.batch_size.numel())
    next(iter(collector))
    return collector


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("saved", "own", "message"),
    [
        (chain, chain, None),
        (Picky, Picky, None),
        (chain, lambda: chain(StepCounter(out_key="again")), "again"),
        (lambda: chain(FrameSkip(1)), lambda: chain(FrameSkip(2)), "other transforms"),
        (lambda: chain(ObservationNorm(0, 1)), chain, "transform.2"),
        (lambda: chain(CatFrames(2, -1, "step_count", "x")), lambda: chain(CatFrames(2)), "shape"),
        (partial(chain, inner=CountingEnv), chain, "another backend"),
        (partial(Picky, 2), Picky, "another version"),
        (partial(chain, inner=partial(Picky, 2)), partial(chain, inner=Picky), "another version"),
    ],
)
def test_a_collector_goes_on_as_if_it_had_not_been_asked(saved, own, message):
    state, asked, twin = running(saved, 1).state_dict(), running(own, 0), running(own, 0)
    steps = Watched.calls
    if message is None:
        asked.check_state(state)
    else:
        with pytest.raises((KeyError, RuntimeError, ValueError), match=message):
            asked.check_state(state)
    assert Watched.calls == steps
    assert_same(next(iter(asked)), next(iter(twin)))
    if message is not None:
        with pytest.raises((KeyError, RuntimeError, ValueError)):
            twin.load_state_dict(state)


def test_a_policy_that_does_not_fit_keeps_every_object_as_it_was(tmp_path):
    save(tmp_path, net=nn.Linear(1, 1), collector=running(chain, 1, width=2))
    net, own, twin = nn.Linear(1, 1), running(chain, 0), running(chain, 0)
    weight, steps = net.weight.clone(), Watched.calls
    with pytest.raises(ValueError, match="'collector' does not fit"):
        load(tmp_path, net=net, collector=own)
    assert (net.weight.equal(weight), Watched.calls) == (True, steps)
    assert_same(next(iter(own)), next(iter(twin)))


@pytest.mark.filterwarnings("error")
def test_a_collector_goes_on_although_its_env_is_named_after_it(tmp_path):
    first, second = running(chain, 0), running(chain, 1)
    save(tmp_path, collector=first, env=first.env)
    load(tmp_path, collector=second, env=second.env)
    assert_same(next(iter(second)), next(iter(first)))
