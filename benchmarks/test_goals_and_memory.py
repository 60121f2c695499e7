"""Hindsight replay beside a plain sample, and the updates of RND and of memories beside TorchRL.

TorchRL has no burn-in inside a loss, so both libraries learn from whole slices with a stored state.
"""

import functools

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential

from benchmarks.harness.conditions import sized
from benchmarks.test_losses import (
    ACTIONS,
    BOX,
    CHOICE,
    OBSERVATIONS,
    RATE,
    Plain,
    our_loss,
    their_layers,
    their_loss,
    total,
    transitions,
)
from rlkit import objectives
from rlkit.data import HindsightSampler, LazyTensorStorage, ReplayBuffer
from rlkit.modules import MLP, LSTMModule, QValueActor, StochasticActor, ValueOperator
from rlkit.specs import Unbounded
from rlkit.training import Learner

WIDTH, SLICES, STEPS, SEEN = 64, 8, 8, ["features"]


def fetch_reward(achieved, desired, info):
    return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


@functools.cache
def reaching(rows, length):
    """Four envs with FetchReach's shapes, in episodes of that length."""
    steps = rows // 4
    seen = {"observation": torch.randn(4, steps + 1, 10)}
    seen["achieved_goal"] = torch.randn(4, steps + 1, 3)
    seen["desired_goal"] = torch.full((4, steps + 1, 3), 9.0)
    done = (torch.arange(1, steps + 1) % length == 0).expand(4, steps).unsqueeze(-1)
    after = {name: each[:, 1:] for name, each in seen.items()}
    after |= {"reward": -torch.ones(4, steps, 1), "done": done, "terminated": done & False}
    now = {name: each[:, :-1] for name, each in seen.items()}
    return TensorDict({**now, "action": torch.randn(4, steps, 4), "next": after}, [4, steps])


@pytest.mark.parametrize("sampler", ["plain", "hindsight"])
@pytest.mark.parametrize(("rows", "length"), [(100_000, 50), (1_000_000, 50), (1_000_000, 1000)])
def test_relabel(benchmark, rows, length, sampler):
    benchmark.group = f"sample 256 of {rows:,} rows with goals, in episodes of {length}"
    rows, hindsight = sized(rows, 400), sampler == "hindsight"
    chosen = HindsightSampler(fetch_reward) if hindsight else None
    buffer = ReplayBuffer(LazyTensorStorage(rows), chosen, 256, seed=0)
    buffer.extend(reaching(rows, length))
    buffer.sample()  # Loads the compiled loops.
    assert (benchmark(buffer.sample)["desired_goal"] != 9).any() == hindsight


def net(inputs, outputs):
    return MLP(inputs, outputs, [WIDTH, WIDTH])


def ours(name):
    if name == "RND":
        inputs = {"observation": Unbounded(OBSERVATIONS)}
        novelty = objectives.Novelty(net(OBSERVATIONS, WIDTH), net(OBSERVATIONS, WIDTH), inputs)
        critic = ValueOperator(net(OBSERVATIONS, 1), out_keys=["bonus_value"])
        return objectives.RNDLoss(our_loss("ClipPPO", WIDTH), novelty, critic)
    if name == "DQN":
        loss = objectives.DQNLoss(QValueActor(net(WIDTH, ACTIONS), CHOICE, in_keys=SEEN))
    else:
        pair = [ValueOperator(net(WIDTH + ACTIONS, 1), [*SEEN, "action"]) for _ in range(2)]
        loss = objectives.SACLoss(StochasticActor(net(WIDTH, 2 * ACTIONS), BOX, in_keys=SEEN), pair)
    return objectives.RecurrentLoss(LSTMModule(OBSERVATIONS, WIDTH), loss)


def theirs(name):
    """The modules to train, and a function from a batch to their terms."""
    peer = pytest.importorskip("torchrl.objectives")
    from torchrl import modules
    from torchrl.envs.transforms.rnd import RunningMeanStd
    from torchrl.objectives.rnd import RNDLoss

    def plain(inputs, outputs, *tail):
        return Plain(*their_layers(name, inputs, WIDTH, outputs), *tail)

    if name == "RND":
        networks = plain(OBSERVATIONS, WIDTH), plain(OBSERVATIONS, WIDTH)
        rnd = RNDLoss(*networks, obs_rms=RunningMeanStd((OBSERVATIONS,)))
        ppo, critic = their_loss("ClipPPO", WIDTH), plain(OBSERVATIONS, 1)

        def terms(batch):
            error = critic(batch["observation"]) - batch["bonus_value_target"]
            return ppo(batch).update(rnd(batch)).set("loss_bonus_critic", error.square().mean())

        return torch.nn.ModuleList([ppo, rnd, critic]), terms

    def recurrent(head):
        keys = {"in_key": "observation", "out_key": "features", "default_recurrent_mode": True}
        return TensorDictSequential(modules.LSTMModule(OBSERVATIONS, WIDTH, **keys), head)

    if name == "DQN":
        body = recurrent(TensorDictModule(plain(WIDTH, ACTIONS), SEEN, ["action_value"]))
        greedy = modules.QValueModule(action_space="categorical")
        loss = peer.DQNLoss(TensorDictSequential(body, greedy), action_space="categorical")
        return loss, loss
    # Only its actor has a memory. Its critics read the features that were stored.
    gaussian = plain(WIDTH, 2 * ACTIONS, NormalParamExtractor())
    body = recurrent(TensorDictModule(gaussian, SEEN, ["loc", "scale"]))
    options = {"distribution_class": modules.TanhNormal, "return_log_prob": True}
    actor = modules.ProbabilisticActor(body, in_keys=["loc", "scale"], **options)
    critic = TensorDictModule(plain(WIDTH + ACTIONS, 1), [*SEEN, "action"], ["state_action_value"])
    loss = peer.SACLoss(actor, critic, target_entropy=-ACTIONS, loss_function="l2")
    return loss, loss


def batch_for(name):
    if name == "RND":
        return transitions("ClipPPO", WIDTH).set("bonus_value_target", torch.randn(WIDTH, 1))
    batch = transitions(name, SLICES * STEPS).reshape(SLICES, STEPS).refine_names(None, "time")
    batch["next", "observation"][:, :-1] = batch["observation"][:, 1:]
    for part in batch, batch["next"]:
        part["is_init"] = torch.zeros(SLICES, STEPS, 1, dtype=torch.bool)
        part["features"] = torch.randn(SLICES, STEPS, WIDTH)
        for suffix in "hc":
            part[f"recurrent_state_{suffix}"] = torch.randn(SLICES, STEPS, 1, WIDTH)
    return batch


@pytest.mark.parametrize("library", ["rlkit", "torchrl"])
@pytest.mark.parametrize("name", ["RND", "DQN", "SAC"])
def test_update(benchmark, name, library):
    title = "PPO with RND" if name == "RND" else f"{name} with an LSTM"
    benchmark.group = f"{title} update, 2x{WIDTH}, batch {SLICES * STEPS}"
    batch = batch_for(name)
    loss, terms = (ours(name), None) if library == "rlkit" else theirs(name)
    optimizer = torch.optim.Adam(loss.parameters(), RATE, fused=True)
    updaters = objectives if library == "rlkit" else pytest.importorskip("torchrl.objectives")
    updater = None if name == "RND" else updaters.SoftUpdate(loss, tau=0.005)

    def their_step(batch):
        total(outputs := terms(batch.copy())).backward()  # Its SAC writes into the batch.
        optimizer.step()
        optimizer.zero_grad()
        if updater is not None:
            updater.step()
        return outputs

    step = their_step
    if library == "rlkit":
        step = Learner(loss, optimizer, target_updater=updater, compile="strict").step
    for _ in range(sized(5, 0)):  # Compilation is not timed.
        step(batch)
    assert total(benchmark(step, batch)).isfinite()
