"""Every loss forward, forward and backward, and as a whole update, beside TorchRL.

Both libraries get the same networks, squared errors and fused Adam. Delayed actors are updated on
every step, since TorchRL's losses always compute that term. TorchRL has no QR-DQN.
"""

from itertools import pairwise

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, set_interaction_type
from torch import nn

from rlkit import objectives
from rlkit.modules import MLP, Actor, EnsembleMLP, QValueActor, StochasticActor, ValueOperator
from rlkit.specs import Bounded, Categorical
from rlkit.training import Learner

OBSERVATIONS, ACTIONS, ATOMS = 17, 6, 51
BOX, CHOICE = Bounded(-1.0, 1.0, (ACTIONS,)), Categorical(ACTIONS)
SUPPORT, BOTH = torch.linspace(-10, 10, ATOMS), ["observation", "action"]
ON_POLICY = ["A2C", "Reinforce", "ClipPPO", "KLPENPPO"]
DISCRETE = ["DQN", "DistributionalDQN", "QRDQN", "DiscreteSAC"]
CASES = [(name, 64) for name in (*ON_POLICY, *DISCRETE, "DDPG", "TD3", "REDQ", "SAC")]
CASES.append(("SAC", 256))  # The number is both the width of the two layers and the batch size.


def our_loss(name, size):
    def net(outputs, inputs=OBSERVATIONS):
        return MLP(inputs, outputs, [size, size])

    kind = getattr(objectives, f"{name}Loss")
    pair = [ValueOperator(net(1, OBSERVATIONS + ACTIONS), BOTH) for _ in range(2)]
    if name in ON_POLICY:
        actor = StochasticActor(net(2 * ACTIONS), BOX, "normal", return_params=name == "KLPENPPO")
        return kind(actor, ValueOperator(net(1)))
    match name:
        case "DQN":
            return kind(QValueActor(net(ACTIONS), CHOICE))
        case "DistributionalDQN":  # TorchRL's is always double.
            return kind(QValueActor(net(ACTIONS * ATOMS), CHOICE, support=SUPPORT), double_dqn=True)
        case "QRDQN":
            return kind(QValueActor(net(ACTIONS * ATOMS), CHOICE, num_quantiles=ATOMS))
        case "DiscreteSAC":
            tables = [ValueOperator(net(ACTIONS)) for _ in range(2)]
            return kind(StochasticActor(net(ACTIONS), CHOICE), tables)
        case "DDPG":
            return kind(Actor(net(ACTIONS), BOX), pair[0])
        case "TD3":
            return kind(Actor(net(ACTIONS), BOX), pair, actor_delay=1)
        case "REDQ":
            ten = EnsembleMLP(OBSERVATIONS + ACTIONS, 1, [size, size], num_members=10)
            actor = StochasticActor(net(2 * ACTIONS), BOX)
            return kind(actor, ValueOperator(ten, BOTH), actor_delay=1)
    return kind(StochasticActor(net(2 * ACTIONS), BOX), pair)


class Plain(nn.Sequential):
    """`MLP` without its checks, so that the peer does not pay for them."""

    def __init__(self, sizes, *tail):
        layers = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), nn.ReLU())]
        super().__init__(*layers[:-1], *tail)

    def forward(self, *inputs):
        return super().forward(torch.cat(inputs, -1) if len(inputs) > 1 else inputs[0])


def their_loss(name, size):
    peer = pytest.importorskip("torchrl.objectives")
    from torchrl import modules

    if name == "QRDQN":
        pytest.skip("TorchRL has no QR-DQN")

    def module(outputs, *out_keys, tail=(), in_keys=("observation",)):
        inputs = OBSERVATIONS + ACTIONS * ("action" in in_keys)
        return TensorDictModule(
            Plain([inputs, size, size, outputs], *tail), list(in_keys), list(out_keys)
        )

    def stochastic(body, distribution):
        return modules.ProbabilisticActor(
            body, in_keys=body.out_keys, distribution_class=distribution, return_log_prob=True
        )

    kind, l2 = getattr(peer, f"{name}Loss"), {"loss_function": "l2"}
    gaussian = module(2 * ACTIONS, "loc", "scale", tail=[NormalParamExtractor()])
    critic = module(1, "state_action_value", in_keys=BOTH)
    actor = module(ACTIONS, "action", tail=[nn.Tanh()])
    discrete = {"action_space": "categorical"}
    if name in ON_POLICY:
        policy = stochastic(gaussian, modules.IndependentNormal)
        return kind(policy, module(1, "state_value"), loss_critic_type="l2")
    match name:
        case "DQN":
            return kind(
                modules.QValueActor(module(ACTIONS, "action_value"), **discrete), **discrete
            )
        case "DistributionalDQN":
            body = module(
                ACTIONS * ATOMS, "action_value", tail=[nn.Unflatten(-1, (ATOMS, ACTIONS))]
            )
            return kind(
                modules.DistributionalQValueActor(body, support=SUPPORT, **discrete), gamma=0.99
            )
        case "DiscreteSAC":
            policy = stochastic(module(ACTIONS, "logits"), torch.distributions.Categorical)
            return kind(
                policy, module(ACTIONS, "action_value"), num_actions=ACTIONS, **discrete, **l2
            )
        case "DDPG":
            return kind(actor, critic, delay_actor=True)
        case "TD3":
            return kind(actor, critic, bounds=(-1, 1), **l2)
    return kind(stochastic(gaussian, modules.TanhNormal), critic, target_entropy=-ACTIONS, **l2)


def transitions(name, size):
    done = torch.rand(size, 1) < 0.1
    after = {"reward": torch.randn(size, 1), "done": done, "terminated": done.clone()}
    batch = TensorDict(
        observation=torch.randn(size, OBSERVATIONS),
        action=(CHOICE if name in DISCRETE else BOX).rand(size),
        next={"observation": torch.randn(size, OBSERVATIONS), **after},
        batch_size=[size],
    )
    if name in ON_POLICY:
        with torch.no_grad(), set_interaction_type("random"):
            our_loss(name, size).actor(batch)
        batch["advantage"], batch["value_target"] = torch.randn(2, size, 1)
        if name == "KLPENPPO":
            batch["loc"], batch["scale"] = batch["action_loc"], batch["action_scale"]
    return batch


def total(out):
    return sum(value for key, value in out.items() if key.startswith("loss"))


def make_step(name, size, work, library, compiled):
    """A function that does `work` once and returns the loss's outputs."""
    batch = transitions(name, size)
    loss = (our_loss if library == "rlkit" else their_loss)(name, size)
    updaters = objectives if library == "rlkit" else pytest.importorskip("torchrl.objectives")
    updater = None if name in ON_POLICY else updaters.SoftUpdate(loss, tau=0.005)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-5, fused=True)
    if library == "rlkit" and work == "update":
        learner = Learner(loss, optimizer, target_updater=updater, compile=compiled and "strict")
        return lambda: learner.step(batch)
    torch.compiler.reset()
    forward = torch.compile(loss) if compiled else loss

    def step():
        out = forward(batch)
        if work != "forward":
            total(out).backward()
            if work == "update":
                optimizer.step()
                if updater is not None:
                    updater.step()
            optimizer.zero_grad()
        return out

    return step


@pytest.mark.parametrize("library", ["rlkit", "torchrl"])
@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize("work", ["forward", "backward", "update"])
@pytest.mark.parametrize(("name", "size"), CASES)
def test_loss(benchmark, name, size, work, mode, library):
    benchmark.group = f"{name} {work}, 2x{size}, batch {size}"
    step = make_step(name, size, work, library, mode == "compiled")
    for _ in range(3):  # Compilation is not timed.
        step()
    assert total(benchmark(step)).isfinite()
