"""The checks in `rlkit.testing` pass sound parts, and name the fault of each broken one."""

import ast
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from rlkit import modules, objectives, returns
from rlkit.collectors import Collector
from rlkit.envs import CartPoleEnv
from rlkit.modules import MLP, Distribution, QValueActor, StochasticActor, ValueOperator
from rlkit.objectives import (
    GAE,
    ActionValues,
    Critics,
    EMAUpdate,
    HardUpdate,
    OffPolicyLoss,
    Rows,
    SoftUpdate,
    TargetUpdater,
    ValueEstimator,
    VTrace,
)
from rlkit.specs import Binary, Categorical, MultiCategorical, OneHot, Unbounded
from rlkit.testing import check_distribution, check_estimator, check_loss, check_target_updater

ACTOR = StochasticActor(MLP(4, 2, []), CartPoleEnv().action_spec)


@pytest.fixture(scope="module")
def batch():
    env = CartPoleEnv(batch_size=3)
    env.set_seed(0)
    return next(iter(Collector(env, ACTOR, frames_per_batch=24)))


class Sarsa(OffPolicyLoss):
    """A sound loss, but for its `fault`."""

    def __init__(self, fault=None):
        super().__init__()
        self.add_actor(QValueActor(MLP(4, 2, []), Categorical(2)))
        self.add_targets("actor")
        self.target_actor.requires_grad_(fault == "trained target")
        self.fault, self.scale = fault, 1.0

    def forward(self, batch):
        rows, fault = Rows(self, batch), self.fault
        later = ActionValues(self.target_actor, rows, at_next=fault != "now").scores.mean(-1)
        q, target = ActionValues(self.actor, rows).taken(), self.td_target(rows, later)
        reward = rows.read("reward", at_next=True)
        if fault in ("done", "no end", "gamma"):
            ended = rows.flag("done" if fault == "done" else "terminated") & (fault != "no end")
            target = reward + self.gamma * later * ~ended
        loss, error = self.td_loss(rows, q, target)
        if fault == "no weights":
            loss = rows.mean((q - target).square())
        if fault == "no mask":
            loss = loss + q.mean()
        if fault == "writes":
            batch["next", "reward"].mul_(2)
        if fault == "peeks" and loss > 1e9:
            loss = loss / 2
        if fault == "python state" and self.training:
            loss, self.scale = self.scale * loss, self.scale / 2
        out = self.outputs(rows, error, loss=loss.detach() if fault == "detached" else loss)
        if fault == "column":
            out["td_error"] = out["td_error"].unsqueeze(-1)
        return out.set("q", q.mean()) if fault == "attached" else out


def test_a_sound_loss_passes_and_nothing_is_changed(batch):
    loss = Sarsa()
    before = torch.get_rng_state(), [p.clone() for p in loss.parameters()], batch.clone()
    check_loss(loss, batch)
    assert torch.get_rng_state().equal(before[0])
    assert all(map(torch.equal, loss.parameters(), before[1]))
    assert (batch == before[2]).all()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("trained target", "trains a target"),
        ("done", "A time limit stops"),
        ("no end", "bootstraps after a termination"),
        ("now", "ignores the next observation"),
        ("gamma", "discount"),
        ("no weights", "priority_weight"),
        ("no mask", "Padded rows count"),
        ("writes", "changed its batch"),
        ("peeks", "cannot be compiled"),
        ("python state", "restored learner"),
        ("detached", "no gradient"),
        ("column", r"shape \(3, 8, 1\)"),
        ("attached", "not detached"),
    ],
)
def test_a_broken_loss_fails(batch, fault, message):
    with pytest.raises(AssertionError, match=message):
        check_loss(Sarsa(fault), batch, compile=fault == "peeks")


def test_a_target_must_keep_to_the_next_action_mask(batch):
    legal = torch.ones(*batch.shape, 2, dtype=torch.bool)
    masked = batch.clone().set("action_mask", legal).set(("next", "action_mask"), legal)
    actor = QValueActor(MLP(4, 2, []), Categorical(2))
    check_loss(objectives.DQNLoss(actor), masked, compile=False)
    with pytest.raises(AssertionError, match=r"ignores .*action_mask"):
        check_loss(Sarsa(), masked, compile=False)


def beta(fault=None):
    class Beta(Distribution):
        num_params = 2

        def __init__(self, a, b, low, high):
            self.unit = torch.distributions.Beta(1 + F.softplus(a), 1 + F.softplus(b))
            self.low, self.span = low, high - low

        def draw(self, random=True):
            sample = self.unit.sample if fault == "no gradient" else self.unit.rsample
            unit = sample() if random or fault == "random mode" else self.unit.mean
            action = self.low + self.span * unit
            return action + (fault == "outside"), self.log_prob(action) + (fault == "two scores")

        def log_prob(self, action):
            margin = 0 if fault == "no clamp" else 1e-6
            unit = ((action - self.low) / self.span).clamp(margin, 1 - margin)
            each = self.unit.log_prob(unit) - self.span.log() * (fault != "no scale")
            return each if fault == "no sum" else each.sum(-1)

        def entropy(self):
            return (self.unit.entropy() + self.span.log() * (fault != "entropy")).sum(-1)

    return Beta


def test_a_beta_policy_passes_and_compiles_with_ppo_and_sac():
    check_distribution(beta())


@pytest.mark.parametrize(
    ("distribution", "spec"),
    [
        ("tanh_normal", None),
        ("normal", Unbounded(2)),
        (None, Categorical(3)),
        (None, OneHot(3)),
        (None, MultiCategorical([2, 3])),
        (None, Binary(2)),
    ],
)
def test_the_built_in_distributions_pass(distribution, spec):
    check_distribution(distribution, spec, compile=False)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no sum", "not one a row"),
        ("two scores", "different log-probabilities"),
        ("random mode", "is random"),
        ("no gradient", "rsample"),
        ("no scale", "change of scale"),
        ("no clamp", "at a bound"),
        ("entropy", "entropy"),
    ],
)
def test_a_broken_distribution_fails(fault, message):
    with pytest.raises(AssertionError, match=message):
        check_distribution(beta(fault), compile=False)


@pytest.mark.parametrize(
    "kind",
    [
        GAE,
        objectives.TD0Estimator,
        objectives.TD1Estimator,
        objectives.TDLambdaEstimator,
        partial(VTrace, actor_network=ACTOR),
    ],
)
def test_the_built_in_estimators_pass(kind, batch):
    check_estimator(kind(value_network=ValueOperator(MLP(4, 1))), batch, compile=kind is GAE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda steps: {"done": steps["terminated"]}, "flattened"),
        (lambda steps: {"time_dim": -2}, "time-major"),
        (lambda steps: {"terminated": steps["terminated"] & False}, "after a termination"),
        (lambda steps: {"terminated": steps["done"]}, "flattened|time limit"),
        (lambda steps: {"reward": steps["reward"] - steps["reward"].mean()}, "another's rewards"),
    ],
)
def test_a_broken_estimator_fails(change, message, batch):
    class Broken(ValueEstimator):
        def estimate(self, **steps):
            return returns.gae(lmbda=0.9, **steps | change(steps))

    with pytest.raises(AssertionError, match=message):
        check_estimator(Broken(value_network=ValueOperator(MLP(4, 1))), batch, compile=False)


@pytest.mark.parametrize("make", [SoftUpdate, partial(HardUpdate, period=3), EMAUpdate])
def test_the_built_in_updaters_pass(make):
    check_target_updater(make, compile=make is EMAUpdate)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("backwards", "changed the trained network"),
        ("no buffers", "running_mean is no nearer"),
        ("python counter", "restored learner"),
    ],
)
def test_a_broken_updater_fails(fault, message):
    class Broken(TargetUpdater):
        count = 0

        def move(self, weights, buffers):
            self.count += 1
            for online, target in weights + ([] if fault == "no buffers" else buffers):
                if fault == "backwards":
                    online.copy_(target)
                elif self.count % 2:
                    target.copy_(online)

    with pytest.raises(AssertionError, match=message):
        check_target_updater(Broken, compile=False)


def test_critics_may_give_several_atoms_each(batch):
    stacked = ValueOperator(modules.EnsembleMLP(4, 5, [], num_members=2))
    single, rows = ValueOperator(MLP(4, 5, [])), Rows(Sarsa(), batch)
    seen = batch["observation"]
    expected = torch.cat([stacked.net(seen), single.net(seen).unsqueeze(-2)], -2)
    assert Critics([stacked, single]).score(rows, atoms=5).equal(expected)


def test_the_algorithms_import_public_names_only():
    algorithms = (
        "a2c bc bear cql crossq diffuser dqn fqe iql lagrangian offline plas ppo sac td3 tqc"
    )
    own = {f"rlkit.objectives.{name}" for name in algorithms.split()}
    public = {*objectives.__all__, *modules.__all__}
    for name in algorithms.split():
        tree = ast.parse(Path(objectives.__file__).with_name(f"{name}.py").read_bytes())
        for node in (each for each in ast.walk(tree) if isinstance(each, ast.ImportFrom)):
            if node.module.startswith("rlkit") and node.module not in (*own, "rlkit.specs"):
                assert {alias.name for alias in node.names} <= public, name
