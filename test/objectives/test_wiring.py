"""Targets, frozen networks and wrapped losses: all learn as meant, or are refused."""

import copy

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from rlkit.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer
from rlkit.modules import MLP, StochasticActor, ValueOperator
from rlkit.objectives import ClipPPOLoss, HardUpdate, LossModule, Rows, SACLoss, SoftUpdate
from rlkit.specs import Bounded
from rlkit.training import Learner


def learner_of(loss, **options):
    return Learner(loss, torch.optim.Adam(loss.parameters(), 0.01), **options)


def train(learner, batch, updates=4, after=lambda: None):
    torch.manual_seed(3)
    for _ in range(updates):
        learner.step(batch)
        after()


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("compile", [False, "strict"])
def test_an_updater_that_was_not_passed_steps_once_per_update(make_case, by_hand, compile):
    passed, forgotten = make_case("DQNLoss").loss, (case := make_case("DQNLoss")).loss
    batch, updater = case.batch(8), SoftUpdate(forgotten, tau=0.3)
    train(learner_of(passed, target_updater=SoftUpdate(passed, tau=0.3)), batch)
    train(learner_of(forgotten, compile=compile), batch, after=updater.step if by_hand else dict)
    assert_close(forgotten.state_dict(), passed.state_dict(), atol=1e-4, rtol=1e-4)


def test_an_updater_that_was_not_passed_is_saved_and_an_older_state_loads(make_case):
    case, other = make_case("DQNLoss"), make_case("DQNLoss").loss
    HardUpdate(case.loss, period=3)
    updater, first, second = HardUpdate(other, period=3), learner_of(case.loss), learner_of(other)
    train(first, case.batch(8), 2)
    second.load_state_dict(first.state_dict())
    second.load_state_dict(first.state_dict() | {"target_updater": {}})
    assert (second.target_updater, updater.steps) == (updater, 2)


@pytest.mark.parametrize("way", ["none", "built", "stepped", "own code", "declared"])
def test_targets_that_never_move_are_an_error(make_case, way):
    loss = make_case("DQNLoss").loss
    if way in ("built", "stepped"):
        updater = HardUpdate(loss, period=1000)
    loss.check_targets = way != "declared"
    for _ in range(99):
        if way == "stepped":
            updater.step()
        if way == "own code":
            next(loss.target_value_network.parameters()).data.add_(0.01)
        loss.advance()
    if way in ("none", "built"):
        with pytest.raises(RuntimeError, match=r"not moved in 100 updates.*target_updater="):
            loss.advance()
    else:
        loss.advance()
    assert loss.updates == 100


def test_a_native_loop_reports_targets_that_never_move(make_case):
    case = make_case("DQNLoss")
    with pytest.raises(RuntimeError, match="not moved"):
        learner_of(case.loss, compile="strict").steps(case.batch(120, 2))


def test_an_updater_of_other_networks_is_refused(make_case):
    loss, other = make_case("DQNLoss").loss, make_case("DQNLoss").loss
    with pytest.raises(ValueError, match="does not move all targets"):
        learner_of(loss, target_updater=SoftUpdate(other))
    nn.utils.parametrizations.weight_norm(loss.value_network.net.layers[0])
    with pytest.raises(ValueError, match="before building the loss"):
        SoftUpdate(loss)


@pytest.mark.parametrize("compile", [False, "strict"])
def test_a_network_that_is_replaced_later_is_noticed(make_case, compile):
    case = make_case("A2CLoss")
    learner = learner_of(case.loss, compile=compile)
    learner.step(case.batch(2))
    case.loss.critic = copy.deepcopy(case.loss.critic)
    with pytest.raises(ValueError, match=r"does not hold critic\."):
        learner.steps(case.batch(100, 2))


def test_a_frozen_network_is_refused_and_freezing_on_purpose_works(make_case):
    def parts():
        actor = StochasticActor(MLP(3, 4, [8]), Bounded(-2.0, 2.0, (2,)))
        return actor, ValueOperator(MLP(5, 1, [8]), ["observation", "action"])

    for kind in SACLoss, ClipPPOLoss:
        for place, role in enumerate(["actor", "critic"]):
            networks = parts()
            networks[place].requires_grad_(False)
            with pytest.raises(ValueError, match=rf"the {role} is frozen.*requires_grad_\(True\)"):
                kind(*networks)
    actor, critic = parts()
    critic.net.layers[0].requires_grad_(False)
    loss = SACLoss(actor, critic)
    actor.requires_grad_(False)
    before = copy.deepcopy(loss.state_dict())
    learner_of(loss).step(make_case("SACLoss").batch(8))
    moved = {key for key, p in loss.named_parameters() if not p.equal(before[key])}
    assert moved == {"log_alpha", "critics.0.net.layers.2.weight", "critics.0.net.layers.2.bias"}


def test_distributed_data_parallel_is_refused(make_case):
    loss = make_case("BCLoss").loss
    wrapper = object.__new__(nn.parallel.DistributedDataParallel)  # Its constructor needs ranks.
    nn.Module.__init__(wrapper)
    wrapper.module, loss.actor.net = loss.actor.net, wrapper
    with pytest.raises(TypeError, match=r"actor\.net is a .*DataParallelLearner"):
        learner_of(loss)


class Wrapper(LossModule):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, batch):
        return self.inner(batch)


class Forwarding(Wrapper):
    def advance(self):
        super().advance()
        self.inner.advance()

    def target_pairs(self):
        return self.inner.target_pairs()


class Overriding(Wrapper):
    def advance(self):
        super().advance()


class Team(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, batch):
        return TensorDict(group=self.inner(batch))


@pytest.mark.parametrize(
    ("wrap", "compile"),
    [(Wrapper, False), (Forwarding, False), (Overriding, False), (Team, False), (Team, "strict")],
)
def test_a_wrapped_loss_learns_as_the_bare_one(make_case, wrap, compile, native_turns):
    states = []
    for make, mode in (lambda loss: loss, False), (wrap, compile):
        case = make_case("TD3Loss")
        case.loss.actor_delay, loss = 3, make(case.loss)
        learner = learner_of(loss, target_updater=SoftUpdate(loss, tau=0.3), compile=mode)
        learner.steps(case.batch(7, 4))
        states.append(case.loss.state_dict())
    assert_close(*states, atol=1e-4, rtol=1e-3)
    assert (2 in native_turns) == bool(compile)


@pytest.mark.parametrize("wrap", [Wrapper, Forwarding, lambda loss: Wrapper(Wrapper(loss))])
def test_a_loop_of_your_own_advances_a_wrapped_loss_once(make_case, wrap):
    inner = make_case("TD3Loss").loss
    loss = wrap(inner)
    assert loss.target_pairs() == inner.target_pairs()
    loss.advance()
    assert (inner.updates, inner.phase) == (1, "critic")
    assert loss.set_keys(reward="gain") is loss
    assert inner.key("reward") == ("gain",)


@pytest.mark.parametrize("wrap", [Wrapper, Team])
def test_a_wrapped_loss_keeps_its_priorities_under_any_name(make_case, wrap):
    weights = []
    for make, key in (lambda loss: loss, "td_error"), (wrap, "surprise"):
        case = make_case("DQNLoss")
        buffer = ReplayBuffer(LazyTensorStorage(16), PrioritizedSampler(), 8, seed=0)
        buffer.extend(case.batch(16))
        learner_of(make(case.loss.set_keys(priority=key))).replay(buffer, 3)
        weights.append(buffer.sample()["priority_weight"])
    assert_close(*weights)
    assert len(weights[0].unique()) > 1


def test_each_of_two_wrapped_losses_rests_its_targets_by_its_own_phase(make_case):
    td3, sac = make_case("TD3Loss").loss, make_case("SACLoss").loss
    both = nn.ModuleList([td3, sac])
    for loss in both:
        loss.advance()
        next(loss.critics.parameters()).data.fill_(7)
    SoftUpdate(both, tau=1).step()
    assert [bool((next(x.target_critics.parameters()) == 7).all()) for x in both] == [False, True]
    with pytest.raises(ValueError, match="one counter"):
        HardUpdate(both)


def test_a_setting_of_the_inner_loss_cannot_be_assigned_to_its_wrapper(make_case):
    class Discounting(Wrapper):
        def __init__(self, inner):
            super().__init__(inner)
            self.gamma = 0.5

    loss = Discounting(make_case("TD3Loss").loss)
    loss.gamma, loss.note = 0.25, "its own"
    with pytest.raises(AttributeError, match=r"TD3Loss within.*loss\.inner\.actor_delay"):
        loss.actor_delay = 3


@pytest.mark.parametrize("compile", [False, True])
def test_a_term_under_the_wrong_name_is_refused(make_case, compile):
    class Auxiliary(Wrapper):
        def forward(self, batch):
            return self.inner(batch).set("aux_loss", self.head(batch["observation"]).mean())

    case = make_case("BCLoss")
    loss, batch = Auxiliary(case.loss), case.batch(4)
    loss.head = nn.Linear(3, 1)
    with pytest.raises(ValueError, match=r'"aux_loss".*start its name with "loss"'):
        learner_of(loss, compile=compile).step(batch)
    with pytest.raises(ValueError, match=r'"aux_loss".*start its name with "loss"'):
        loss.outputs(Rows(loss, batch), aux_loss=loss.head.bias.sum())


def test_rows_refuse_a_broadcast_and_point_to_next(make_case):
    case = make_case("DQNLoss")
    rows = Rows(case.loss, case.batch(4))
    with pytest.raises(ValueError, match=r"one number per row, \(4,\), but got \(4, 4\)"):
        rows.mean(torch.zeros(4, 1) - rows.read("reward", at_next=True))
    with pytest.raises(KeyError, match="at_next=True"):
        rows.read("reward")
