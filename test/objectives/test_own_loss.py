"""What `LossModule` and the target updaters do for a loss that a user writes."""

from copy import deepcopy

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from rlkit.objectives import HardUpdate, LossModule, SoftUpdate
from rlkit.training import Learner


class Own(LossModule):
    def __init__(self, pairs=lambda net, target: [(net, target)]):
        super().__init__()
        self.net, self.pairs = nn.Linear(1, 1), pairs
        self.target = deepcopy(self.net).requires_grad_(False)
        self.register_buffer("alpha", torch.tensor(1.0))

    def target_pairs(self):
        return self.pairs(self.net, self.target)

    def forward(self, batch):
        return TensorDict(loss=self.net(batch["x"]).sum(), scaled=self.alpha * batch["x"].sum())


def test_assigning_a_number_fills_a_buffer_of_your_own():
    loss = Own()
    learner = Learner(loss, torch.optim.Adam(loss.net.parameters()), compile="strict")
    batch, held = TensorDict(x=torch.ones(4, 1), batch_size=[4]), loss.alpha
    assert learner.step(batch)["scaled"] == 4
    loss.alpha = -0.5
    assert learner.step(batch)["scaled"] == -2
    assert loss.alpha is held


@pytest.mark.parametrize("updater", [SoftUpdate, HardUpdate])
@pytest.mark.parametrize(
    ("pairs", "error", "advice"),
    [
        (lambda net, target: [], TypeError, "or lists them in target_pairs"),
        (lambda net, target: [(net, net)], ValueError, "deepcopy"),
        (lambda net, target: [(target, net)], ValueError, r"order is \(network, target\)"),
    ],
)
def test_targets_that_cannot_follow_are_refused(updater, pairs, error, advice):
    with pytest.raises(error, match=advice):
        updater(Own(pairs))


def test_a_key_that_was_not_declared_is_named():
    with pytest.raises(ValueError, match=r"Own has no key named 'done'.*default_keys"):
        Own().key("done")
