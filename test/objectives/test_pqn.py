import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

from rlkit.envs import CartPoleEnv, TwoStepEnv
from rlkit.modules import MLP, QValueActor, StochasticActor
from rlkit.objectives import PQNLoss, QLambdaEstimator
from rlkit.specs import Categorical
from rlkit.testing import check_estimator, check_loss

TABLE = QValueActor(nn.Identity(), Categorical(2))  # Each observation is its own Q-values.


def three_steps(**ends):
    """Rewards of 1, 2 and 4. The best next values are 8, 16 and 32, and no action is greedy."""
    seen = torch.tensor([[0.0, 4.0], [0.0, 8.0], [0.0, 16.0], [0.0, 32.0]])
    flags = {
        name: torch.arange(3)[:, None] == ends.get(name, -1) for name in ("done", "terminated")
    }
    after = {"observation": seen[1:], "reward": torch.tensor([[1.0], [2.0], [4.0]]), **flags}
    return TensorDict(observation=seen[:3], action=torch.zeros(3).long(), next=after, batch_size=3)


def targets(batch):
    return QLambdaEstimator(gamma=0.5, lmbda=0.5, value_network=TABLE)(batch)["value_target"][:, 0]


def test_exploratory_actions_do_not_cut_the_trace_and_each_step_bootstraps_from_its_own_next():
    # 4 + 32 / 2, then 2 + (20 + 16) / 4, then 1 + (11 + 8) / 4.
    assert targets(three_steps()).tolist() == [5.75, 11, 20]


def test_a_time_limit_ends_the_trace_and_only_a_termination_the_bootstrap():
    assert targets(three_steps(done=1)).tolist() == [5.5, 10, 20]
    assert targets(three_steps(done=1, terminated=1)).tolist() == [3.5, 2, 20]


def test_an_illegal_action_is_never_the_best():
    batch = three_steps()
    batch["next", "action_mask"] = torch.tensor([[True, True], [True, True], [True, False]])
    assert targets(batch).tolist() == [4.75, 7, 4]


def test_the_loss_is_half_the_squared_error():
    batch = three_steps().update({"action": [1, 0, 1], "value_target": [[6.0], [3.0], [15.0]]})
    out = PQNLoss(TABLE)(batch)
    assert_close([out["loss"].item(), out["q_value"].item()], [(4 + 9 + 1) / 6, 20 / 3])


def test_the_loss_and_its_gradients_are_half_of_torchrls():
    peer = pytest.importorskip("torchrl.objectives")
    from torchrl.modules import QValueActor as TheirActor

    torch.manual_seed(0)
    env, net = CartPoleEnv(batch_size=4, max_episode_steps=15), MLP(4, 2, [8], layer_norm=True)
    env.set_seed(0)
    batch = env.rollout(40, break_when_any_done=False)
    assert batch["next", "terminated"].any()
    assert batch["next", "truncated"].any()
    actor = QValueActor(net, env.action_spec)
    estimate = QLambdaEstimator(gamma=0.9, lmbda=0.65, value_network=actor)
    ours = 2 * PQNLoss(actor)(estimate(batch.clone()))["loss"]

    space = {"action_space": "categorical"}
    body = TensorDictModule(net, ["observation"], ["action_value"])
    loss = peer.DQNLoss(TheirActor(body, **space), delay_value=False, **space)
    loss.make_value_estimator(peer.ValueEstimators.TDLambda, gamma=0.9, lmbda=0.65)
    theirs, weights = loss(batch)["loss"], list(net.parameters())
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours, weights), torch.autograd.grad(theirs, weights))


def test_the_estimator_keeps_the_rules_and_leaves_batch_norm_alone():
    net = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))
    estimator = QLambdaEstimator(value_network=QValueActor(net, Categorical(2)))
    batch = CartPoleEnv(batch_size=2).rollout(6, break_when_any_done=False)
    check_estimator(estimator, batch, compile=False)
    assert net[0].num_batches_tracked == 0


def test_a_group_of_agents_gets_a_target_for_each():
    env = TwoStepEnv(batch_size=3)
    actor = QValueActor(MLP(3, 2, [4]), env.action_spec, in_keys=[("agents", "observation")])
    keys = {name: ("agents", name) for name in ("reward", "value_target")}
    estimator = QLambdaEstimator(gamma=1.0, lmbda=1.0, value_network=actor).set_keys(**keys)
    batch = estimator(env.rollout(2))
    paid = batch["next", "agents", "reward"][:, 1:]
    assert_close(batch["agents", "value_target"], paid.expand(3, 2, 2, 1))
    check_loss(PQNLoss(actor).set_keys(**keys), batch, updates=1, compile=False)


@pytest.mark.parametrize("make", [PQNLoss, lambda net: QLambdaEstimator(value_network=net)])
def test_other_actors_are_refused(make):
    with pytest.raises(TypeError, match="needs QRDQNLoss"):
        make(QValueActor(MLP(4, 6), Categorical(2), num_quantiles=3))
    with pytest.raises(TypeError, match="needs a QValueActor"):
        make(StochasticActor(MLP(4, 2), Categorical(2)))
