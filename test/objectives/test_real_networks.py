"""Dropout, batch norm, weight norm and `torch.compile` wrappers in losses and estimators."""

import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, set_interaction_type
from torch import nn
from torch.testing import assert_close

from rlkit.modules import MLP, GRUModule, QValueActor, StochasticActor, ValueOperator
from rlkit.objectives import GAE, ClipPPOLoss, DQNLoss, IQLLoss, SACLoss, SoftUpdate, VTrace
from rlkit.specs import Bounded, Categorical
from rlkit.training import Learner

BOX, CHOICE = Bounded(-2.0, 2.0, (2,)), Categorical(3)


def noisy(inputs, outputs):
    norm = nn.BatchNorm1d(4)
    norm.running_mean.normal_()
    net = MLP(inputs, outputs, [4])
    net.layers.insert(1, nn.Sequential(norm, nn.Dropout(0.5)))
    return net


def transitions(spec, *shape):
    no = torch.zeros(*shape, 1, dtype=torch.bool)
    after = {"observation": torch.randn(*shape, 3), "reward": torch.randn(*shape, 1)}
    after |= {"done": no, "terminated": no}
    content = {"observation": torch.randn(*shape, 3), "action": spec.rand(shape), "next": after}
    return TensorDict(content, shape)


def batches_seen(module):
    return [int(m.num_batches_tracked) for m in module.modules() if isinstance(m, nn.BatchNorm1d)]


def test_the_first_ratio_is_one():
    actor = StochasticActor(noisy(3, 3), CHOICE)
    with torch.no_grad(), set_interaction_type("random"):
        batch = actor.eval()(transitions(CHOICE, 4, 8))
    actor.train()
    expected = GAE(lmbda=1, value_network=None)(batch.clone())["value_target"]
    assert_close(VTrace(value_network=None, actor_network=actor)(batch)["value_target"], expected)
    assert ClipPPOLoss(actor, None, clip_epsilon=1e-5)(batch)["clip_fraction"] == 0
    assert batches_seen(actor) == [0]
    assert all(module.training for module in actor.modules())


@pytest.mark.parametrize("steps", [4, 5])  # With as many steps as channels, a mix-up is silent.
@pytest.mark.parametrize(
    "wrap", [ValueOperator, lambda net: TensorDictModule(net, ["observation"], ["state_value"])]
)
def test_an_estimator_values_each_row_alone(wrap, steps):
    net, batch = noisy(3, 1), transitions(CHOICE, 2, steps)
    expected = copy.deepcopy(net).eval()(batch["observation"].flatten(0, 1))
    assert_close(GAE(value_network=wrap(net))(batch)["state_value"].flatten(0, 1), expected)
    assert batches_seen(net) == [0]


def test_an_actor_with_batch_norm_acts_on_a_single_step():
    actor, seen = QValueActor(noisy(3, 3), CHOICE).eval(), torch.randn(3)
    assert_close(actor(TensorDict(observation=seen))["action_value"], actor.net(seen[None])[0])


def critic(net=MLP):
    return ValueOperator(net(5, 1), ["observation", "action"])


@pytest.mark.parametrize(
    ("build", "spec", "name"),
    [
        (lambda: SACLoss(StochasticActor(noisy(3, 4), BOX), critic()), BOX, "actor"),
        (
            lambda: IQLLoss(StochasticActor(MLP(3, 4), BOX), critic(), ValueOperator(noisy(3, 1))),
            BOX,
            "value_network",
        ),
    ],
)
def test_a_target_comes_from_a_trained_network_in_eval_mode(build, spec, name):
    loss, batch, errors = build(), transitions(spec, 8), []
    for mode in False, True:
        getattr(loss, name).train(mode)
        torch.manual_seed(1)
        errors.append(loss(batch)["td_error"])
    assert_close(*errors)


def test_only_the_stored_steps_feed_batch_statistics():
    sac = SACLoss(StochasticActor(noisy(3, 4), BOX), critic(noisy))
    dqn = DQNLoss(QValueActor(noisy(3, 3), CHOICE), double_dqn=True)
    sac(transitions(BOX, 8))
    dqn(transitions(CHOICE, 8))
    assert (batches_seen(sac), batches_seen(dqn)) == ([1, 1, 0], [1, 0])


NORMS = {
    "weight norm": nn.utils.parametrizations.weight_norm,
    "spectral norm": nn.utils.parametrizations.spectral_norm,
    "older weight norm": nn.utils.weight_norm,
    "older spectral norm": nn.utils.spectral_norm,
}


def normed_loss(norm):
    torch.manual_seed(0)
    net = MLP(3, 3, [4])
    norm(net.layers[0])
    return DQNLoss(QValueActor(net, CHOICE))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", NORMS)
def test_a_target_under_a_norm_starts_as_its_network_and_follows_it(name):
    loss, batch = normed_loss(NORMS[name]), transitions(CHOICE, 8)
    learner = Learner(loss, torch.optim.SGD(loss.parameters(), 0.1))
    net, target, seen = loss.value_network.net, loss.target_value_network.net, batch["observation"]
    for _ in range(2):
        for _ in range(30):  # A spectral norm converges in training mode.
            net(seen)
        if learner.updates:
            SoftUpdate(loss, tau=1).step()
        assert_close(target(seen), net(seen), atol=2e-3, rtol=0)
        learner.step(batch)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "name", [*(pytest.param(n, marks=pytest.mark.slow) for n in list(NORMS)[:2]), *list(NORMS)[2:]]
)
def test_a_compiled_learner_under_a_norm_equals_an_eager_one(name):
    states, batch = [], transitions(CHOICE, 8)
    for compile in False, "strict":
        loss = normed_loss(NORMS[name])
        adam = torch.optim.Adam(loss.parameters(), 0.01, eps=1e-3)
        learner = Learner(loss, adam, target_updater=SoftUpdate(loss, tau=0.3), compile=compile)
        for _ in range(3):
            learner.step(batch)
        states.append(loss.state_dict())
    assert_close(*states, atol=1e-4, rtol=1e-4)


def test_an_actor_under_torch_compile_keeps_its_keys_and_mask():
    actor = QValueActor(MLP(3, 3, []), CHOICE, action_key="move", action_mask_key="legal")
    batch = transitions(CHOICE, 8).rename_key_("action", "move")
    batch["next", "legal"] = torch.tensor([False, True, False]).expand(8, 3)
    wrapped = DQNLoss(torch.compile(actor, backend="eager"))
    assert_close(wrapped(batch)["td_error"], DQNLoss(actor)(batch)["td_error"])
    actor.net.layers[0].bias.data.fill_(7)
    SoftUpdate(wrapped, tau=1).step()
    assert (wrapped.target_value_network.net.layers[0].bias == 7).all()


def test_a_recurrent_cell_refuses_a_norm_that_would_never_run():
    memory = GRUModule(3, 4)
    nn.utils.spectral_norm(memory.cells[0], "weight_hh")
    with pytest.raises(TypeError, match="parametrizations"):
        memory(TensorDict(observation=torch.zeros(3)))
