"""The off-policy losses against TorchRL or a written-out formula."""

import copy
import math

import pytest
import torch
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
    Actor,
    QValueActor,
    StochasticActor,
    TanhNormal,
    ValueOperator,
)
from rlkit.objectives import (
    BCLoss,
    CQLLoss,
    DDPGLoss,
    DiscreteCQLLoss,
    DiscreteSACLoss,
    DistributionalDQNLoss,
    DQNLoss,
    IQLLoss,
    QRDQNLoss,
    REDQLoss,
    SACLoss,
    TD3BCLoss,
    TD3Loss,
)
from rlkit.specs import Bounded

from .off_policy_parts import BOTH, BOX, CHOICE, critics, net, nudge, total, trained, transitions


def fill(params, nets):
    """Copy the weights of `nets` into a TensorDict of TorchRL's, which stacks its ensembles."""
    with torch.no_grad():
        rows = zip(*(module.parameters() for module in nets), strict=True)
        for theirs, ours in zip(params.values(True, True), rows, strict=True):
            theirs.copy_(torch.stack(ours).reshape(theirs.shape))


def compare(ours, theirs, batch, adapt=lambda out: out, **pairs):
    """Give both the same weights and noise, and compare terms, theirs adapted, and gradients."""
    nudge(ours)
    for their_name, our_name in pairs.items():
        for prefix in ("", "target_"):
            if (module := getattr(ours, prefix + our_name, None)) is not None:
                nets = module if isinstance(module, nn.ModuleList) else [module]
                fill(getattr(theirs, f"{prefix}{their_name}_params"), nets)
    results = []
    for loss in ours, theirs:
        torch.manual_seed(1)
        out = loss(batch.clone())
        results.append(out if loss is ours else adapt(out))
        total(results[-1]).backward()
    assert_close(*({k: v for k, v in out.items() if k.startswith("loss")} for out in results))
    for their_name, our_name in pairs.items():
        module = getattr(ours, our_name)
        nets = module if isinstance(module, nn.ModuleList) else [module]
        rows = zip(*(each.parameters() for each in nets), strict=True)
        their_params = getattr(theirs, f"{their_name}_params").values(True, True)
        for their_param, row in zip(their_params, rows, strict=True):
            stacked = torch.stack([p.grad for p in row]).reshape(their_param.shape)
            assert_close(stacked, their_param.grad, atol=1e-5, rtol=1e-4)


@pytest.fixture
def peer():
    return pytest.importorskip("torchrl.objectives")


@pytest.fixture
def fixed_noise(monkeypatch):
    """The same noise for every Gaussian draw, since the libraries draw in different orders."""
    noise = torch.randn(16, 2)
    real = torch.randn

    def randn(*shape, **options):
        return noise if shape == ((16, 2),) else real(*shape, **options)

    monkeypatch.setattr(torch, "randn", randn)
    monkeypatch.setattr(D.Normal, "rsample", lambda self, _=(): self.loc + self.scale * noise)
    return noise


def ready(loss, peer):
    loss.make_value_estimator(gamma=0.99)
    peer.SoftUpdate(loss, tau=0.1)
    return loss


def their_critic():
    return TensorDictModule(net(5, 1), BOTH, ["state_action_value"])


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


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("function", ["l2", "l1", "smooth_l1"])
def test_dqn_matches_torchrl(peer, double, function):
    from torchrl.modules import QValueActor as TheirActor

    options = {"double_dqn": double, "loss_function": function}
    theirs = peer.DQNLoss(
        TheirActor(net(3, 3), in_keys=["observation"], action_space="categorical"),
        action_space="categorical",
        **options,
    )
    ours = DQNLoss(QValueActor(net(3, 3), CHOICE), **options)
    compare(ours, ready(theirs, peer), transitions(CHOICE), value_network="value_network")


def test_ddpg_matches_torchrl(peer):
    theirs = ready(peer.DDPGLoss(own_actor(), their_critic(), delay_actor=True), peer)
    ours = DDPGLoss(Actor(net(3, 2), BOX), *critics(1))
    compare(ours, theirs, transitions(BOX), actor_network="actor", value_network="critics")


def test_td3_matches_torchrl(peer):
    # Their noise is absolute, and ours is relative to half the range.
    theirs = peer.TD3Loss(
        own_actor(),
        their_critic(),
        bounds=(-2, 2),
        policy_noise=1.4,
        noise_clip=1.8,
        loss_function="l2",
    )
    ours = TD3Loss(Actor(net(3, 2), BOX), critics(), policy_noise=0.7, noise_clip=0.9)
    compare(
        ours, ready(theirs, peer), transitions(BOX), actor_network="actor", qvalue_network="critics"
    )


@pytest.mark.usefixtures("fixed_noise")
def test_sac_matches_torchrl(peer):
    from torchrl.modules import TanhNormal as TheirTanhNormal

    options = {"alpha_init": 0.3, "target_entropy": -1.5, "loss_function": "l2"}
    actor = own_gaussian(net(3, 4), TheirTanhNormal, low=-2.0, high=2.0)
    theirs = ready(peer.SACLoss(actor, their_critic(), **options), peer)
    ours = SACLoss(StochasticActor(net(3, 4), BOX), critics(), **options)
    compare(ours, theirs, transitions(BOX), actor_network="actor", qvalue_network="critics")
    assert_close(ours.log_alpha.grad, theirs.log_alpha.grad)


def own_categorical(mlp):
    return ProbabilisticTensorDictSequential(
        TensorDictModule(mlp, ["observation"], ["logits"]),
        ProbabilisticTensorDictModule(["logits"], ["action"], distribution_class=D.Categorical),
    )


@pytest.mark.parametrize("own", [False, True])
def test_discrete_sac_matches_torchrl(peer, own):
    theirs = peer.DiscreteSACLoss(
        own_categorical(net(3, 3)),
        TensorDictModule(net(3, 3), ["observation"], ["action_value"]),
        action_space="categorical",
        num_actions=3,
        alpha_init=0.3,
        loss_function="l2",
    )
    actor = own_categorical(net(3, 3)) if own else StochasticActor(net(3, 3), CHOICE)
    tables = [QValueActor(net(3, 3), CHOICE), ValueOperator(net(3, 3))]
    ours, batch = DiscreteSACLoss(actor, tables, alpha_init=0.3), transitions(CHOICE)
    compare(ours, ready(theirs, peer), batch, actor_network="actor", qvalue_network="critics")


@pytest.mark.filterwarnings("ignore:The name target_actor")
@pytest.mark.parametrize("function", [None, "l1", "smooth_l1"])
def test_deterministic_bc_matches_torchrl(peer, function):
    theirs = peer.BCLoss(own_actor(), loss_function=function)
    ours = BCLoss(Actor(net(3, 2), BOX), loss_function=function)
    compare(ours, theirs, transitions(BOX).exclude("next"), actor_network="actor")


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.filterwarnings("ignore:The name target_actor")
def test_stochastic_bc_matches_torchrl(peer, own):
    from torchrl.modules import TanhNormal as TheirTanhNormal

    theirs = peer.BCLoss(own_gaussian(net(3, 4), TheirTanhNormal, low=-2.0, high=2.0))
    actor = own_gaussian(net(3, 4), TanhNormal, low=-2.0, high=2.0)
    ours = BCLoss(actor if own else StochasticActor(net(3, 4), BOX))
    compare(ours, theirs, transitions(BOX), actor_network="actor")


def test_td3bc_matches_torchrl(peer):
    noise = {"policy_noise": 1.4, "noise_clip": 1.8, "loss_function": "l2"}
    theirs = peer.TD3BCLoss(own_actor(), their_critic(), bounds=(-2, 2), alpha=1.5, **noise)
    ours = TD3BCLoss(Actor(net(3, 2), BOX), critics(), policy_noise=0.7, noise_clip=0.9, alpha=1.5)
    compare(
        ours, ready(theirs, peer), transitions(BOX), actor_network="actor", qvalue_network="critics"
    )


@pytest.mark.parametrize("temperature", [3.0, 30.0])  # The second reaches the largest weight.
def test_iql_matches_torchrl(peer, temperature):
    from torchrl.modules import IndependentNormal

    options = {"expectile": 0.8, "temperature": temperature, "loss_function": "l2"}
    value = TensorDictModule(net(3, 1), ["observation"], ["state_value"])
    actor = own_gaussian(net(3, 4), IndependentNormal)
    theirs = ready(peer.IQLLoss(actor, their_critic(), value, **options), peer)
    actor = StochasticActor(net(3, 4), BOX, "normal", log_std_range=(-20, 20))
    ours = IQLLoss(actor, critics(), ValueOperator(net(3, 1)), **options)
    names = {"actor_network": "actor", "qvalue_network": "critics"}
    compare(ours, theirs, transitions(BOX), value_network="value_network", **names)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"with_lagrange": True, "lagrange_thresh": 2.0, "min_q_weight": 3.0},
        {"deterministic_backup": False, "temperature": 0.5},
    ],
)
def test_cql_matches_torchrl(peer, options, monkeypatch):
    from torchrl.modules import TanhNormal as TheirTanhNormal

    # They assume the bounds [-1, 1], and list each state's samples in a row.
    box, options = Bounded(-1.0, 1.0, (2,)), {"alpha_init": 0.3, "num_random": 4, **options}
    options |= {"target_entropy": -1.5, "loss_function": "l2"}
    actor = own_gaussian(net(3, 4), TheirTanhNormal)
    theirs = ready(peer.CQLLoss(actor, their_critic(), **options), peer)
    ours, batch = CQLLoss(StochasticActor(net(3, 4), box), critics(), **options), transitions(box)
    # They draw proposals at a terminal observation too, where rlkit draws at the one before.
    ended = batch["next", "terminated"][:, 0]
    batch["next", "observation"][ended] = batch["observation"][ended]
    one, many, unit, real = (
        torch.randn(16, 2),
        torch.randn(4, 16, 2),
        torch.rand(4, 16, 2),
        torch.randn,
    )
    noise = {(16, 2): one, (4, 16, 2): many, (64, 2): many.transpose(0, 1).flatten(0, 1)}
    monkeypatch.setattr(torch, "randn", lambda s, **k: noise[s] if s in noise else real(s, **k))
    monkeypatch.setattr(D.Normal, "rsample", lambda d, _=(): d.loc + d.scale * noise[d.loc.shape])
    monkeypatch.setattr(torch, "rand", lambda *_, **__: unit)
    uniform = 2 * unit.transpose(0, 1).flatten(0, 1) - 1
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda *_: uniform)

    names = {"actor_network": "actor", "qvalue_network": "critics"}
    compare(ours, theirs, batch, lambda out: out.exclude("loss_actor_bc"), **names)
    for name in ("log_alpha", "log_alpha_prime")[: 1 + ours.with_lagrange]:
        assert_close(getattr(ours, name).grad, getattr(theirs, name).grad)


def test_discrete_cql_matches_torchrl(peer):
    from torchrl.modules import QValueActor as TheirActor

    actor = TheirActor(net(3, 3), in_keys=["observation"], action_space="categorical")
    theirs = ready(peer.DiscreteCQLLoss(actor, action_space="categorical"), peer)
    ours = DiscreteCQLLoss(QValueActor(net(3, 3), CHOICE), double_dqn=False)
    ours.target_value_network = ours.value_network  # Theirs bootstraps from the online weights.

    def unhalved(out):
        return out.set("loss_qvalue", 2 * out["loss_qvalue"])

    compare(ours, theirs, transitions(CHOICE), unhalved, value_network="value_network")


def test_redq_equals_its_formula(fixed_noise):
    actor, batch = StochasticActor(net(3, 4), BOX), transitions(BOX)
    loss = REDQLoss(actor, critics(4), alpha_init=0.3)
    nudge(loss)

    def act(observation):
        loc, log_std = actor.net(observation).chunk(2, -1)
        u = loc + log_std.exp() * fixed_noise
        log_prob = D.Normal(loc, log_std.exp()).log_prob(u) - (2 / u.cosh() ** 2).log()
        return 2 * u.tanh(), log_prob.sum(-1)

    def q(nets, observation, action):
        return torch.cat([critic.net(observation, action) for critic in nets], -1)

    after = batch["next"]
    action, log_prob = act(after["observation"])
    soft = (q(loss.target_critics, after["observation"], action) - 0.3 * log_prob[:, None]).detach()
    values, candidates = q(loss.critics, batch["observation"], batch["action"]), []
    for pair in torch.combinations(torch.arange(4)):
        target = after["reward"] + 0.99 * ~after["terminated"] * soft[:, pair].amin(1, True)
        candidates.append((values - target).square().mean(0).sum())
    action, log_prob = act(batch["observation"])
    frozen = copy.deepcopy(loss.critics)
    loss_actor = (0.3 * log_prob - q(frozen, batch["observation"], action).mean(1)).mean()
    loss_alpha = -loss.log_alpha * (log_prob.detach().mean() - 2 + 2 * math.log(2))

    drawn = set()
    for _ in range(40):
        out = loss(batch)
        drawn.add(pair := int((torch.stack(candidates) - out["loss_qvalue"]).abs().argmin()))
        assert_close(out["loss_qvalue"], candidates[pair])
    assert len(drawn) == 6
    expected = candidates[pair] + loss_actor + loss_alpha
    assert_close(total(out), expected)
    assert_close(*(torch.autograd.grad(x, trained(loss)) for x in (total(out), expected)))


@pytest.mark.parametrize("double", [False, True])
def test_c51_equals_its_formula(double):
    support, batch = torch.linspace(-2, 2, 5), transitions(CHOICE)
    batch["next", "reward"][:6, 0] = torch.tensor([0.0, 1.0, 2.0, -2.0, 9.0, -9.0])  # on the grid
    actor = QValueActor(net(3, 15), CHOICE, support=support)
    loss = DistributionalDQNLoss(actor, gamma=0.5, double_dqn=double)
    nudge(loss)
    entropies, divergences = [], []
    for row in batch:
        after = row["next"]
        probs = loss.target_value_network.net(after["observation"]).view(3, 5).softmax(-1)
        judge = actor.net(after["observation"]).view(3, 5).softmax(-1) if double else probs
        atoms = (after["reward"] + 0.5 * ~after["terminated"] * support).clamp(-2, 2)
        # Equation 7 of the paper
        target = (1 - (atoms - support[:, None]).abs()).clamp(0, 1) @ probs[
            (judge @ support).argmax()
        ]
        assert target.sum().item() == pytest.approx(1)
        log_probs = actor.net(row["observation"]).view(3, 5).log_softmax(-1)[row["action"]]
        entropies.append(-target @ log_probs)
        divergences.append(nn.functional.kl_div(log_probs, target, reduction="sum"))
    out, expected = loss(batch), torch.stack(entropies).mean()
    assert_close((out["loss"], out["td_error"]), (expected, torch.stack(divergences)))
    assert_close(*(torch.autograd.grad(x, trained(loss)) for x in (out["loss"], expected)))


def test_qr_dqn_equals_its_formula():
    actor, batch = QValueActor(net(3, 12), CHOICE, num_quantiles=4), transitions(CHOICE)
    loss, expected = QRDQNLoss(actor, gamma=0.9), 0
    nudge(loss)
    for row in batch:
        after = row["next"]
        table = loss.target_value_network.net(after["observation"]).view(3, 4)
        targets = after["reward"] + 0.9 * ~after["terminated"] * table[table.mean(1).argmax()]
        for i, quantile in enumerate(actor.net(row["observation"]).view(3, 4)[row["action"]]):
            for u in targets - quantile:
                huber = u**2 / 2 if abs(u) < 1 else abs(u) - 0.5
                expected = expected + abs((2 * i + 1) / 8 - float(u < 0)) * huber / (4 * 16)
    out = loss(batch)["loss"]
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(x, trained(loss)) for x in (out, expected)))
