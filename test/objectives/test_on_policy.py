"""The estimators and the policy-gradient losses."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    set_interaction_type,
)
from torch import distributions as D
from torch import nn
from torch.testing import assert_close

from rlkit import returns
from rlkit.modules import MLP, StochasticActor, ValueOperator
from rlkit.objectives import (
    GAE,
    A2CLoss,
    ClipPPOLoss,
    KLPENPPOLoss,
    ReinforceLoss,
    TD0Estimator,
    TD1Estimator,
    TDLambdaEstimator,
    VTrace,
)
from rlkit.specs import Bounded, Categorical, Composite, Unbounded


def trajectories(*shape):
    done = torch.rand(*shape, 1) < 0.25
    after = {
        "observation": torch.randn(*shape, 3),
        "reward": torch.randn(*shape, 1),
        "done": done,
        "terminated": done & (torch.rand(*shape, 1) < 0.5),
    }
    return TensorDict(observation=torch.randn(*shape, 3), next=after, batch_size=shape)


def act(actor, batch):
    with torch.no_grad(), set_interaction_type("random"):
        return actor(batch)


def nudge(*modules):
    with torch.no_grad():
        for parameter in nn.ModuleList(modules).parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))


def net(width, inputs=3):
    return MLP(inputs, width, [8])


def own_actor(mlp, distribution=D.Normal):
    return ProbabilisticTensorDictSequential(
        TensorDictModule(
            nn.Sequential(mlp, NormalParamExtractor("exp", scale_lb=0)),
            ["observation"],
            ["loc", "scale"],
        ),
        ProbabilisticTensorDictModule(
            ["loc", "scale"], ["action"], distribution_class=distribution, return_log_prob=True
        ),
    )


def gradients(out, *nets):
    total = sum(value for name, value in out.items() if name.startswith("loss"))
    return torch.autograd.grad(total, list(nn.ModuleList(nets).parameters()))


def columns(batch, critic):
    with torch.no_grad():
        return {
            "value": critic.net(batch["observation"]),
            "next_value": critic.net(batch["next", "observation"]),
            **batch["next"].select("reward", "done", "terminated"),
        }


@pytest.mark.parametrize("name", ["GAE", "TD0Estimator", "TD1Estimator", "TDLambdaEstimator"])
def test_estimators_match_torchrl(name):
    peer = pytest.importorskip("torchrl.objectives.value")
    ours = {e.__name__: e for e in (GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator)}[name]
    settings = {"gamma": 0.9, **({"lmbda": 0.8} if name in ("GAE", "TDLambdaEstimator") else {})}
    critic = TensorDictModule(net(1), ["observation"], ["state_value"])
    batch = trajectories(3, 9)
    expected = getattr(peer, name)(value_network=critic, **settings)(batch.clone())
    assert ours(value_network=critic, **settings)(batch) is batch
    for key in ("advantage", "value_target", "state_value"):
        assert_close(batch[key], expected[key])
        assert not batch[key].requires_grad


def test_vtrace_scores_the_stored_actions_under_the_current_actor():
    actor, critic = StochasticActor(net(3), Categorical(3)), ValueOperator(net(1))
    batch = act(actor, trajectories(2, 9))
    nudge(actor)
    log_pi = actor.net(batch["observation"]).log_softmax(-1).gather(-1, batch["action"][..., None])
    expected = returns.vtrace(
        **columns(batch, critic),
        log_pi=log_pi,
        log_mu=batch["action_log_prob"][..., None],
        gamma=0.9,
    )
    VTrace(gamma=0.9, value_network=critic, actor_network=actor)(batch)
    assert_close((batch["advantage"], batch["value_target"]), expected)


def test_time_is_the_named_dimension():
    gae, batch = GAE(value_network=ValueOperator(net(1))), trajectories(3, 7)
    flipped = batch.permute(1, 0).refine_names("time", None)
    assert_close(gae(flipped)["advantage"].transpose(0, 1), gae(batch)["advantage"])


def test_without_a_network_values_are_read_or_zero():
    critic, batch = ValueOperator(net(1)), trajectories(2, 6)
    expected = GAE(value_network=critic)(batch.clone())["advantage"]
    stored = critic(batch.clone())
    with pytest.raises(KeyError, match=r'"next", "state_value"'):
        GAE(value_network=None)(stored)
    critic(stored["next"])
    assert_close(GAE(value_network=None)(stored)["advantage"], expected)
    assert_close(TD0Estimator(value_network=None)(batch)["advantage"], batch["next", "reward"])


def test_a_stored_discount_replaces_gamma():
    critic, batch = ValueOperator(net(1)), trajectories(2, 6)
    expected = GAE(gamma=0.5, value_network=critic)(batch.clone())["advantage"]
    batch["next", "discount"] = torch.full((2, 6, 1), 0.5)
    assert_close(GAE(gamma=0.99, value_network=critic)(batch)["advantage"], expected)


def test_padding_neither_leaks_nor_gets_an_advantage():
    gae, batch = GAE(value_network=ValueOperator(net(1))), trajectories(2, 6)
    expected = gae(batch[:, :4].clone())["advantage"]
    batch["mask"] = (torch.arange(6) < 4).expand(2, 6)
    batch["next", "reward"][:, 4:] = torch.nan
    assert_close(gae(batch)["advantage"], torch.cat([expected, torch.zeros(2, 2, 1)], 1))


def team(n=3):
    """A batch whose every dimension has the same length, so that a wrong broadcast would pass."""
    batch, agents = trajectories(n, n), trajectories(n, n, n)
    batch["next", "agents"] = agents.pop("next")
    batch["agents"] = agents
    return batch


@pytest.mark.parametrize("own_flags", [False, True])
@pytest.mark.parametrize("name_flags", [False, True])
@pytest.mark.parametrize("own_reward", [False, True])
@pytest.mark.parametrize("own_value", [False, True])
def test_each_agent_gets_the_gae_of_its_own_trajectory(
    own_flags, name_flags, own_reward, own_value
):
    batch = team()
    if not own_flags:
        batch["next", "agents"].exclude("done", "terminated", inplace=True)
    group = ("agents",) if own_value else ()
    critic = ValueOperator(net(1), [(*group, "observation")], [(*group, "state_value")])
    gae = GAE(gamma=0.9, lmbda=0.8, value_network=critic)
    gae.set_keys(advantage=("agents", "advantage"), value_target=("agents", "value_target"))
    if own_reward:
        gae.set_keys(reward=("agents", "reward"))
    if name_flags:
        gae.set_keys(done=("agents", "done"), terminated=("agents", "terminated"))
    gae(batch)
    for i in range(3):
        own = batch["agents"][:, :, i].set("next", batch["next", "agents"][:, :, i])
        source = {"value": own_value, "next_value": own_value, "reward": own_reward}
        shared = columns(batch, critic)
        mine = columns(own.set("next", batch["next"].exclude("agents").update(own["next"])), critic)
        inputs = {k: (mine if source.get(k, own_flags) else shared)[k] for k in shared}
        assert_close(own["advantage"], returns.gae(**inputs, gamma=0.9, lmbda=0.8)[0])


def test_per_agent_values_under_root_keys_obey_the_groups_flags():
    batch, critic = team(), ValueOperator(net(1), [("agents", "observation")])
    batch["agents", "active"] = torch.rand(3, 3, 3, 1) < 0.7
    named = GAE(value_network=critic).set_keys(advantage=("agents", "advantage"))(batch.clone())
    assert_close(GAE(value_network=critic)(batch)["advantage"], named["agents", "advantage"])


@pytest.mark.parametrize("central", [False, True])
def test_mappo_equals_ppo_on_the_active_agents_rows(central):
    spec = Composite(agents=Composite(action=Categorical(4, (3,)), shape=(3,)))
    actor = StochasticActor(net(4), spec, in_keys=[("agents", "observation")])
    group = () if central else ("agents",)
    critic = ValueOperator(net(1), [(*group, "observation")], [(*group, "state_value")])
    keys = {name: ("agents", name) for name in ("reward", "advantage", "value_target")}
    batch = act(actor, team())
    active = batch["agents", "active"] = torch.rand(3, 3, 3, 1) < 0.7
    GAE(value_network=critic).set_keys(**keys)(batch)
    assert not batch["agents", "advantage"][~active].any()
    batch["agents", "action_log_prob"][~active[..., 0]] = -torch.inf
    nudge(actor, critic)
    options = {"normalize_advantage": True, "clip_value": 0.05}
    out = ClipPPOLoss(actor, critic, **options).set_keys(**keys)(batch)

    agents = batch["agents"].clone()
    agents["seen"] = agents["observation"]
    if central:
        agents["seen"] = batch["observation"][:, :, None].expand(3, 3, 3, 3)
        agents["state_value"] = batch["state_value"][:, :, None].expand(3, 3, 3, 1)
    alone = StochasticActor(actor.net, Categorical(4)), ValueOperator(critic.net, ["seen"])
    expected = ClipPPOLoss(*alone, **options)(agents[active[..., 0]])
    assert_close(dict(out), dict(expected))
    assert_close(gradients(out, actor, critic), gradients(expected, actor, critic))


def ppo_batch(actor, critic):
    batch = GAE(value_network=critic)(act(actor, trajectories(4, 8)))
    nudge(actor, critic)
    return batch


@pytest.mark.parametrize("clip_value", [None, 0.05, True])
@pytest.mark.parametrize("normalize", [False, True])
def test_ppo_matches_torchrl(clip_value, normalize):
    peer = pytest.importorskip("torchrl.objectives")
    from torchrl.modules import IndependentNormal

    actor, critic = StochasticActor(net(4), Unbounded(2)), ValueOperator(net(1))
    batch = ppo_batch(actor, critic)
    options = {
        "clip_epsilon": 0.1,
        "clip_value": clip_value,
        "normalize_advantage": normalize,
        "entropy_coeff": 0.03,
        "critic_coeff": 0.7,
        "loss_critic_type": "l2",
    }
    their_critic = TensorDictModule(critic.net, ["observation"], ["state_value"])
    theirs = peer.ClipPPOLoss(own_actor(actor.net, IndependentNormal), their_critic, **options)
    out, expected = ClipPPOLoss(actor, critic, **options)(batch), theirs(batch.clone())
    assert 0 < out["clip_fraction"] < 1
    for name in ("loss_objective", "loss_critic", "loss_entropy", "entropy", "clip_fraction"):
        assert_close(out[name], expected[name])
    assert_close(gradients(out, actor, critic), gradients(expected, actor, critic))


@pytest.mark.parametrize("kind", [A2CLoss, ReinforceLoss, KLPENPPOLoss])
@pytest.mark.parametrize("own", [False, True])
def test_the_other_policy_gradients_match_torchrl(kind, own):
    peer = pytest.importorskip("torchrl.objectives")
    from torchrl.modules import IndependentNormal

    actor, critic = StochasticActor(net(4), Unbounded(2), return_params=True), ValueOperator(net(1))
    their_actor = own_actor(actor.net, IndependentNormal)
    batch = ppo_batch(actor, critic)
    batch["loc"], batch["scale"] = batch["action_loc"], batch["action_scale"]
    their_critic = TensorDictModule(critic.net, ["observation"], ["state_value"])
    # Their forward pass would otherwise move beta under the backward pass.
    still = {"increment": 1, "decrement": 1} if kind is KLPENPPOLoss else {}
    theirs = getattr(peer, kind.__name__)(their_actor, their_critic, loss_critic_type="l2", **still)
    expected = theirs(batch.clone())
    out = kind(their_actor if own else actor, critic)(batch)
    for name, value in expected.items():
        if name.startswith("loss") or name == "kl":
            assert_close(out[name], value.mean())
    assert_close(gradients(out, actor, critic), gradients(expected, actor, critic))


@pytest.mark.parametrize("kind", [A2CLoss, ReinforceLoss])
def test_log_probs_meet_advantages_row_by_row(kind):
    log_probs = torch.tensor([[-1.0], [-2.0]])
    logits = torch.cat([log_probs, (1 - log_probs.exp()).log()], 1)
    batch = TensorDict(observation=logits, action=[0, 0], advantage=[[1.0], [3.0]], batch_size=[2])
    out = kind(StochasticActor(nn.Identity(), Categorical(2)), None, entropy_coeff=0)(batch)
    assert sum(v for k, v in out.items() if k.startswith("loss")).item() == pytest.approx(3.5)


@pytest.mark.parametrize(
    ("spec", "width"),
    [(Bounded(0.0, 3.0, (1,)), 2), (Composite(gear=Categorical(3), pedal=Unbounded(1)), 5)],
)
def test_the_sampled_divergence_agrees_with_the_exact_one(spec, width):
    exact = StochasticActor(net(width), spec, return_params=True)
    batch = act(exact, trajectories(20_000)).set("advantage", torch.zeros(20_000, 1))
    nudge(exact)
    sampled = KLPENPPOLoss(StochasticActor(exact.net, spec), None)(batch)["kl"]
    assert sampled > 0.005
    assert_close(sampled, KLPENPPOLoss(exact, None)(batch)["kl"], atol=0, rtol=0.1)


@pytest.mark.parametrize(("share", "beta"), [(0.5, 2.0), (1.0, 1.0), (2.0, 0.5)])
def test_beta_moves_only_when_asked(share, beta):
    actor, critic = StochasticActor(net(3), Categorical(3)), ValueOperator(net(1))
    batch, loss = ppo_batch(actor, critic), KLPENPPOLoss(actor, critic)
    kl = loss(batch)["kl"]
    loss.dtarg = share * kl
    loss(batch)
    assert loss.beta == 1
    assert_close(loss.update_beta(batch), kl)
    assert loss.beta == beta


def test_entropy_without_a_closed_form_is_sampled():
    def squashed(loc, scale):
        return D.TransformedDistribution(D.Normal(loc, scale), D.AffineTransform(0.0, 2.0))

    mlp = net(4)
    actor = own_actor(mlp, squashed)
    batch = act(actor, trajectories(5000)).set("advantage", torch.zeros(5000, 1))
    expected = D.Normal(0.0, 2 * batch["scale"]).entropy().sum(-1).mean()
    assert_close(A2CLoss(actor, None)(batch)["entropy"], expected, atol=0.05, rtol=0)


def test_a_recurrent_critic_values_each_next_step_with_its_own_state(make_case):
    case = make_case("ClipPPOLoss", recurrent=True)
    batch, critic = case.batch(2, 6), case.loss.critic
    batch["is_init"] = (torch.arange(6) == 0).expand(2, 6).unsqueeze(-1)
    batch["next", "observation"] = batch["observation"].roll(-1, 1)
    batch["next", "terminated"].zero_()
    TD0Estimator(gamma=1, value_network=critic)(batch)
    assert_close((batch["value_target"] - batch["next", "reward"])[:, :-1], batch["q"][:, 1:])


def test_a_users_own_modules_give_the_same_loss():
    actor, critic = StochasticActor(net(4), Unbounded(2)), ValueOperator(net(1))
    theirs = own_actor(actor.net), TensorDictModule(critic.net, ["observation"], ["v"])
    batch = ppo_batch(*theirs)
    assert batch["action_log_prob"].shape == (4, 8, 2)
    summed = batch.clone().set("action_log_prob", batch["action_log_prob"].sum(-1))
    assert_close(dict(ClipPPOLoss(*theirs)(batch)), dict(ClipPPOLoss(actor, critic)(summed)))


@pytest.mark.parametrize("mean", [0.0, 6.0, 20.0, -20.0])
def test_the_first_ratio_is_one_even_where_the_tanh_saturates(mean):
    actor = StochasticActor(net(2), Bounded(-2.0, 3.0, (2,)), log_std_init=-1.0)
    nn.init.constant_(actor.net.layers[-1].bias, mean)
    batch = act(actor, trajectories(64)).set("advantage", torch.ones(64, 1))
    out = ClipPPOLoss(actor, None, clip_epsilon=1e-3)(batch)
    assert out["clip_fraction"] == 0
    assert out["loss_objective"].item() == pytest.approx(-1, abs=1e-4)


def test_an_absurd_ratio_gives_finite_gradients():
    actor = StochasticActor(net(2), Categorical(2))
    batch = act(actor, trajectories(4)).set("advantage", torch.ones(4, 1))
    out = ClipPPOLoss(actor, None)(batch.set("action_log_prob", torch.full((4,), -1e3)))
    assert out["loss_objective"].item() == pytest.approx(-1.2)
    assert all(g.isfinite().all() for g in gradients(out, actor))


def test_one_row_is_not_normalised_away():
    actor = StochasticActor(net(2), Categorical(2))
    batch = act(actor, trajectories(2)).set("advantage", torch.full((2, 1), 3.0))
    loss = ClipPPOLoss(actor, None, normalize_advantage=True)
    for one in batch[:1], batch.clone().set("mask", torch.tensor([True, False])):
        assert loss(one)["loss_objective"].item() == pytest.approx(-3)
    assert loss(batch.set("mask", torch.zeros(2, dtype=torch.bool)))["loss_objective"] == 0


@pytest.mark.slow
def test_assigning_a_coefficient_needs_no_second_compilation():
    actor, critic = StochasticActor(net(3), Categorical(3)), ValueOperator(net(1))
    batch, loss = ppo_batch(actor, critic), ClipPPOLoss(actor, critic)
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    compiled(batch)
    with torch.compiler.set_stance("fail_on_recompile"):
        for epsilon in (0.1, 0.01):
            loss.clip_epsilon = epsilon
            loss.advance()
            expected = ClipPPOLoss(actor, critic, clip_epsilon=epsilon)(batch)
            assert_close(dict(compiled(batch)), dict(expected))


@pytest.mark.parametrize(
    ("key", "value", "error", "message"),
    [
        ("advantage", None, KeyError, "advantage.*GAE.*observation"),
        ("action_log_prob", None, KeyError, "action_log_prob.*observation"),
        ("advantage", torch.zeros(4, 8), ValueError, r'"advantage" has shape \(4, 8\)'),
        ("value_target", torch.zeros(4, 8, 2), ValueError, "value_target"),
        ("action_log_prob", torch.zeros(4, 8, 1), ValueError, "action_log_prob"),
        ("action", torch.zeros(4, 8, 1), ValueError, r"action has shape \(4, 8, 1\)"),
    ],
)
def test_a_bad_batch_is_named(key, value, error, message):
    actor, critic = StochasticActor(net(3), Categorical(3)), ValueOperator(net(1))
    batch = ppo_batch(actor, critic)
    with pytest.raises(error, match=message):
        ClipPPOLoss(actor, critic)(batch.exclude(key) if value is None else batch.set(key, value))


def test_bad_arguments_are_named():
    actor, critic = StochasticActor(net(3), Categorical(3)), ValueOperator(net(1))
    with pytest.raises(TypeError, match="must be stochastic"):
        ClipPPOLoss(critic, critic)
    with pytest.raises(TypeError, match="ValueOperator"):
        ClipPPOLoss(actor, net(1))
    with pytest.raises(ValueError, match="lazy"):
        ClipPPOLoss(actor, ValueOperator(nn.LazyLinear(1)))
    with pytest.raises(ValueError, match="smooth_l1"):
        ClipPPOLoss(actor, critic, loss_critic_type="mse")
    with pytest.raises(ValueError, match="clip_epsilon must be"):
        ClipPPOLoss(actor, critic).clip_epsilon = -0.1
    with pytest.raises(ValueError, match="gamma must be"):
        GAE(gamma=99, value_network=critic)
    with pytest.raises(ValueError, match="Did you mean advantage"):
        GAE(value_network=critic).set_keys(advantages="a")
    with pytest.raises(KeyError, match="not among the outputs"):
        GAE(value_network=critic).set_keys(value="v")(trajectories(4))
    with pytest.raises(ValueError, match="batch size is empty"):
        GAE(value_network=critic)(trajectories(4)[0])
    with pytest.raises(TypeError, match=r"done.*boolean"):
        GAE(value_network=critic)(trajectories(4).set(("next", "done"), torch.zeros(4, 1)))
