"""Every value function reaches the analytic answer on a chain of two states.

Each step pays 1 and γ is 0.5. If the second step terminates, the values are 1.5 and 1. If a time
limit cuts it off while the chain stays in its second state, both are 2.
"""

import math

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from rlkit import objectives
from rlkit.modules import Actor, QValueActor, StochasticActor, ValueOperator
from rlkit.objectives import SoftUpdate
from rlkit.specs import Bounded, Categorical
from rlkit.training import Learner

BOX, CHOICE = Bounded(-1.0, 1.0, (1,)), Categorical(2)
ends = pytest.mark.parametrize(("terminates", "values"), [(True, [1.5, 1.0]), (False, [2.0, 2.0])])


def episodes(terminates, spec):
    """Two episodes, one for each of two actions."""
    done = torch.tensor([[False], [True]]).expand(2, 2, 1)
    after = {
        "observation": torch.eye(2)[[1, 1]].expand(2, 2, 2),
        "reward": torch.ones(2, 2, 1),
        "done": done,
        "terminated": done & terminates,
    }
    action = torch.tensor([[0, 0], [1, 1]])
    return TensorDict(
        observation=torch.eye(2).expand(2, 2, 2),
        action=action if spec is CHOICE else action[..., None] - 0.5,
        action_log_prob=torch.full((2, 2), math.log(0.5)),
        next=after,
        batch_size=[2, 2],
    )


def lookup(width):
    net = nn.Linear(2, width, bias=False)
    nn.init.zeros_(net.weight)
    return net


def fit(loss, batch, rate, steps=40, prepare=lambda batch: batch):
    updater = SoftUpdate(loss, tau=1) if loss.target_pairs() else None
    learner = Learner(loss, torch.optim.SGD(loss.parameters(), rate), target_updater=updater)
    for _ in range(steps):
        learner.step(prepare(batch))


@ends
@pytest.mark.parametrize(
    ("kind", "width", "head", "rate", "steps"),
    [
        ("DQNLoss", 2, {}, 1.0, 40),
        ("QRDQNLoss", 6, {"num_quantiles": 3}, 4.0, 60),
        ("DistributionalDQNLoss", 10, {"support": torch.linspace(0.5, 2.5, 5)}, 8.0, 150),
    ],
)
def test_q_learning(terminates, values, kind, width, head, rate, steps):
    actor, batch = QValueActor(lookup(width), CHOICE, **head), episodes(terminates, CHOICE)
    fit(getattr(objectives, kind)(actor, gamma=0.5), batch, rate, steps)
    assert_close(actor(batch)["action_value"][0].T, torch.tensor([values] * 2), atol=0.01, rtol=0)


@ends
@pytest.mark.parametrize("kind", ["DDPGLoss", "TD3Loss", "SACLoss", "REDQLoss"])
def test_continuous_critics(terminates, values, kind):
    keys = ["observation", "action"]
    critics = [ValueOperator(lookup(1), keys) for _ in range(1 if kind == "DDPGLoss" else 2)]
    for critic in critics:  # The action changes nothing here.
        critic.net.register_forward_pre_hook(lambda net, inputs: inputs[:1])
    actor, options = Actor(lookup(1), BOX), {}
    if kind in ("SACLoss", "REDQLoss"):
        actor, options = StochasticActor(lookup(2), BOX), {"alpha_init": 0, "fixed_alpha": True}
    loss = getattr(objectives, kind)(actor, critics, gamma=0.5, **options)
    fit(loss, episodes(terminates, BOX), 1.0, 20)
    for critic in critics:
        assert_close(critic.net.weight[0], torch.tensor(values), atol=0.01, rtol=0)


@ends
def test_soft_values_include_the_entropy_of_later_steps(terminates, values):
    critic = ValueOperator(lookup(2))
    loss = objectives.DiscreteSACLoss(
        StochasticActor(lookup(2), CHOICE), critic, gamma=0.5, alpha_init=0.5, fixed_alpha=True
    )
    fit(loss, episodes(terminates, CHOICE), 1.0)
    expected = torch.tensor(values) + (torch.tensor(values) - 1) * 0.5 * math.log(2)
    assert_close(critic.net.weight, expected.expand(2, 2), atol=0.01, rtol=0)


@ends
@pytest.mark.parametrize(
    ("kind", "estimator"),
    [
        ("ClipPPOLoss", "GAE"),
        ("ClipPPOLoss", "TD0Estimator"),
        ("KLPENPPOLoss", "TDLambdaEstimator"),
        ("ReinforceLoss", "TD1Estimator"),
        ("A2CLoss", "VTrace"),
    ],
)
def test_state_values(terminates, values, kind, estimator):
    actor, critic = StochasticActor(lookup(2), CHOICE), ValueOperator(lookup(1))
    extra = {"actor_network": actor} if estimator == "VTrace" else {}
    prepare = getattr(objectives, estimator)(gamma=0.5, value_network=critic, **extra)
    fit(getattr(objectives, kind)(actor, critic), episodes(terminates, CHOICE), 1.0, 15, prepare)
    assert_close(critic.net.weight[0], torch.tensor(values), atol=0.01, rtol=0)
