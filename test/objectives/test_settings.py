"""An assignment to a setting takes effect, or raises."""

import inspect
import math

import pytest
import torch
from torch.testing import assert_close

from rlkit import objectives
from rlkit.modules import MLP, Actor, QValueActor, StochasticActor
from rlkit.objectives import DistributionalDQNLoss, LossModule
from rlkit.specs import Bounded, Categorical

NETWORKS = {"actor", "critic", "critics", "value_network", "vae", "perturbation"}


def test_every_argument_of_a_loss_is_an_attribute_that_refuses_bad_numbers(name, make_case):
    loss = make_case(name).loss
    for argument, parameter in inspect.signature(type(loss)).parameters.items():
        if argument not in NETWORKS:
            assert hasattr(loss, argument), argument
        if type(parameter.default) in (int, float):
            with pytest.raises((ValueError, AttributeError), match=argument):
                setattr(loss, argument, math.nan)


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("SACLoss", "fixed_alpha", True),
        ("SACLoss", "alpha_init", 0.1),
        ("CQLLoss", "with_lagrange", False),
        ("BEARLoss", "alpha", 2.0),
        ("QRDQNLoss", "loss_function", "l1"),
        ("DistributionalDQNLoss", "support", torch.linspace(0, 1, 5)),
        ("BCLoss", "loss_function", "l1"),
        ("TD3Loss", "phase", "critic"),
    ],
)
def test_what_would_be_ignored_raises(name, setting, value, make_case):
    with pytest.raises(AttributeError, match=setting):
        setattr(make_case(name).loss, setting, value)


def test_settings_of_other_parts_that_would_be_ignored_raise(make_case):
    loss, actor = make_case("DQNLoss").loss, StochasticActor(MLP(3, 2), Bounded(0.0, 1.0, (1,)))
    for part, setting, value in [
        (objectives.EMAUpdate(loss), "tau", 0.1),
        (objectives.SoftUpdate(loss), "loss", make_case("DQNLoss").loss),
        (objectives.PIDMultiplier(), "delay", 3),
        (objectives.GradientMultiplier(), "init", 1.0),
        (actor, "log_std_range", (-5, 2)),
        (actor, "distribution", "normal"),
        (Actor(MLP(3, 1), actor.spec), "in_keys", ["pixels"]),
    ]:
        with pytest.raises(AttributeError, match=setting):
            setattr(part, setting, value)


def test_a_flag_is_not_taken_for_a_distance(make_case):
    case = make_case("ClipPPOLoss")
    with pytest.raises(ValueError, match="clip_value"):
        objectives.ClipPPOLoss(case.actor, None, clip_value=0.1).clip_value = True


def test_a_new_schedule_holds_for_the_very_next_update(make_case):
    plas, td3 = make_case("PLASLoss", warmup=5).loss, make_case("TD3Loss").loss
    td3.advance()
    assert (plas.phase, td3.phase) == ("vae", "critic")
    plas.warmup_updates, td3.actor_delay = 0, 1
    assert (plas.phase, td3.phase) == ("all", "all")


def test_a_loss_of_your_own_starts_in_its_first_phase():
    class Staged(LossModule):
        def __init__(self):
            super().__init__()
            self.warmup = 2

        def phase_at(self, updates):
            return "warmup" if updates < self.warmup else "all"

    assert (Staged().phase, Staged().updates_in_phase(9)) == ("warmup", 2)


def test_a_phase_that_you_choose_stays(make_case):
    case = make_case("SACLoss")
    case.loss.phase = "critic"
    case.loss.advance()
    assert "loss_actor" not in case.loss(case.batch(4))


def test_c51_follows_a_new_support_of_its_actor(make_case):
    case, support = make_case("DistributionalDQNLoss"), torch.linspace(-9, 9, 5)
    actor = QValueActor(case.actor.net, Categorical(3), support=support)
    case.actor.support, batch = support, case.batch(8)
    expected = DistributionalDQNLoss(actor, double_dqn=True)(batch)
    assert_close(case.loss(batch)["td_error"], expected["td_error"])
