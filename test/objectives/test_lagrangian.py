import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import set_interaction_type
from torch.testing import assert_close

from rlkit import returns
from rlkit.modules import MLP, StochasticActor, ValueOperator
from rlkit.objectives import GAE, GradientMultiplier, PIDMultiplier, PPOLagrangianLoss
from rlkit.specs import Categorical
from rlkit.testing import check_loss
from rlkit.training import Learner


def make_loss(**options):
    cost_critic = ValueOperator(MLP(3, 1, [8]), out_keys=["cost_value"])
    actor, critic = StochasticActor(MLP(3, 2, [8]), Categorical(2)), ValueOperator(MLP(3, 1, [8]))
    return PPOLagrangianLoss(actor, critic, cost_critic, **{"cost_limit": 5.0, **options})


def rollout(loss):
    done = torch.rand(2, 6, 1) < 0.3
    reward, cost = torch.randn(2, 2, 6, 1)
    after = {"observation": torch.randn(2, 6, 3), "reward": reward, "cost": cost}
    after |= {"done": done, "terminated": done & (reward > 0)}
    batch = TensorDict(observation=torch.randn(2, 6, 3), next=after, batch_size=[2, 6])
    with torch.no_grad(), set_interaction_type("random"):
        loss.actor(batch)["action_log_prob"] += 0.3 * torch.randn(2, 6)
    return loss.cost_estimator(gamma=0.9, lmbda=0.5)(GAE(value_network=loss.critic)(batch))


def endings(*episodes):
    """One step of as many envs, of which those that have a cost end."""
    done = torch.tensor([[[cost is not None]] for cost in episodes])
    costs = torch.tensor([[[999.0 if cost is None else cost]] for cost in episodes])
    return TensorDict(next={"done": done, "episode_cost": costs}, batch_size=[len(episodes), 1])


def test_terms_and_gradients_follow_the_formula():
    loss = make_loss(multiplier=GradientMultiplier(init=3.0), critic_coeff=0.5)
    batch = rollout(loss)
    cost_net, after = next(iter(loss.cost_critic.children())), batch["next"]
    value = cost_net(batch["observation"])
    with torch.no_grad():
        cost, target = returns.gae(
            reward=after["cost"], value=value, next_value=cost_net(after["observation"]),
            done=after["done"], terminated=after["terminated"], gamma=0.9, lmbda=0.5,
        )  # fmt: skip
    gain = batch["advantage"]
    advantage = ((gain - gain.mean()) / gain.std() - 3 * (cost - cost.mean()))[..., 0] / 4
    logits = next(iter(loss.actor.children()))(batch["observation"])
    log_prob = torch.distributions.Categorical(logits=logits).log_prob(batch["action"])
    ratio = (log_prob - batch["action_log_prob"]).exp()
    expected = {
        "loss_objective": -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean(),
        "loss_cost_critic": 0.5 * (value - target).square().mean(),
    }
    got = loss(batch)
    for (name, term), module in zip(expected.items(), (loss.actor, loss.cost_critic), strict=True):
        assert_close(got[name], term)
        weights = list(module.parameters())
        assert_close(torch.autograd.grad(got[name], weights), torch.autograd.grad(term, weights))


def test_the_gradient_multiplier_is_adam_that_stops_at_zero():
    ours, theirs = GradientMultiplier(lr=0.3), torch.tensor(0.001, requires_grad=True)
    adam, seen = torch.optim.Adam([theirs], 0.3), []
    for excess in [4.0, 1.0, -30.0, -30.0, -30.0, -5.0, 200.0, 200.0]:
        ours.update(excess)
        theirs.grad = torch.tensor(-excess)
        adam.step()
        theirs.data.clamp_(min=0)
        assert_close(ours.value, theirs.detach())
        seen.append(ours.value.item())
    assert min(seen) == 0 < seen[-1]


def test_the_pid_multiplier_is_set_and_not_incremented():
    pid = PIDMultiplier(kp=1.0, ki=0.5, kd=0.25, smoothing=0.5, delay=2, init=0.0)
    # Smoothed: 2, 3, -8.5, 0.75. Integral: 2, 4, 0, 5. Rise over two updates: 2, 3, 0, 0.
    for excess, value in [(4, 4.5), (4, 7.75), (-20, 0), (10, 5.75)]:
        pid.update(excess)
        assert pid.value == value


def test_the_multiplier_follows_the_last_finished_episodes_and_is_saved():
    def build():
        proportional = PIDMultiplier(kp=1.0, ki=0.0, kd=0.0, smoothing=0.0, init=0.0)
        return make_loss(window=3, multiplier=proportional)

    loss = build()
    assert loss.update_multiplier(endings(6.0, None, 8.0)) == 7
    assert loss.multiplier.value == 2
    loss.cost_limit = 1.0
    assert loss.update_multiplier(endings(None, None)) == 7
    assert loss.multiplier.value == 2
    with pytest.raises(ValueError, match="finite"):
        loss.update_multiplier(endings(float("nan")))
    restored = build()
    restored.load_state_dict(loss.state_dict())
    assert restored.update_multiplier(endings(1.0, 3.0)) == 4
    assert restored.multiplier.value == 3


def test_the_public_check_passes():
    loss = make_loss()
    check_loss(loss, rollout(loss), updates=1, compile=False)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_one_graph_serves_a_moving_multiplier(device):
    loss = make_loss(multiplier=GradientMultiplier(lr=1.0))
    batch, weights = rollout(loss).to(device), []
    for compile in (False, "strict"):
        own = copy.deepcopy(loss).to(device)
        learner = Learner(own, torch.optim.Adam(own.parameters(), 0.01), compile=compile)
        for step in range(1, 4):
            own.update_multiplier(endings(50.0).to(device))
            assert learner.step(batch)["multiplier"].item() == pytest.approx(step, abs=0.01)
        weights.append(list(own.parameters()))
    assert_close(*weights, atol=1e-4, rtol=1e-4)
    assert learner.compilations == 1


def test_bad_input_is_explained():
    loss = make_loss()
    with pytest.raises(ValueError, match="both write"):
        PPOLagrangianLoss(loss.actor, loss.critic, loss.critic, cost_limit=1)
    with pytest.raises(KeyError, match="cost_estimator"):
        loss(rollout(loss).exclude("cost_advantage"))
    with pytest.raises(KeyError, match="RewardSum"):
        loss.update_multiplier(rollout(loss))
    with pytest.raises(ValueError, match="cost_limit"):
        make_loss(cost_limit=-1)
    with pytest.raises(TypeError, match="PIDMultiplier"):
        make_loss(multiplier="pid")
