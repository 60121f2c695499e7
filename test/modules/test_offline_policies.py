"""The VAE, and the policies that BEAR and PLAS act with."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential, set_interaction_type
from torch import nn
from torch.testing import assert_close

from rlkit.modules import (
    MLP,
    ActionPerturbation,
    Actor,
    BestSampleActor,
    ConditionalVAE,
    EnsembleMLP,
    StochasticActor,
    ValueOperator,
)
from rlkit.specs import Bounded, Categorical, Composite

BOX, BOTH = Bounded(-2.0, 2.0, (1,)), ["observation", "action"]


def states(*shape):
    return TensorDict(observation=2 * torch.rand(*shape, 1) - 1, batch_size=shape)


def nearness():
    """A critic that prefers the action that equals the observation."""
    return TensorDictModule(lambda seen, action: -(seen - action).abs(), BOTH, ["value"])


@pytest.mark.parametrize("shape", [(), (8,), (2, 4)])
@pytest.mark.parametrize("mode", ["random", "deterministic"])
def test_the_best_of_many_samples_is_near_the_critics_optimum(shape, mode):
    policy = BestSampleActor(StochasticActor(MLP(1, 2), BOX), nearness(), num_samples=1000)
    with set_interaction_type(mode):
        td = policy(states(*shape))
        again = policy(td.select("observation"))
    assert set(td.keys()) == set(BOTH)
    assert_close(td["action"], td["observation"], atol=0.03, rtol=0)
    assert td["action"].equal(again["action"]) == (mode == "deterministic")


def test_one_sample_is_the_mode_and_the_saved_noise_fixes_the_others():
    def policy(num_samples):
        critic = ValueOperator(EnsembleMLP(2, 1, num_members=3), BOTH)
        return BestSampleActor(StochasticActor(MLP(1, 2), BOX), critic, num_samples=num_samples)

    td, alone, saved, loaded = states(8), policy(1), policy(5), policy(5)
    assert_close(alone(td.copy())["action"], alone.actor(td.copy())["action"])
    loaded.load_state_dict(saved.state_dict())
    assert loaded(td.copy())["action"].equal(saved(td.copy())["action"])


def test_a_perturbation_is_relative_to_half_the_range_and_clipped():
    class Up(nn.Module):
        def forward(self, seen, action):
            return torch.full_like(action, 20.0)

    td = states(2).set("action", torch.tensor([[0.0], [1.9]]))
    assert_close(ActionPerturbation(Up(), BOX, limit=0.1)(td)["action"], torch.tensor([[0.2], [2]]))


def test_a_latent_policy_acts_for_a_group_with_actions_of_any_shape():
    leaf, seen = Bounded(0.0, 1.0, (3, 2, 2)), ("team", "observation")
    spec = Composite(team=Composite(move=leaf, shape=(3,)))
    vae = ConditionalVAE(MLP(5, 10), MLP(6, 4), spec, latent_size=5, in_keys=[seen])
    policy = TensorDictSequential(Actor(MLP(1, 5), vae.latent_spec(), in_keys=[seen]), vae)
    td = policy(TensorDict(team=states(8, 3), batch_size=8))
    assert td["team", "move"].shape == (8, 3, 2, 2)
    assert leaf.is_in(td["team", "move"])
    assert [error.shape for error in vae.errors(td, td["team", "move"])] == [(8, 3)] * 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ConditionalVAE(MLP(2, 4), MLP(3, 1), Categorical(2)), "continuous action"),
        (
            lambda: ConditionalVAE(MLP(2, 2), MLP(3, 1), BOX).encode(states(4), BOX.rand(4)),
            "the encoder gives 2 means",
        ),
        (lambda: BestSampleActor(Actor(MLP(1, 1), BOX), nearness()), "tanh-Normal"),
        (
            lambda: BestSampleActor(StochasticActor(MLP(1, 2), BOX), ValueOperator(MLP(1, 1))),
            'a critic that reads "action"',
        ),
    ],
)
def test_parts_that_do_not_fit_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
