"""The off-policy losses on small cases, with a user's modules, and their targets."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    CompositeDistribution,
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
    set_interaction_type,
)
from torch import distributions as D
from torch import nn
from torch.testing import assert_close

from rlkit.modules import (
    Actor,
    AdditiveGaussianModule,
    EnsembleMLP,
    QValueActor,
    StochasticActor,
    TanhNormal,
    ValueOperator,
)
from rlkit.objectives import (
    DDPGLoss,
    DiscreteSACLoss,
    DistributionalDQNLoss,
    DQNLoss,
    HardUpdate,
    QRDQNLoss,
    REDQLoss,
    SACLoss,
    SoftUpdate,
    TD3Loss,
)
from rlkit.specs import Bounded, Categorical, Composite, OneHot, Unbounded

from .off_policy_parts import BOTH, BOX, CHOICE, critics, net, nudge, total, trained, transitions


class Doubled(nn.Tanh):
    def forward(self, x):
        return 2 * x.tanh()


def own_actor():
    return TensorDictModule(nn.Sequential(net(3, 2), Doubled()), ["observation"], ["action"])


def own_gaussian(mlp, distribution, **options):
    head = nn.Sequential(mlp, NormalParamExtractor("exp", scale_lb=0))
    return ProbabilisticTensorDictSequential(
        TensorDictModule(head, ["observation"], ["loc", "scale"]),
        ProbabilisticTensorDictModule(
            ["loc", "scale"],
            ["action"],
            distribution_class=distribution,
            distribution_kwargs=options,
        ),
    )


def own_categorical(mlp):
    return ProbabilisticTensorDictSequential(
        TensorDictModule(mlp, ["observation"], ["logits"]),
        ProbabilisticTensorDictModule(["logits"], ["action"], distribution_class=D.Categorical),
    )


def table(rewards, next_values):
    """Two actions whose values are the observation: 0 now, and `next_values` next."""
    n = len(rewards)
    after = {
        "observation": torch.tensor(next_values).expand(n, 2),
        "reward": torch.tensor(rewards)[:, None],
        "terminated": torch.zeros(n, 1, dtype=torch.bool),
    }
    return TensorDict(observation=torch.zeros(n, 2), action=[0] * n, next=after, batch_size=n)


def test_weighted_squared_error():
    batch = table([1.0, 2.0], [0.0, 0.0]).set("priority_weight", torch.tensor([1.0, 0.5]))
    out = DQNLoss(QValueActor(nn.Identity(), Categorical(2))).set_keys(priority="p")(batch)
    assert (out["loss"].item(), out["p"].tolist()) == (1.5, [1, 2])


def test_n_step_targets():
    batch = table([3.0, 2.0, 2.0], [16.0, 0.0])
    batch["next", "discount"] = torch.tensor([[0.125], [0.25], [0.25]])
    batch["next", "terminated"][2] = True
    loss = DQNLoss(QValueActor(nn.Identity(), Categorical(2)), gamma=0.5)
    assert loss(batch)["td_error"].tolist() == [5, 6, 2]


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("key", [None, "legal"])
def test_an_illegal_next_action_is_never_the_best(double, key):
    batch = table([0.0], [100.0, 4.0]).set(("next", key or "action_mask"), [[False, True]])
    actor = QValueActor(nn.Identity(), Categorical(2), action_mask_key=key)
    assert DQNLoss(actor, gamma=0.5, double_dqn=double)(batch)["td_error"].item() == 2


def test_a_mask_that_the_network_works_out_holds_in_the_target():
    rule = TensorDictModule(lambda seen: seen < 50, ["observation"], ["action_mask"])
    actor = TensorDictSequential(rule, QValueActor(nn.Identity(), Categorical(2)))
    assert DQNLoss(actor, gamma=0.5)(table([0.0], [100.0, 4.0]))["td_error"].item() == 2


def test_discrete_sac_sums_over_legal_actions_only():
    batch = table([0.0], [100.0, 4.0]).set(("next", "action_mask"), [[False, True]])
    batch["action_mask"] = [[True, False]]
    actor = StochasticActor(nn.Identity(), Categorical(2))
    out = DiscreteSACLoss(actor, ValueOperator(nn.Identity()), gamma=0.5, alpha_init=2)(batch)
    assert [out[key].item() for key in ("td_error", "entropy", "loss_alpha")] == [2, 0, 0]


def test_one_hot_actions_and_own_q_networks_give_the_same_loss():
    mlp, batch = net(3, 3), transitions(CHOICE)
    expected = dict(DQNLoss(QValueActor(mlp, CHOICE))(batch))
    assert_close(dict(DQNLoss(TensorDictModule(mlp, ["observation"], ["q"]))(batch)), expected)
    hot = batch.clone().set("action", nn.functional.one_hot(batch["action"], 3).bool())
    assert_close(dict(DQNLoss(QValueActor(mlp, OneHot(3)))(hot)), expected)
    atoms, support = nn.Sequential(net(3, 15), nn.Unflatten(-1, (3, 5))), torch.linspace(-1, 1, 5)
    own = DistributionalDQNLoss(TensorDictModule(atoms, ["observation"], ["q"]), support=support)
    ours = DistributionalDQNLoss(QValueActor(atoms, CHOICE, support=support))
    assert_close(dict(own(batch)), dict(ours(batch)))


def seeded(loss, batch):
    torch.manual_seed(1)
    return dict(loss(batch))


def test_own_and_exploring_actors_give_the_same_loss():
    batch, pair, own = transitions(BOX), critics(), own_actor()
    actor = Actor(own.module[0], BOX)
    expected = seeded(TD3Loss(actor, pair), batch)
    assert_close(seeded(TD3Loss(own, pair, action_spec=BOX), batch), expected)
    noisy = TensorDictSequential(actor, AdditiveGaussianModule(BOX))
    with set_interaction_type("random"):
        assert_close(seeded(TD3Loss(noisy, pair), batch), expected)
    actor = StochasticActor(net(3, 4), Bounded(-1.0, 1.0, (2,)))
    expected = seeded(SACLoss(actor, pair, alpha_init=2), batch)
    own = own_gaussian(actor.net, TanhNormal)
    assert_close(seeded(SACLoss(own, pair, alpha_init=2), batch), expected)


def test_sac_with_two_action_keys_equals_sac_with_one():
    pair, mlp, batch = critics(), net(3, 2), transitions(BOX)
    half = Bounded(-2.0, 2.0, (1,))
    whole = SACLoss(StochasticActor(mlp, BOX, log_std_init=-15), pair, alpha_init=1e-6)
    actor = StochasticActor(mlp, Composite(left=half, right=half), log_std_init=-15)
    split = [ValueOperator(critic.net, ["observation", "left", "right"]) for critic in pair]
    parts = SACLoss(actor, split, alpha_init=1e-6)
    expected = whole(batch)
    batch["left"], batch["right"] = batch.pop("action").split(1, -1)
    assert_close(parts.target_entropy, whole.target_entropy)
    for term in ("loss_actor", "loss_qvalue"):
        assert_close(parts(batch)[term], expected[term])


def test_an_action_with_equal_bounds_keeps_the_entropy_target_finite():
    spec = Bounded(torch.tensor([-torch.e, 2.0]), torch.tensor([torch.e, 2.0]), (2,))
    loss = SACLoss(StochasticActor(net(3, 4), spec, "normal"), critics())
    assert_close(loss.target_entropy, torch.tensor((1 - 1) + (0 - 1.0)))  # log(radius) - 1 each
    assert loss(transitions(spec))["loss_alpha"].isfinite()


def test_a_critic_that_does_not_read_the_action_is_refused():
    blind = ValueOperator(net(3, 1))
    for loss in DDPGLoss(Actor(net(3, 2), BOX), blind), SACLoss(gaussian(), [*critics(1), blind]):
        with pytest.raises(ValueError, match='reads "observation" but not "action"'):
            loss(transitions(BOX))


def test_a_stacked_ensemble_equals_a_list_of_its_members():
    stacked, listed = EnsembleMLP(5, 1, [8], num_members=3, activation=nn.Tanh), critics(3)
    for i, critic in enumerate(listed):
        for layer, w, b in zip(
            critic.net.layers[::2], stacked.weights, stacked.biases, strict=True
        ):
            layer.weight.data, layer.bias.data = w[i].T.detach(), b[i, 0].detach()
    actor, batch = Actor(net(3, 2), BOX), transitions(BOX)
    expected = seeded(TD3Loss(actor, listed), batch)
    assert_close(seeded(TD3Loss(actor, ValueOperator(stacked, BOTH)), batch), expected)


def test_a_shared_encoder_learns_from_the_actor_only_through_the_action():
    encoder = TensorDictModule(net(3, 3), ["observation"], ["code"])
    actor = TensorDictSequential(encoder, Actor(net(3, 2), BOX, in_keys=["code"]))
    heads = [ValueOperator(net(5, 1), ["code", "action"]) for _ in range(2)]
    loss = TD3Loss(actor, [TensorDictSequential(encoder, head) for head in heads])
    batch = transitions(BOX)
    code = encoder.module(batch["observation"])
    expected = -heads[0].net(code.detach(), 2 * actor[1].net(code).tanh()).mean()
    results = loss(batch)["loss_actor"], expected
    assert_close(*(torch.autograd.grad(x, trained(encoder)) for x in results))
    before = [p.clone() for p in trained(encoder)]
    nudge(encoder)
    SoftUpdate(loss, tau=0.5).step()
    halfway = [(old + new) / 2 for old, new in zip(before, trained(encoder), strict=True)]
    for target in loss.target_actor, *loss.target_critics:
        assert_close(list(target[0].parameters()), halfway)


def set_all(tensors, value):
    for tensor in tensors:
        tensor.detach().fill_(value)


def values_of(module):
    return torch.cat([p.flatten() for p in module.parameters()]).unique().tolist()


def test_targets_are_independent_and_move_by_tau():
    pair = nn.ModuleList(critics())
    set_all(pair.parameters(), 0)
    loss = SACLoss(StochasticActor(net(3, 4), BOX), pair)
    updater = SoftUpdate(loss, tau=0.9)
    set_all(pair.parameters(), 1)
    assert values_of(loss.target_critics) == [0]
    updater.tau = 0.25
    updater.step()
    assert (values_of(loss.target_critics), values_of(pair)) == ([0.25], [1])


@pytest.mark.parametrize("updater", [SoftUpdate, lambda loss: HardUpdate(loss, period=1)])
def test_targets_are_frozen_in_eval_mode_and_get_the_buffers(updater):
    normed = nn.Sequential(nn.BatchNorm1d(3), net(3, 2))
    loss = DDPGLoss(Actor(normed, Unbounded(2)), *critics(1))
    updater = updater(loss)
    loss.double().train()(
        transitions(BOX).apply(lambda x: x.double() if x.is_floating_point() else x)
    )
    target = loss.target_actor.net[0]
    assert not target.training
    assert not trained(target)
    assert not target.running_mean.any()
    updater.step()
    assert normed[0].running_mean.any()
    assert_close(list(loss.target_actor.buffers()), list(loss.actor.buffers()))


def test_hard_updates_keep_their_period_across_a_reload():
    loss = DQNLoss(QValueActor(net(3, 3), CHOICE))
    set_all(loss.parameters(), 0)
    updater, seen = HardUpdate(loss, period=3), []
    for update in range(1, 8):
        set_all(trained(loss), update)
        state, updater = updater.state_dict(), HardUpdate(loss, period=3)
        updater.load_state_dict(state)
        updater.step()
        seen += values_of(loss.target_value_network)
    assert seen == [0, 0, 3, 3, 3, 6, 6]
    assert list(state) == ["steps"]


@pytest.mark.parametrize(("kind", "moved"), [(TD3Loss, [1, 1, 1, 4]), (REDQLoss, [1, 2, 3, 4])])
def test_a_delayed_actor_has_no_term_between_its_updates(kind, moved):
    actor = Actor(net(3, 2), BOX) if kind is TD3Loss else StochasticActor(net(3, 4), BOX)
    loss, seen = kind(actor, critics(), actor_delay=3), []
    for update in range(4):
        terms = [key for key in loss(transitions(BOX)).keys() if key.startswith("loss")]  # noqa: SIM118
        assert (terms == ["loss_qvalue"]) == (update % 3 != 0)
        set_all(loss.critics.parameters(), update + 1)
        SoftUpdate(loss, tau=1).step()
        loss.advance()
        seen += values_of(loss.target_critics)
    assert seen == moved


def test_a_fixed_alpha_is_no_parameter_and_can_be_scheduled():
    loss = SACLoss(StochasticActor(net(3, 4), BOX), critics(), fixed_alpha=True, alpha_init=0.2)
    assert "log_alpha" not in dict(loss.named_parameters())
    for alpha in (0.1, 0.0):
        loss.alpha = alpha
        out = loss(transitions(BOX))
        assert out["alpha"].item() == pytest.approx(alpha)
        assert "loss_alpha" not in out
        assert total(out).isfinite()


def gaussian():
    return StochasticActor(net(3, 4), BOX)


def test_an_actor_whose_actions_are_not_its_last_distributions_is_refused():
    squash = TensorDictModule(torch.tanh, ["action"], ["action"])
    for actor in gaussian(), own_gaussian(net(3, 4), D.Normal):
        with pytest.raises(ValueError, match='changes "action"'):
            SACLoss(TensorDictSequential(actor, squash), critics())
    with pytest.raises(ValueError, match="several StochasticActors"):
        SACLoss(TensorDictSequential(gaussian(), gaussian()), critics())
    with pytest.raises(ValueError, match="several QValueActors"):
        DQNLoss(TensorDictSequential(chooser(), chooser(action_key="other")))
    mixed = ProbabilisticTensorDictModule(
        ["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs={"distribution_map": {"gear": D.Categorical, "pedal": D.Normal}},
    )
    with pytest.raises(TypeError, match="Composite spec"):
        SACLoss(mixed, critics())


def chooser(width=3, **options):
    return QValueActor(net(3, width), CHOICE, **options)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: SACLoss(gaussian(), critics(1) * 2), ValueError, "listed twice"),
        (
            lambda: SACLoss(gaussian(), [ValueOperator(n, BOTH) for n in [net(5, 1)] * 2]),
            ValueError,
            "twice",
        ),
        (lambda: SACLoss(gaussian(), []), ValueError, "empty"),
        (lambda: SACLoss(gaussian(), [None]), TypeError, "NoneType"),
        (lambda: SACLoss(gaussian(), ValueOperator(nn.LazyLinear(1))), ValueError, "lazy"),
        (lambda: SACLoss(gaussian(), ValueOperator(net(5, 2), BOTH)), ValueError, r"\(16, 2\)"),
        (lambda: SACLoss(gaussian(), critics(), alpha_init=0), ValueError, "positive"),
        (lambda: SACLoss(gaussian(), critics(), target_entropy="low"), ValueError, "auto"),
        (lambda: SACLoss(StochasticActor(net(3, 3), CHOICE), critics()), TypeError, "DiscreteSAC"),
        (lambda: SACLoss(own_categorical(net(3, 3)), critics()), TypeError, "DiscreteSAC"),
        (lambda: SACLoss(Actor(net(3, 2), BOX), critics()), TypeError, "stochastic"),
        (lambda: DiscreteSACLoss(gaussian(), critics()), TypeError, "use SACLoss"),
        (
            lambda: DiscreteSACLoss(own_gaussian(net(3, 4), D.Normal), chooser()),
            TypeError,
            "SACLoss",
        ),
        (lambda: REDQLoss(gaussian(), critics(1)), ValueError, "sub_sample_len"),
        (lambda: TD3Loss(gaussian(), critics()), TypeError, "deterministic"),
        (lambda: TD3Loss(own_actor(), critics()), TypeError, "action_spec"),
        (
            lambda: TD3Loss(Actor(net(3, 2), BOX), critics(), actor_delay=0),
            ValueError,
            "actor_delay",
        ),
        (lambda: DDPGLoss(chooser(), *critics(1)), TypeError, "continuous"),
        (lambda: DDPGLoss(own_actor(), critics()), ValueError, "one critic"),
        (lambda: DQNLoss(gaussian()), TypeError, "QValueActor"),
        (lambda: DQNLoss(chooser()), TypeError, "discrete actions"),
        (lambda: DQNLoss(chooser(6, num_quantiles=2)), TypeError, "needs QRDQNLoss"),
        (lambda: QRDQNLoss(chooser()), TypeError, "needs DQNLoss"),
        (lambda: QRDQNLoss(ValueOperator(net(3, 3))), ValueError, "actions and atoms"),
        (lambda: DistributionalDQNLoss(ValueOperator(net(3, 3))), ValueError, "support"),
        (lambda: SoftUpdate(nn.Linear(1, 1)), TypeError, "target networks"),
        (lambda: SoftUpdate(DQNLoss(chooser()), tau=2), ValueError, "tau"),
        (lambda: HardUpdate(DQNLoss(chooser()), period=0), ValueError, "period"),
    ],
)
def test_bad_input_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build()(transitions(BOX))
