"""Loops as one captured graph against eager code: on a GPU, and on the CPU with a stand-in."""

import gc
import weakref
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torch import nn, optim

from rlkit.collectors import Collector
from rlkit.data import LazyTensorStorage, ReplayBuffer
from rlkit.envs import CartPoleEnv, RewardSum, StepCounter, TransformedEnv, VecNorm
from rlkit.graphs.cuda import inductor
from rlkit.modules import MLP, StochasticActor
from rlkit.training import Learner

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
assert_close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-3)


class Noisy(nn.Module):
    """It draws from two generators, changes one buffer in place, and rebinds another."""

    def __init__(self, device):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
        self.register_buffer("average", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(3))
        self.rng = torch.Generator(device).manual_seed(5)

    def forward(self, td):
        x = td["x"] - self.mean.lerp_(td["x"].mean(0), 0.1)
        x = x + torch.randn_like(x) + torch.rand(3, generator=self.rng, device=x.device)
        error = self.net(x) - td["next", "reward"]
        self.average = 0.9 * self.average + 0.1 * error.detach().mean()
        return TensorDict(loss=(error - self.average).square().mean(), error=error.detach())


def learner_on(device, compile):
    torch.manual_seed(0)
    loss = Noisy(device).to(device)
    return Learner(loss, optim.Adam(loss.parameters(), 0.01), max_grad_norm=0.5, compile=compile)


def rows(device, *shape):
    x = torch.randn(*shape, 3, generator=torch.Generator().manual_seed(1))
    return TensorDict({"x": x, "next": {"reward": x.sum(-1, keepdim=True)}}, shape).to(device)


def stacked(learner, device):
    return learner.steps(rows(device, 12, 5))


def shuffled(learner, device):
    return learner.epochs(rows(device, 20), 5, 3)


def replayed(learner, device, kept=None):
    buffer = ReplayBuffer(LazyTensorStorage(20, device=kept or device), None, 5, device=device)
    buffer.extend(rows(device, 20))
    return learner.replay(buffer, 12, reward_scale=2)


@pytest.mark.parametrize("train", [stacked, shuffled, replayed, partial(replayed, kept="cpu")])
def test_twelve_updates_are_one_replay_and_equal_eager_ones(train, device, captures):
    results = []
    for compile in (False, "strict"):
        learner = learner_on(device, compile)
        outputs = [train(learner, device).to_dict() for _ in range(2)]
        before = sum(captures)
        outputs.append(train(learner, device).to_dict())
        later = torch.rand(2, device=device), learner.loss.rng.get_state()
        results.append((outputs, learner.state_dict()["loss"], learner.updates, later))
    assert_close(*results)
    assert (sum(captures) - before, learner.captured) == (1, True)


def test_any_number_of_updates_needs_only_a_few_graphs(device, captures):
    eager, looped = learner_on(device, False), learner_on(device, "strict")
    for learner in (eager, looped):
        torch.manual_seed(2)
        for count in (*range(2, 14), 1, 140):
            learner.steps(rows(device, count, 5))
    assert_close(looped.state_dict()["loss"], eager.state_dict()["loss"])
    assert looped.updates == eager.updates
    assert len(captures) <= 8


def test_an_update_that_is_not_finite_is_skipped_within_a_loop_and_reported(device):
    looped, batches = learner_on(device, "strict"), rows(device, 6, 5)
    looped.steps(batches)
    batches["next", "reward"][3] = torch.nan
    looped.steps(batches)
    with pytest.raises(FloatingPointError, match=r'"loss" was not finite, and 1 of the last'):
        looped.state_dict()
    assert looped.updates == 11
    assert all(weight.isfinite().all() for weight in looped.loss.state_dict().values())
    assert {int(state["step"]) for state in looped.optimizer.state.values()} == {11}


class Remembering(nn.Module):
    def __init__(self, actor):
        super().__init__()
        self.actor = actor

    def forward(self, td):
        last = td.get("memory", torch.zeros_like(td["observation"]))
        return self.actor(td.set(("next", "memory"), td["observation"] + 0.5 * last))


def collector_on(device, compile):
    torch.manual_seed(0)
    transforms = StepCounter(7), RewardSum(), VecNorm(["observation", "reward"])
    env = TransformedEnv(CartPoleEnv(batch_size=3, device=device), *transforms)
    env.set_seed(0)
    policy = Remembering(StochasticActor(MLP(4, 2, [8]), env.action_spec)).to(device)
    return Collector(env, policy, frames_per_batch=30, init_random_frames=9, compile=compile)


def test_a_native_rollout_is_one_replay_and_equals_eager_steps(device, captures):
    results = []
    for compile in (False, "strict"):
        collector = collector_on(device, compile)
        batches = iter(collector)
        taken = [next(batches), next(batches)]
        collector.load_state_dict(collector.state_dict())
        taken.append(next(batches))
        before = sum(captures)
        taken.append(next(batches))
        results.append((torch.cat(taken, -1).to_dict(), torch.rand(2, device=device)))
    assert_close(*results)
    assert (sum(captures) - before, collector.captured) == (1, True)


def test_a_dropped_learner_or_collector_frees_its_graphs_at_once(device):
    learner, collector = learner_on(device, "strict"), collector_on(device, "strict")
    stacked(learner, device)
    next(iter(collector))
    graphs = learner._update.graphs[0], collector._graphs["whole_step"]
    programs = [p for g in graphs for by in g._programs.values() for ps in by.values() for p in ps]
    replays = [weakref.ref(program.replay) for program in programs]
    gc.disable()
    try:
        del learner, collector, programs
        assert [replay() for replay in replays] == [None, None]
    finally:
        gc.enable()


@pytest.mark.cuda
def test_without_triton_the_trace_is_captured(monkeypatch):
    monkeypatch.delenv("RLKIT_BACKEND", raising=False)
    monkeypatch.setattr(inductor, "HAS_TRITON", "no_such_module:has_triton")
    monkeypatch.setattr(inductor, "INDUCTOR", "builtins:int")
    results = []
    for compile in (False, "strict"):
        learner = learner_on("cuda", compile)
        results.append(stacked(learner, "cuda").to_dict())
    assert_close(*results)
    assert learner.captured
