"""Whole updates of noisy DQN, PQN, VDN and QMIX at 2x64 and 64 rows, beside eager TorchRL.

Both libraries get the same layers and fused Adam. TorchRL has no PQN, so its `DQNLoss` with no
target network and TD(λ) stands in, which gives the same gradients. That computes the targets in
each update, so rlkit's does too, though the recipe needs them only once for all epochs.
"""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from benchmarks.harness.conditions import sized
from rlkit import objectives
from rlkit.modules import MLP, QMixer, QValueActor, make_noisy
from rlkit.specs import Categorical, Composite
from rlkit.training import Learner

SEEN, ACTIONS, AGENTS, STATE, HIDDEN = 17, 6, 3, 32, [64, 64]
RATE = 1e-8  # At a usual learning rate, thousands of updates on one batch diverge.
OWN = "agents", "observation"


def transitions(name):
    torch.manual_seed(0)
    shape = (8, 8) if name == "PQN" else (64,)
    ended = torch.rand(*shape, 1) < 0.05
    after = {"reward": torch.randn(*shape, 1), "done": ended, "terminated": ended}
    batch = TensorDict(next=after, batch_size=shape)
    if name in ("VDN", "QMIX"):
        for step in batch, batch["next"]:
            step["state"] = torch.randn(64, STATE)
            step["agents"] = TensorDict({OWN[1]: torch.randn(64, AGENTS, SEEN)}, [64, AGENTS])
        return batch.set(("agents", "action"), torch.randint(ACTIONS, (64, AGENTS)))
    seen = torch.randn(*shape[:-1], shape[-1] + 1, SEEN)
    batch["observation"], batch["next", "observation"] = seen[..., :-1, :], seen[..., 1:, :]
    return batch.set("action", torch.randint(ACTIONS, shape)).clone()


class WithTargets(nn.Module):
    def __init__(self, actor):
        super().__init__()
        self.estimate = objectives.QLambdaEstimator(value_network=actor)
        self.loss = objectives.PQNLoss(actor)

    def forward(self, batch):
        return self.loss(self.estimate(batch.copy()))


def ours(name):
    net = MLP(SEEN, ACTIONS, HIDDEN, layer_norm=name == "PQN")
    if name == "PQN":
        loss = WithTargets(QValueActor(net, Categorical(ACTIONS)))
    elif name == "NoisyDQN":
        loss = objectives.DQNLoss(QValueActor(make_noisy(net), Categorical(ACTIONS)))
    else:
        spec = Composite(agents=Composite(action=Categorical(ACTIONS, AGENTS), shape=AGENTS))
        mixer = QMixer(STATE, AGENTS, hyper_sizes=(), layer_norm=False) if name == "QMIX" else None
        loss = objectives.QMixLoss(QValueActor(net, spec, in_keys=[OWN]), mixer, double_dqn=False)
    updater = None if name == "PQN" else objectives.SoftUpdate(loss, tau=0.005)
    adam = torch.optim.Adam(loss.parameters(), RATE, fused=True)
    return Learner(loss, adam, target_updater=updater, compile="strict").step


def theirs(name):
    peer = pytest.importorskip("torchrl.objectives")
    from torchrl import modules

    net = MLP(SEEN, ACTIONS, HIDDEN, layer_norm=name == "PQN").layers
    space = {"action_space": "categorical"}
    if name in ("VDN", "QMIX"):
        keys = [("agents", each) for each in ("action", "action_value", "chosen_action_value")]
        local = modules.SafeSequential(
            TensorDictModule(net, [OWN], [keys[1]]),
            modules.QValueModule(**space, action_value_key=keys[1], out_keys=keys),
        )
        mixer, inputs = modules.VDNMixer(AGENTS, "cpu"), [keys[2]]
        if name == "QMIX":
            mixer, inputs = modules.QMixer((STATE,), 32, AGENTS, "cpu"), [keys[2], "state"]
        mixing = TensorDictModule(mixer, inputs, ["chosen_action_value"])
        loss = peer.QMixerLoss(local, mixing, **space)
    else:
        for place in range(0, len(net), 2) if name == "NoisyDQN" else ():
            sizes = net[place].in_features, net[place].out_features
            net[place] = modules.NoisyLinear(*sizes, use_exploration_type=False)
        body = TensorDictModule(net, ["observation"], ["action_value"])
        loss = peer.DQNLoss(modules.QValueActor(body, **space), delay_value=name != "PQN", **space)
    if name == "PQN":
        loss.make_value_estimator(peer.ValueEstimators.TDLambda, gamma=0.99, lmbda=0.65)
    updater = None if name == "PQN" else peer.SoftUpdate(loss, tau=0.005)
    adam = torch.optim.Adam(loss.parameters(), RATE, fused=True)

    def step(batch):
        if name == "NoisyDQN":
            net.apply(modules.reset_noise)
        out = loss(batch)
        out["loss"].backward()
        adam.step()
        adam.zero_grad()
        if updater is not None:
            updater.step()
        return out

    return step


@pytest.mark.parametrize("library", ["rlkit", "torchrl"])
@pytest.mark.parametrize("name", ["NoisyDQN", "PQN", "VDN", "QMIX"])
def test_update(benchmark, name, library):
    benchmark.group = f"{name} update, 2x64, batch 64"
    batch, step = transitions(name), (ours if library == "rlkit" else theirs)(name)
    for _ in range(sized(5, 0)):  # Compilation is not timed.
        step(batch)
    assert benchmark(step, batch)["loss"].isfinite()
