"""The offline losses against written-out formulas. Those that TorchRL has are compared with it
in test_off_policy.py."""

import copy
import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import distributions as D
from torch import nn
from torch.testing import assert_close

from rlkit.modules import (
    MLP,
    ActionPerturbation,
    Actor,
    ConditionalVAE,
    QValueActor,
    StochasticActor,
    ValueOperator,
)
from rlkit.objectives import (
    BCLoss,
    BEARLoss,
    CQLLoss,
    DiscreteCQLLoss,
    FQELoss,
    PLASLoss,
    SoftUpdate,
    TD3BCLoss,
)
from rlkit.specs import Bounded, Categorical, Unbounded
from rlkit.training import Learner

BOX = Bounded(-1.0, 3.0, (2,))  # An action is 1 + 2 tanh(u).


def net(inputs, outputs):
    return MLP(inputs, outputs, [8], activation=nn.Tanh)


def critics():
    return [ValueOperator(net(5, 1), ["observation", "action"]) for _ in range(2)]


def vae(spec=BOX):
    return ConditionalVAE(net(5, 8), net(7, 2), spec)


def bear(**options):
    return BEARLoss(StochasticActor(net(3, 4), BOX), critics(), vae(), **options)


def plas(perturb=False, **options):
    model, shift = vae(), ActionPerturbation(net(5, 2), BOX, limit=0.6) if perturb else None
    actor = Actor(net(3, 4), model.latent_spec())
    return PLASLoss(actor, critics(), model, perturbation=shift, **options)


@pytest.fixture
def batch():
    after = {"observation": torch.randn(16, 3), "reward": torch.randn(16, 1)}
    after["terminated"] = torch.rand(16, 1) < 0.25
    return TensorDict(
        observation=torch.randn(16, 3), action=BOX.rand(16), next=after, batch_size=16
    )


@pytest.fixture
def noise(monkeypatch):
    """Gaussian noise that depends on its shape alone."""
    real = torch.randn

    def randn(shape, **_):
        return real(shape, generator=torch.Generator().manual_seed(math.prod(shape)))

    monkeypatch.setattr(torch, "randn", randn)
    return lambda *shape: randn(shape)


@torch.no_grad()
def nudged(loss):
    """`loss`, with its online weights away from their targets."""
    for parameter in loss.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.rand_like(parameter) - 0.5)
    return loss


def q(nets, state, action):
    state = state.expand(*action.shape[:-1], 3)
    return torch.cat([critic.net(state, action) for critic in nets], -1)


def td_loss(loss, batch, next_value):
    after = batch["next"]
    target = after["reward"] + 0.99 * ~after["terminated"] * next_value.detach()[:, None]
    return (q(loss.critics, batch["observation"], batch["action"]) - target).square().mean(0).sum()


def vae_loss(model, batch, noise, weight):
    state, unit = batch["observation"], (batch["action"] - 1) / 2
    loc, log_std = model.encoder(state, unit).chunk(2, -1)
    decoded = model.net(state, loc + log_std.exp() * noise(16, 4)).tanh()
    kl = D.kl_divergence(D.Normal(loc, log_std.exp()), D.Normal(0.0, 1.0))
    return nn.functional.mse_loss(decoded, unit) + weight * kl.mean()


def assert_terms_and_gradients(loss, batch, **expected):
    terms = {key: value for key, value in loss(batch).items() if key.startswith("loss")}
    assert_close(terms, expected, atol=1e-4, rtol=1e-4)
    trained = [p for p in loss.parameters() if p.requires_grad]
    found = (
        torch.autograd.grad(sum(each.values()), trained, allow_unused=True)
        for each in (terms, expected)
    )
    assert_close(*found, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.parametrize(("kernel", "power"), [("laplacian", 1), ("gaussian", 2)])
def test_bear_equals_its_formula(batch, noise, warmup, kernel, power):
    options = {"mmd_sigma": 3.0, "mmd_threshold": 0.1, "kl_weight": 0.3, "lmbda": 0.6}
    loss = nudged(bear(warmup_updates=warmup, kernel=kernel, num_target_samples=5, **options))
    state, after = batch["observation"], batch["next", "observation"]

    def pre_tanh(actor, state, n):
        loc, log_std = actor.net(state).chunk(2, -1)
        return loc + log_std.clamp(max=2).exp() * noise(n, 16, 2)

    def similarity(xs, ys):
        return sum((-(x - y).abs().pow(power).sum(-1) / 6).exp() for x in xs for y in ys) / 16

    values = q(loss.target_critics, after, 1 + 2 * pre_tanh(loss.target_actor, after, 5).tanh())
    best = (0.6 * values.min(-1).values + 0.4 * values.max(-1).values).max(0).values
    x = pre_tanh(loss.actor, state, 4)
    y = [loss.vae.net(state, z.clamp(-0.5, 0.5)).detach() for z in noise(4, 16, 4)]
    mmd = (similarity(x, x) + similarity(y, y) - 2 * similarity(x, y) + 1e-6).sqrt().mean()
    terms = {"loss_actor": mmd, "loss_vae": vae_loss(loss.vae, batch, noise, 0.3)}
    if not warmup:
        alpha, value = (
            loss.log_alpha.exp(),
            q(copy.deepcopy(loss.critics), state, 1 + 2 * x[0].tanh()),
        )
        terms["loss_actor"] = alpha.detach() * (mmd - 0.1) - value.min(-1).values.mean()
        terms["loss_alpha"] = -alpha * (mmd.detach() - 0.1)
    assert_terms_and_gradients(loss, batch, loss_qvalue=td_loss(loss, batch, best), **terms)


@pytest.mark.parametrize(("threshold", "held"), [(0.05, True), (10.0, False)])
def test_bears_constraint_moves_the_actor_after_the_warm_up(threshold, held):
    """The data acts at 0, and fixed critics prefer 1. The actor starts between, at 0.76."""
    box = Bounded(-1.0, 1.0, (1,))
    actor = StochasticActor(nn.Linear(1, 2), box)
    model = ConditionalVAE(MLP(2, 4, []), MLP(3, 1, []), box)
    greedy = TensorDictModule(lambda action: action, ["action"], ["state_action_value"])
    with torch.no_grad():
        actor.net.bias.copy_(torch.tensor([1.0, -3.0]))
        for parameter in model.net.parameters():
            parameter.zero_()
    model.requires_grad_(False)
    loss = BEARLoss(actor, greedy, model, warmup_updates=1, mmd_threshold=threshold, mmd_sigma=1.0)
    adam = torch.optim.Adam(loss.parameters(), 0.03)
    learner = Learner(loss, adam, target_updater=SoftUpdate(loss))
    zeros = torch.zeros(8, 1)
    after = {"observation": zeros, "reward": zeros, "terminated": zeros.bool()}
    batch = TensorDict(observation=zeros, action=zeros, next=after, batch_size=8)
    learner.step(batch)
    assert loss.phase == "all"
    assert actor(batch.copy())["action"].min() > 0.7
    for _ in range(100):
        out = learner.step(batch)
    action = actor(batch.copy())["action"][0]
    assert action.abs() < 0.1 if held else action > 0.9
    assert (out["alpha"] > 1) == held


@pytest.mark.parametrize(
    ("log_alpha", "threshold", "sign"), [(12, 0, 0), (12, 9, 1), (-7, 9, 0), (-7, 0, -1)]
)
def test_a_multiplier_beyond_its_limits_is_clamped_and_only_comes_back(
    batch, log_alpha, threshold, sign
):
    loss = bear(warmup_updates=0, mmd_threshold=threshold, alpha_init=math.exp(log_alpha))
    out = loss(batch)
    assert out["alpha"].log().item() == pytest.approx(10 if log_alpha > 0 else -5)
    assert torch.autograd.grad(out["loss_alpha"], loss.log_alpha)[0].sign() == sign


@pytest.mark.parametrize("perturb", [False, True])
def test_plas_equals_its_formula(batch, noise, perturb):
    loss = nudged(plas(perturb, warmup_updates=1, lmbda=0.6, kl_weight=0.3))
    assert_terms_and_gradients(loss, batch, loss_vae=vae_loss(loss.vae, batch, noise, 0.3))
    loss.advance()
    decoder = copy.deepcopy(loss.vae.net)

    def act(prefix, state):
        action = (
            1 + 2 * decoder(state, 2 * getattr(loss, f"{prefix}actor").net(state).tanh()).tanh()
        )
        if perturb:
            shift = getattr(loss, f"{prefix}perturbation").net(state, action).tanh()
            return (action + 2 * 0.6 * shift).clamp(-1, 3)
        return action

    state, after = batch["observation"], batch["next", "observation"]
    values = q(loss.target_critics, after, act("target_", after))
    loss_qvalue = td_loss(loss, batch, 0.6 * values.amin(-1) + 0.4 * values.amax(-1))
    loss_actor = -q(copy.deepcopy(loss.critics), state, act("", state))[:, 0].mean()
    assert_terms_and_gradients(loss, batch, loss_qvalue=loss_qvalue, loss_actor=loss_actor)


def test_plas_trains_the_vae_first_and_then_all_but_the_vae(batch):
    loss = nudged(plas(perturb=True, warmup_updates=2))
    adam = torch.optim.Adam(loss.parameters(), 0.01)
    learner, moved = Learner(loss, adam, target_updater=SoftUpdate(loss)), []
    for _ in range(4):
        before = {key: p.clone() for key, p in loss.named_parameters()}
        learner.step(batch)
        moved.append(
            {k.split(".")[0] for k, p in loss.named_parameters() if not p.equal(before[k])}
        )
    rest = {prefix + n for prefix in ("", "target_") for n in ("actor", "critics", "perturbation")}
    assert moved == [{"vae"}, {"vae"}, rest, rest]


def test_td3bcs_weight_is_bounded_where_the_values_are_small(batch):
    loss = TD3BCLoss(Actor(net(3, 2), BOX), critics(), alpha=3.0, min_q_scale=100.0)
    assert loss(batch)["lmbd"].item() == pytest.approx(0.03)


def own_gaussian():
    body = TensorDictModule(
        nn.Sequential(net(3, 4), NormalParamExtractor()), ["observation"], ["loc", "scale"]
    )
    head = ProbabilisticTensorDictModule(["loc", "scale"], ["action"], distribution_class=D.Normal)
    return ProbabilisticTensorDictSequential(body, head)


@pytest.mark.parametrize("own", [False, True])
def test_cqls_proposals_are_weighted_by_their_densities_within_any_bounds(batch, own):
    """Each of the three proposals estimates the integral of exp(Q), which is known here."""

    def bump(action):
        return -((action - 0.5) / 0.3).square().sum(-1, keepdim=True) / 2

    critic = TensorDictModule(bump, ["action"], ["state_action_value"])
    actor = own_gaussian() if own else StochasticActor(net(3, 4), BOX)
    loss = CQLLoss(actor, critic, num_random=4000, action_spec=BOX if own else None)
    expected = math.log(3 * 4000 * 2 * math.pi * 0.3**2) - bump(batch["action"]).mean()
    assert_close(loss(batch)["cql_gap"], expected, atol=0.04, rtol=0)


def test_discrete_cql_sums_over_the_legal_actions_alone():
    values = torch.tensor([[0.0, math.log(3), 50.0]])
    after = {"observation": values, "reward": [[0.0]], "terminated": [[True]]}
    legal = [[True, True, False]]
    batch = TensorDict(observation=values, action=[0], action_mask=legal, next=after, batch_size=1)
    loss = DiscreteCQLLoss(QValueActor(nn.Identity(), Categorical(3)), min_q_weight=2.0)
    assert loss(batch)["loss_cql"].item() == pytest.approx(2 * math.log(4))


def test_discrete_bc_is_the_cross_entropy(batch):
    actor, batch["action"] = StochasticActor(net(3, 4), Categorical(4)), torch.randint(4, (16,))
    expected = nn.functional.cross_entropy(actor.net(batch["observation"]), batch["action"])
    assert_terms_and_gradients(BCLoss(actor), batch, loss_bc=expected)


@pytest.mark.parametrize("name", ["BCLoss", "IQLLoss", "BEARLoss"])
def test_stored_actions_on_the_bounds_give_finite_gradients(make_case, name):
    case = make_case(name)
    batch = case.batch(8)
    out, gradients = case.run(batch.set("action", 2 * batch["action"].sign()))
    assert all(value.isfinite().all() for value in (*out.values(), *gradients))


def test_a_stored_action_of_another_shape_never_broadcasts(batch):
    loss = BCLoss(Actor(net(3, 1), Bounded(-1.0, 1.0, (1,))))
    with pytest.raises(ValueError, match=r'"action" has shape \(16,\).*\(16, 1\)'):
        loss(batch.set("action", torch.zeros(16)))


def stochastic(spec=BOX, *options):
    return StochasticActor(net(3, 4), spec, *options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BCLoss(QValueActor(net(3, 3), Categorical(3))), "give BCLoss a StochasticActor"),
        (lambda: BCLoss(stochastic(), loss_function="l1"), "by its likelihood"),
        (lambda: CQLLoss(stochastic(Categorical(4)), critics()), "Use DiscreteCQLLoss"),
        (lambda: CQLLoss(stochastic(Unbounded((2,))), critics()), "finite, distinct bounds"),
        (lambda: CQLLoss(own_gaussian(), critics()), "pass action_spec"),
        (lambda: CQLLoss(stochastic(), critics(), num_random=0), "num_random must be"),
        (lambda: BEARLoss(stochastic(BOX, "normal"), critics(), vae()), "with a tanh-Normal"),
        (lambda: BEARLoss(stochastic(), critics(), vae(Bounded(0.0, 1.0, (2,)))), "their bounds"),
        (lambda: BEARLoss(stochastic(), critics(), net(3, 2)), "must be a ConditionalVAE"),
        (lambda: bear(kernel="cauchy"), "kernel must be one of"),
        (lambda: bear(alpha_init=0), "alpha_init must be positive"),
        (lambda: plas(warmup_updates=-1), "warmup_updates must be"),
        (lambda: PLASLoss(Actor(net(3, 2), BOX), critics(), vae()), r"vae.latent_spec\(\)"),
    ],
)
def test_parts_that_do_not_fit_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("most", [None, -5.0])
def test_fqe_regresses_on_the_mean_value_of_the_actors_next_action(most):
    torch.manual_seed(0)
    actor, pair = Actor(net(3, 2), BOX).requires_grad_(False), critics()
    seen, later, action, reward = (torch.randn(6, width) for width in (3, 3, 2, 1))
    ended = torch.arange(6)[:, None] < 2
    after = {"observation": later, "reward": reward, "done": ended, "terminated": ended}
    batch = TensorDict(observation=seen, action=action, next=after, batch_size=[6])

    def values(td):
        return torch.cat([critic(td.clone())["state_action_value"] for critic in pair], 1)

    next_q = values(actor(batch["next"].clone())).mean(1, keepdim=True) if most is None else most
    expected = (values(batch) - (reward + 0.9 * ~ended * next_q)).square().sum(1).mean()
    assert_close(FQELoss(actor, pair, gamma=0.9, max_value=most)(batch)["loss_qvalue"], expected)
