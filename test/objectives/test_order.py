"""Estimators and recurrent policies on batches that were joined, flattened or shuffled."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torch.testing import assert_close

from rlkit.collectors import Collector
from rlkit.data import minibatches
from rlkit.envs import PendulumEnv
from rlkit.graphs import Compiled
from rlkit.modules import MLP, Actor, GRUModule, StochasticActor, ValueOperator
from rlkit.objectives import (
    GAE,
    BCLoss,
    ClipPPOLoss,
    DDPGLoss,
    PPOLagrangianLoss,
    TD0Estimator,
    TD1Estimator,
)

SPEC = PendulumEnv().action_spec


def collected(seed, envs=1, steps=12, policy=None):
    """The second batch of a collector, which starts in mid-episode."""
    env = PendulumEnv(batch_size=envs)
    env.set_seed(seed)
    return list(
        Collector(env, policy, frames_per_batch=envs * steps, total_frames=2 * envs * steps)
    )[1]


def advantages(estimator, batch):
    return estimator(batch.clone())["advantage"]


@pytest.fixture
def gae():
    return GAE(value_network=ValueOperator(MLP(3, 1, [8])))


@pytest.mark.parametrize("dropped", [(), ("collector",), ("collector", "is_init")])
@pytest.mark.parametrize("flat", [False, True])
def test_the_batches_of_two_collectors_can_be_joined(gae, dropped, flat):
    parts = [collected(seed) for seed in (0, 1)]
    assert parts[0]["collector", "traj_ids"].equal(parts[1]["collector", "traj_ids"])
    expected = torch.cat([advantages(gae, part) for part in parts], 1)
    joined = torch.cat(parts, 1).exclude(*dropped)
    assert_close(
        advantages(gae, joined.reshape(-1) if flat else joined).view_as(expected), expected
    )


@pytest.mark.parametrize("steps", [2, 12])
def test_a_flattened_rollout_without_episode_numbers_gives_the_same(gae, steps):
    batch = collected(0, 6, steps).exclude("collector")
    assert_close(advantages(gae, batch.reshape(-1)), advantages(gae, batch).flatten(0, 1))


def test_is_init_cuts_although_the_episodes_number_stays():
    no = torch.zeros(4, 1, dtype=torch.bool)
    after = {"reward": torch.ones(4, 1), "done": no, "terminated": no}
    batch = TensorDict(next=after, collector={"traj_ids": [7] * 4}, batch_size=[4])
    batch["is_init"] = torch.tensor([[True], [False], [True], [False]])
    assert advantages(TD1Estimator(gamma=1, value_network=None), batch)[:, 0].tolist() == [
        2,
        1,
        2,
        1,
    ]


DISORDERS = {
    "minibatch": lambda batch: next(minibatches(batch, 24)),
    "small sample": lambda batch: batch.reshape(-1)[[40, 3, 25, 14]],
    "shuffled time": lambda batch: batch[:, torch.randperm(12)],
    "reversed": lambda batch: batch[:, torch.arange(11, -1, -1)],
    "time-major": lambda batch: torch.stack(list(batch.unbind(1))),
    "time-major and flat": lambda batch: torch.stack(list(batch.unbind(1))).reshape(-1),
}


@pytest.mark.parametrize("dropped", [(), ("collector",)])
@pytest.mark.parametrize("disorder", DISORDERS.values(), ids=DISORDERS)
def test_steps_out_of_order_are_refused_unless_one_step_suffices(gae, disorder, dropped):
    one_step = TD0Estimator(value_network=gae.value_network)
    batch = disorder(one_step(collected(0, 4)).exclude(*dropped))
    assert_close(advantages(one_step, batch), batch["advantage"])
    with pytest.raises(ValueError, match="GAE needs consecutive steps"):
        gae(batch)


def test_a_compiled_estimator_cuts_and_refuses_too(gae):
    compiled, whole = Compiled(gae, compile="strict"), collected(0, steps=24)
    joined = torch.cat([collected(0), collected(1)], 1)
    for batch in whole, joined:
        assert_close(advantages(compiled, batch), advantages(gae, batch))
    with pytest.raises((IndexError, ValueError)):
        compiled(whole[:, torch.randperm(24)])
    assert compiled.graph.compilations == 1


def test_torchrls_n_step_samples_are_refused_until_they_get_a_discount():
    critic = ValueOperator(MLP(4, 1, []), ["observation", "action"])
    loss, batch = DDPGLoss(Actor(MLP(3, 1, []), SPEC), critic), collected(0)[0]
    batch.update({"gamma": torch.full((12,), 0.5), "steps_to_next_obs": torch.full((12,), 3)})
    for part in loss, TD0Estimator(value_network=None):
        with pytest.raises(ValueError, match=r"TorchRL's n-step.*n_step="):
            part(batch)
    expected = DDPGLoss(loss.actor, critic, gamma=0.5)(batch.exclude("steps_to_next_obs"))
    batch["next", "discount"] = batch["gamma"].unsqueeze(-1)
    assert_close(loss(batch)["td_error"], expected["td_error"])


def remembering(**keys):
    head = StochasticActor(MLP(4, 2, []), SPEC, in_keys=["features"])
    return TensorDictSequential(GRUModule(3, 4, **keys), head)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda first, second: torch.cat([first, second], 1),
        lambda first, second: first[:, torch.randperm(12)],
        lambda first, second: next(minibatches(first, 8)),
    ],
)
def test_a_recurrent_policy_with_its_stored_states_is_right_in_any_order(arrange):
    actor = remembering()
    batch = arrange(collected(0, policy=actor), collected(1, policy=actor))
    assert_close(actor(batch.clone())["features"], batch["features"])
    batch["advantage"] = torch.ones(*batch.shape, 1)
    assert ClipPPOLoss(actor, None, clip_epsilon=1e-4)(batch)["clip_fraction"] == 0


def test_shuffled_steps_without_their_states_are_refused():
    actor = remembering()
    loss, batch = BCLoss(actor), collected(0, policy=actor).exclude("recurrent_state")
    assert loss(batch)["loss_bc"].isfinite()
    with pytest.raises(ValueError, match="GRUModule needs consecutive steps"):
        loss(batch[:, torch.randperm(12)])
    with pytest.raises(ValueError, match=r'no dimension named "time".*seq_len'):
        loss(next(minibatches(batch, 8)))


def test_gradients_still_flow_back_through_a_sequence_in_order():
    actor = remembering()
    batch = collected(0, policy=actor)
    inputs = batch["observation"].requires_grad_()
    (gradient,) = torch.autograd.grad(actor(batch)["features"][0, -1].sum(), inputs)
    assert gradient[0, -4].any()


@pytest.mark.parametrize("stored", [False, True])
def test_augmented_images_do_not_cut_a_sequence_but_a_seam_does(stored):
    memory, frames = GRUModule(3, 4, in_key="code"), torch.rand(2, 7, 1, 4, 4)
    frames[..., 0, :] = 0  # A flat background, which a shift leaves as it is.
    batch = TensorDict(code=torch.randn(2, 6, 3), batch_size=[2, 6], names=[None, "time"])
    batch["is_init"] = torch.zeros(2, 6, 1, dtype=torch.bool)
    if stored:
        batch["recurrent_state"] = torch.randn(2, 6, 1, 4)
    expected = memory(batch.clone())["features"]
    batch["pixels"], batch["next", "pixels"] = frames[:, :-1], frames[:, 1:].roll(1, -1)
    assert_close(memory(batch.clone())["features"], expected)
    batch["next", "pixels"] = frames[:, 1:]
    joined = batch.reshape(-1).refine_names("time")
    assert_close(memory(joined)["features"], expected.flatten(0, 1))


def test_no_network_may_read_the_state_of_another():
    def critic(*memories, out="state_value"):
        return TensorDictSequential(*memories, ValueOperator(MLP(3, 1, []), out_keys=[out]))

    for build in (
        lambda: BCLoss(TensorDictSequential(GRUModule(3, 4), remembering())),
        lambda: GAE(value_network=critic(GRUModule(3, 4), GRUModule(3, 4))),
        lambda: PPOLagrangianLoss(
            remembering(), critic(), critic(GRUModule(3, 4), out="cost_value"), cost_limit=1
        ),
    ):
        with pytest.raises(ValueError, match="its own state_key"):
            build()
