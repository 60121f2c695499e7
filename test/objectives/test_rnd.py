import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

from rlkit.modules import MLP, StochasticActor, ValueOperator
from rlkit.objectives import GAE, ClipPPOLoss, Novelty, RNDBonus, RNDLoss
from rlkit.specs import Categorical, Unbounded
from rlkit.testing import check_loss


def make_loss(**options):
    torch.manual_seed(3)
    actor = StochasticActor(MLP(3, 2, [8]), Categorical(2))
    novelty = Novelty(MLP(3, 4, [8]), MLP(3, 4, [8]), {"observation": Unbounded(3)})
    critic = ValueOperator(MLP(3, 1, [8]), out_keys=["bonus_value"])
    return RNDLoss(ClipPPOLoss(actor, ValueOperator(MLP(3, 1, [8]))), novelty, critic, **options)


def rollout(loss, seed=0, envs=2):
    """Five steps of each env. The first env terminates on its second."""
    torch.manual_seed(seed)
    seen, ended = torch.randn(envs, 6, 3), torch.zeros(envs, 5, 1, dtype=torch.bool)
    ended[0, 1] = True
    after = {"observation": seen[:, 1:].where(~ended, 2.0), "reward": torch.randn(envs, 5, 1)}
    after |= {"done": ended, "terminated": ended}
    batch = TensorDict(observation=seen[:, :-1], next=after, batch_size=[envs, 5])
    with torch.no_grad():
        return GAE(value_network=loss.loss.critic)(loss.loss.actor(batch))


def test_the_bonus_and_the_advantage_are_those_of_the_paper():
    loss = make_loss()
    bonus, seen, sums = RNDBonus(loss, gamma=0.9, lmbda=0.5, decay=1), [], [np.zeros(2)]
    for seed in range(2):
        batch = rollout(loss, seed)
        before = batch.clone()
        bonus(batch)
        seen.append(before["next", "observation"])
        rows = torch.cat(seen).flatten(0, 1)
        scaled = (seen[-1] - rows.mean(0)) / rows.std(0, correction=0)
        with torch.no_grad():
            errors = (
                (loss.novelty.predictor(scaled) - loss.novelty.target(scaled)).square().mean(-1)
            )
            path = torch.cat([before["observation"], seen[-1][:, -1:]], 1)
            values = loss.bonus_critic.net(path)[..., 0]
        for step in errors.T.numpy():  # Along time in each env, and across ends and rollouts.
            sums.append(0.9 * sums[-1] + step)
        rewards = errors / float(np.std(sums[1:]))
        advantage = torch.zeros(2, 6)
        for t in reversed(range(5)):
            delta = rewards[:, t] + 0.9 * values[:, t + 1] - values[:, t]
            advantage[:, t] = delta + 0.45 * advantage[:, t + 1]
        torch.testing.assert_close(batch["next", "bonus"][..., 0], rewards)
        torch.testing.assert_close(batch["bonus_value_target"][..., 0], (advantage + values)[:, :5])
        mixed = 2 * before["advantage"] + advantage[:, :5, None]
        torch.testing.assert_close(2 * batch["advantage"], mixed)
        for key in ("next", "reward"), "value_target":
            assert batch[key].equal(before[key])


def test_the_bonus_keeps_its_size_when_the_predictor_has_improved():
    bonus = RNDBonus(loss := make_loss(), gamma=0)
    bonus(rollout(loss))
    loss.novelty.predictor.load_state_dict(loss.novelty.target.state_dict())
    loss.novelty.predictor.layers[-1].weight.data += 1e-3
    assert bonus(rollout(loss))["next", "bonus"].std(correction=0) == pytest.approx(1)


def test_a_bonus_that_is_the_same_everywhere_stays_bounded():
    batch = rollout(loss := make_loss())
    batch["next", "observation"].zero_()
    assert RNDBonus(loss, gamma=0)(batch)["next", "bonus"].max() == pytest.approx(100)


@pytest.mark.parametrize("share", [1.0, 0.25])
def test_the_predictors_term_is_torchrls(share):
    peer = pytest.importorskip("torchrl.objectives.rnd")
    from torchrl.envs.transforms.rnd import RunningMeanStd

    loss, statistics = make_loss(share=share), RunningMeanStd((3,), epsilon=0)
    batch = RNDBonus(loss)(rollout(loss, envs=8)).reshape(-1)
    statistics.update(batch["next", "observation"])
    batch["next", "observation"] *= 4  # Now some are clipped.
    networks = loss.novelty.predictor, loss.novelty.target
    theirs = peer.RNDLoss(*networks, obs_rms=statistics, update_fraction=share)
    found, expected = (torch.manual_seed(0) and each(batch) for each in (loss, theirs))
    torch.testing.assert_close(found["loss_predictor"], expected["loss_predictor"])


def test_units_do_not_matter_and_categories_stay_as_they_are():
    class Pair(nn.Linear):
        def forward(self, amount, kind):
            return super().forward(torch.cat([amount, nn.functional.one_hot(kind, 2)], -1))

    def errors(unit):
        torch.manual_seed(0)
        novelty = Novelty(Pair(3, 4), Pair(3, 4), {"amount": Unbounded(1), "kind": Categorical(2)})
        after = {"amount": unit * (5 + torch.randn(9, 1)), "kind": torch.arange(9) % 2}
        novelty.observe(batch := TensorDict(next=after, batch_size=[9]))
        return novelty(batch)

    torch.testing.assert_close(errors(1e-7), errors(1e4))


def test_a_loaded_bonus_goes_on_exactly_and_takes_another_number_of_envs():
    first, second = RNDBonus(loss := make_loss()), RNDBonus(copy := make_loss())
    first(rollout(loss))
    first(rollout(loss), learn=False)
    assert first.moments.count == loss.novelty.moments["0"].count == 10
    copy.load_state_dict(loss.state_dict())
    second.load_state_dict(first.state_dict())
    assert (first(rollout(loss, 1)) == second(rollout(loss, 1))).all()
    assert second(rollout(loss, envs=3))["advantage"].isfinite().all()


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_public_check_passes(compile):
    loss = make_loss(share=0.5)
    check_loss(loss, RNDBonus(loss)(rollout(loss)).reshape(-1), compile=compile)


def test_wrong_wiring_is_refused():
    loss = make_loss()
    with pytest.raises(KeyError, match="through an RNDBonus first"):
        loss(rollout(loss))
    with pytest.raises(ValueError, match='both write "state_value"'):
        RNDLoss(loss.loss, loss.novelty, ValueOperator(MLP(3, 1)))
    with pytest.raises(ValueError, match="share weights"):
        Novelty(*[MLP(3, 4)] * 2, {"observation": Unbounded(3)})
