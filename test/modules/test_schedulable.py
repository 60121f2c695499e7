import pytest
import torch
from tensordict import TensorDict

from rlkit.modules import MLP, Actor, QValueActor, StochasticActor, ValueOperator
from rlkit.objectives import GAE, ClipPPOLoss, DQNLoss, SACLoss, SoftUpdate, TD3Loss
from rlkit.specs import Bounded, Categorical
from rlkit.training import Learner

BOX = Bounded(-1.0, 1.0, (1,))


def actor():
    return StochasticActor(MLP(3, 2, []), BOX).to("meta")


def critics():
    return [ValueOperator(MLP(4, 1, []), ["observation", "action"]).to("meta") for _ in range(2)]


@pytest.mark.parametrize(
    "build",
    [
        lambda: SACLoss(actor(), critics()),
        lambda: SACLoss(actor(), critics(), fixed_alpha=True),
        lambda: TD3Loss(Actor(MLP(3, 1), BOX).to("meta"), critics()),
        lambda: DQNLoss(QValueActor(MLP(3, 2), Categorical(2)).to("meta")),
        lambda: ClipPPOLoss(actor(), None),
        lambda: GAE(value_network=ValueOperator(MLP(3, 1)).to("meta")),
    ],
)
def test_settings_start_on_the_device_of_the_networks(build):
    module = build()
    assert {t.device.type for t in (*module.parameters(), *module.buffers())} == {"meta"}


def test_networks_that_were_moved_first_train_without_moving_the_loss():
    loss, seen = SACLoss(actor(), critics()), torch.zeros(4, 3)
    after = {"observation": seen, "reward": seen[:, :1], "terminated": seen[:, :1].bool()}
    batch = TensorDict(observation=seen, action=BOX.rand(4), next=after, batch_size=4).to("meta")
    adam = torch.optim.Adam(loss.parameters())
    learner = Learner(loss, adam, target_updater=SoftUpdate(loss), compile="strict")
    assert learner.step(batch)["loss_alpha"].is_meta
