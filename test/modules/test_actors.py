import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential, set_interaction_type
from torch import distributions as D
from torch import nn
from torch.testing import assert_close

from rlkit.graphs import Compiled
from rlkit.modules import (
    MLP,
    Actor,
    EGreedyModule,
    Normal,
    QValueActor,
    StochasticActor,
    ValueOperator,
)
from rlkit.specs import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    OneHot,
    Unbounded,
)

BOX = Bounded(-2.0, 3.0, (2,))


def seen(*batch, width=3):
    return TensorDict(observation=torch.randn(*batch, width), batch_size=batch)


def sample(actor, td):
    with set_interaction_type("random"):
        return actor(td)


def test_mlp_is_its_layers_on_the_concatenated_inputs():
    net = MLP(4, 2, [5], activation=nn.Tanh)
    w1, b1, w2, b2 = net.parameters()
    x, y = torch.randn(6, 3), torch.randn(6, 1)
    assert_close(net(x, y.double()), (torch.cat([x, y], 1) @ w1.T + b1).tanh() @ w2.T + b2)


def test_mlp_options():
    w1, b1, w2, _ = MLP(4, 2, [8], orthogonal_gain=0.01).parameters()
    assert_close(w1.T @ w1, 2 * torch.eye(4))
    assert_close(w2 @ w2.T * 1e4, torch.eye(2))
    assert not b1.any()
    out = MLP(4, 8, [], layer_norm=True, activate_last=True, activation=nn.Identity)(torch.randn(4))
    assert out.std(correction=0).item() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("spec", "width"),
    [
        (BOX, 4),
        (Bounded(0.0, 1.0, ()), 2),
        (Bounded(-1.0, 1.0, (2, 3)), 12),
        (Unbounded(2), 4),
        (Categorical(3), 3),
        (Categorical(3, (2,), torch.int32), 6),
        (OneHot(3), 3),
        (MultiCategorical([2, 4]), 6),
        (MultiCategorical([[2, 4], [3, 1]]), 10),
        (Binary(3), 3),
    ],
)
@pytest.mark.parametrize("batch", [(), (5,), (4, 2)])
def test_every_spec_gets_valid_actions_that_score_as_drawn(spec, width, batch):
    actor = StochasticActor(MLP(3, width), spec)
    for td in sample(actor, seen(*batch)), actor(seen(*batch)):
        assert spec.is_in(td["action"])
        assert td["action"].shape == (*batch, *spec.shape)
        assert td["action_log_prob"].shape == batch
        assert set(td.keys()) == {"observation", *actor.out_keys}
        assert_close(actor.score(actor.get_dist(td), td), td["action_log_prob"])
        assert actor.get_dist(td).entropy().shape == batch


def test_only_the_random_interaction_type_samples():
    actor, td = StochasticActor(nn.Identity(), Unbounded(1)), seen(4, width=2)
    for mode in (None, "mode", "mean", "deterministic"):
        with set_interaction_type(mode):
            assert_close(actor(td)["action"], td["observation"][:, :1])
    assert (sample(actor, td)["action"] != td["observation"][:, :1]).all()


@pytest.mark.parametrize("distribution", ["normal", Normal, D.Normal])
def test_learned_log_std_ignores_the_state(distribution):
    actor = StochasticActor(nn.Identity(), BOX, distribution, log_std_init=-0.5)
    td = sample(actor, seen(6, width=2))
    expected = D.Normal(td["observation"], math.exp(-0.5)).log_prob(td["action"]).sum(-1)
    assert_close(td["action_log_prob"], expected)
    assert [p.shape for p in actor.parameters()] == [(2,)]


def test_log_std_is_limited():
    actor = StochasticActor(nn.Identity(), Unbounded(1), log_std_range=(-5, 2))
    td = TensorDict(observation=torch.tensor([[0.0, 99.0], [0.0, -99.0]]), batch_size=[2])
    assert_close(actor.get_dist(td).scale.log().flatten(), torch.tensor([2.0, -5.0]))


def test_multi_categorical_and_binary_match_torch():
    td = sample(StochasticActor(nn.Identity(), MultiCategorical([2, 3])), seen(9, width=5))
    parts = zip(td["observation"].split([2, 3], -1), td["action"].T, strict=True)
    assert_close(td["action_log_prob"], sum(D.Categorical(logits=x).log_prob(a) for x, a in parts))
    td = sample(StochasticActor(nn.Identity(), Binary(3)), seen(9))
    expected = D.Bernoulli(logits=td["observation"]).log_prob(td["action"].float()).sum(-1)
    assert_close(td["action_log_prob"], expected)


def test_mixed_actions_share_one_log_prob_and_honour_the_mask():
    spec = Composite(gear=MultiCategorical([2, 2]), pedal=Unbounded(1), horn=Categorical(2))
    actor, td = StochasticActor(nn.Identity(), spec), seen(50, width=8)
    td["action_mask"] = torch.tensor([0, 1, 1, 0, 0, 1]).bool().expand(50, 6)
    td = sample(actor, td)
    assert (td["gear"] == torch.tensor([1, 0])).all()
    assert (td["horn"] == 1).all()
    pedal = D.Normal(td["observation"][:, 4], td["observation"][:, 5].clamp_max(2).exp())
    assert_close(td["action_log_prob"], pedal.log_prob(td["pedal"][:, 0]))
    dist = actor.get_dist(td)
    assert_close(dist.entropy(), pedal.entropy())
    assert_close(dist.log_prob(td), td["action_log_prob"])
    action, log_prob = dist.draw()
    assert_close(dist.log_prob(action), log_prob)
    assert_close(dist.kl(dist), torch.zeros(50))


@pytest.mark.parametrize("kind", [StochasticActor, QValueActor])
def test_gymnasiums_integer_masks_are_honoured_and_float_ones_refused(kind):
    spec, mask = Categorical(3), torch.tensor([0, 1, 0], dtype=torch.int8).expand(50, 3)
    policy = TensorDictSequential(kind(nn.Identity(), spec), EGreedyModule(spec, eps_init=0.5))
    assert (sample(policy, seen(50).set("action_mask", mask))["action"] == 1).all()
    with pytest.raises(ValueError, match=r"action_mask.*float32"):
        policy(seen(50).set("action_mask", mask.log()))


def test_a_named_mask_is_required_and_checked():
    actor = StochasticActor(MLP(3, 2), Categorical(2), action_mask_key="legal")
    assert actor.in_keys == ["observation", "legal"]
    with pytest.raises(KeyError, match="legal"):
        actor(seen(4))
    with pytest.raises(ValueError, match=r"legal.*\(4, 2\)"):
        actor(seen(4).set("legal", torch.ones(4, 1, dtype=torch.bool)))


@pytest.mark.parametrize(
    ("leaf", "width"), [(Bounded(-1.0, 1.0, (4, 2)), 4), (Categorical(5, (4,)), 5)]
)
def test_a_group_gets_one_log_prob_per_agent(leaf, width):
    spec = Composite(agents=Composite(action=leaf, shape=(4,)), other=Categorical(2))
    key = ("agents", "observation")
    actor = StochasticActor(MLP(3, width), spec, in_keys=[key], action_key="agents")
    td = sample(actor, TensorDict(agents=seen(4, 4), batch_size=[4]))
    assert td["agents", "action_log_prob"].shape == (4, 4)
    assert leaf.is_in(td["agents", "action"])
    with pytest.raises(ValueError, match="different groups"):
        StochasticActor(MLP(3, width), spec)


def test_actor_squashes_into_finite_bounds_and_clips_to_others():
    td = seen(6, width=2)
    x = td["observation"]
    assert_close(Actor(nn.Identity(), BOX)(td)["action"], 0.5 + 2.5 * x.tanh())
    assert_close(Actor(nn.Identity(), Unbounded((2, 1)))(td)["action"], x.unsqueeze(-1))
    assert_close(Actor(nn.Identity(), Bounded(0.0, math.inf, (2,)))(td)["action"], x.relu())


def test_modules_chain_in_a_sequential():
    chain = TensorDictSequential(
        TensorDictModule(MLP(3, 4), ["observation"], ["hidden"]),
        Actor(MLP(4, 2), BOX, in_keys=["hidden"]),
        ValueOperator(MLP(6, 1), in_keys=["hidden", "action"]),
    )
    assert chain.in_keys == ["observation"]
    assert chain.out_keys == ["hidden", "action", "state_action_value"]
    td = chain(seen(5))
    assert_close(td["state_action_value"], chain[2].net(td["hidden"], td["action"]))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: StochasticActor(MLP(3, 2), BOX), ValueError, r"\(4,\): 2 means, then 2 log-stds"),
        (lambda: StochasticActor(MLP(3, 2), Categorical(3)), ValueError, "3 logits"),
        (lambda: Actor(MLP(3, 1), BOX), ValueError, r"returned shape \(5, 1\)"),
        (lambda: Actor(MLP(4, 2), BOX), ValueError, "takes 4 features"),
        (lambda: Actor(MLP(3, 2), BOX, in_keys=["pixels"]), KeyError, "pixels.*observation"),
        (lambda: Actor(MLP(3, 2), Categorical(2)), TypeError, "continuous"),
        (lambda: Actor(MLP(3, 2), Composite(a=BOX, b=BOX)), ValueError, "action_key"),
        (lambda: Actor(MLP(3, 2), Composite(a=BOX), action_key="b"), KeyError, "No action"),
        (lambda: Actor(MLP(3, 2), 2), TypeError, "action spec"),
        (lambda: Actor(nn.GRU(3, 2), BOX), TypeError, "one tensor"),
        (lambda: Actor(ValueOperator(MLP(3, 1)), BOX), TypeError, "TensorDictSequential"),
        (lambda: StochasticActor(MLP(3, 2), BOX, "beta"), ValueError, "tanh_normal"),
        (lambda: StochasticActor(MLP(3, 2), BOX, "categorical"), TypeError, "does not suit"),
        (lambda: StochasticActor(MLP(3, 2), Unbounded(1), "tanh_normal"), TypeError, "finite"),
        (lambda: StochasticActor(MLP(3, 2), Bounded(1.0, 1.0, (1,))), ValueError, "low equals"),
        (lambda: StochasticActor(MLP(3, 2), Unbounded(1, torch.int64)), TypeError, "whole numbers"),
        (lambda: StochasticActor(MLP(3, 4), BOX, action_mask_key="m"), TypeError, "categorical"),
        (lambda: ValueOperator(MLP(3, 1), out_keys=["a", "b"]), ValueError, "one key"),
        (lambda: MLP(3, 1, 64), TypeError, r"\[64\]"),
        (lambda: MLP(3, 0), ValueError, "at least one unit"),
        (lambda: MLP(4, 1)(torch.zeros(5, 3), torch.zeros(5)), ValueError, "concatenated"),
    ],
)
def test_bad_input_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build()(seen(5))


@pytest.mark.parametrize("kind", [StochasticActor, QValueActor])
def test_a_discrete_actor_with_a_nan_weight_raises_eagerly_and_compiled(kind):
    actor = kind(MLP(3, 4, []), Categorical(4))
    compiled = Compiled(actor, compile="strict")
    sample(compiled, seen(5))
    actor.net.layers[0].bias.data[2] = math.nan
    with pytest.raises(ValueError, match="weights or inputs are not finite"):
        actor(seen(5))
    with pytest.raises((IndexError, ValueError)):
        sample(compiled, seen(5))


class Shifted(Normal):
    num_params = 1

    def __init__(self, loc, low, high):
        super().__init__(low + loc, high - low)


def test_a_distribution_of_your_own_gets_its_share_of_the_output_and_the_bounds():
    actor = StochasticActor(nn.Identity(), Composite(gear=Categorical(3), pedal=BOX), Shifted)
    td = actor(seen(4, width=actor.num_outputs))
    assert_close(td["pedal"], td["observation"][:, 3:] - 2)
    with pytest.raises(TypeError, match="vector"):
        StochasticActor(nn.Identity(), Bounded(0.0, 1.0, (2, 2)), Shifted)
    with pytest.raises(TypeError, match="log_std_init"):
        StochasticActor(nn.Identity(), BOX, Shifted, log_std_init=0.0)
    with pytest.raises(ValueError, match="num_params"):
        StochasticActor(nn.Identity(), BOX, D.Beta)
