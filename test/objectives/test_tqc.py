"""TQC against sb3-contrib, and on quantiles that can be followed by hand."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from rlkit.modules import MLP, EnsembleMLP, StochasticActor, ValueOperator
from rlkit.objectives import TQCLoss

from .off_policy_parts import BOTH, net, nudge, transitions
from .sb3_peer import UNIT, actor_parts, assert_same_update, copy_weights, make_peer


def test_an_update_equals_sb3_contribs(monkeypatch):
    peer = make_peer("TQC", {"n_critics": 3, "n_quantiles": 5}, top_quantiles_to_drop_per_net=2)
    nudge(peer.critic)
    actor = StochasticActor(MLP(3, 4, [8, 8], activation=nn.Tanh), UNIT)
    critics = [ValueOperator(MLP(5, 5, [8, 8], activation=nn.Tanh), BOTH) for _ in range(3)]
    loss = TQCLoss(actor, critics, num_quantiles=5, drop_quantiles=2, gamma=0.9, alpha_init=0.3)
    copy_weights(actor, actor_parts(peer, torch.detach))
    copy_weights(loss.critics, peer.critic.parameters())
    copy_weights(loss.target_critics, peer.critic_target.parameters())
    assert_same_update(loss, peer, transitions(UNIT, 32), monkeypatch)


def constant(*quantiles):
    layer = MLP(5, len(quantiles), [])
    nn.init.zeros_(layer.layers[0].weight)
    layer.layers[0].bias.detach().copy_(torch.tensor(quantiles))
    return ValueOperator(layer, BOTH)


def outputs(online, targets, drop):
    """For one step without reward, discount or entropy."""
    options = {"gamma": 1.0, "alpha_init": 0.0, "fixed_alpha": True, "drop_quantiles": drop}
    critics = [constant(*each) for each in targets]
    loss = TQCLoss(StochasticActor(net(3, 4), UNIT), critics, num_quantiles=3, **options)
    for critic, quantiles in zip(loss.critics, online, strict=True):
        critic.load_state_dict(constant(*quantiles).state_dict())
    batch = transitions(UNIT, 1)
    batch["next"].update(TensorDict(reward=[[0.0]], terminated=[[False]], batch_size=[1]))
    return loss(batch)


@pytest.mark.parametrize(
    ("drop", "kept"), [(0, [2, 4, 6, 10, 20, 30]), (1, [2, 4, 6, 10]), (2, [2, 4])]
)
def test_the_pool_is_truncated_by_so_many_for_each_critic(drop, kept):
    """Cutting each critic would keep 2, 4, 10, 20, and a minimum 2, 4, 6.

    From quantiles at 0, each error is above 1, and the levels average a half.
    """
    out = outputs([[0.0] * 3] * 2, [[30.0, 10.0, 20.0], [4.0, 6.0, 2.0]], drop)
    expected = 0.5 * (sum(kept) / len(kept) - 0.5)
    assert out["loss_qvalue"].item() == out["td_error"].item() == pytest.approx(expected)


def test_each_quantile_has_the_middle_of_its_share_as_its_level():
    # The errors are 3, 0.5 and -2, at the levels 1/6, 1/2 and 5/6.
    out = outputs([[-3.0, -0.5, 2.0]], [[0.0] * 3], drop=0)
    assert out["loss_qvalue"].item() == pytest.approx((2.5 / 6 + 0.125 / 2 + 1.5 / 6) / 3)


def test_the_actor_maximises_the_mean_of_all_quantiles():
    out = outputs([[1.0, 2.0, 3.0], [4.0, 5.0, 45.0]], [[0.0] * 3] * 2, drop=2)
    assert out["loss_actor"].item() == pytest.approx(-10)


def test_an_ensemble_counts_as_its_members():
    stacked = EnsembleMLP(5, 4, [], num_members=3)
    apart = [MLP(5, 4, []) for _ in range(3)]
    for member, each in enumerate(apart):
        copy_weights(each, [stacked.weights[0][member].T, stacked.biases[0][member, 0]])
    actor, batch, results = StochasticActor(net(3, 4), UNIT), transitions(UNIT), []
    for nets in [stacked], apart:
        torch.manual_seed(1)
        critics = [ValueOperator(each, BOTH) for each in nets]
        results.append(dict(TQCLoss(actor, critics, num_quantiles=4, drop_quantiles=1)(batch)))
    torch.testing.assert_close(*results)


def test_critics_of_another_width_and_an_empty_pool_are_refused():
    actor, critic = StochasticActor(net(3, 4), UNIT), ValueOperator(net(5, 3), BOTH)
    with pytest.raises(ValueError, match=r"shape \(16, 3\), but the batch needs \(16, 25\)"):
        TQCLoss(actor, critic)(transitions(UNIT))
    with pytest.raises(ValueError, match="drop_quantiles must be from 0 to 2"):
        TQCLoss(actor, critic, num_quantiles=3, drop_quantiles=3)
