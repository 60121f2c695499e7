"""What a policy carries from step to step reaches the losses intact."""

import pytest
import torch
from tensordict.nn import TensorDictSequential
from torch.testing import assert_close

from rlkit.collectors import Collector
from rlkit.data import LazyTensorStorage, ReplayBuffer, SliceSampler, minibatches
from rlkit.envs import GymEnv, SerialEnv, StepCounter, TransformedEnv
from rlkit.modules import (
    MLP,
    Actor,
    GRUModule,
    LSTMModule,
    OrnsteinUhlenbeckProcessModule,
    StochasticActor,
    ValueOperator,
)
from rlkit.objectives import GAE, ClipPPOLoss, DDPGLoss


@pytest.fixture
def env():
    with TransformedEnv(SerialEnv(2, lambda: GymEnv("Pendulum-v1")), StepCounter(5)) as env:
        env.set_seed(0)
        yield env


@pytest.fixture(params=[False, "strict"])
def collect(request, env):
    return lambda policy: list(
        Collector(env, policy, frames_per_batch=16, total_frames=32, compile=request.param)
    )


@pytest.mark.parametrize("kind", [LSTMModule, GRUModule])
def test_a_recurrent_policys_first_ratio_is_one(env, collect, kind):
    memory = kind(3, 8)
    head = StochasticActor(MLP(8, 2), env.action_spec, in_keys=["features"])
    actor = TensorDictSequential(memory, head)
    critic = TensorDictSequential(memory, ValueOperator(MLP(8, 1), in_keys=["features"]))
    loss = ClipPPOLoss(actor, critic, clip_epsilon=1e-5)
    for batch in collect(actor):
        for part in minibatches(GAE(value_network=critic)(batch), 8, seq_len=4):
            assert loss(part)["clip_fraction"] == 0


def test_two_memories_may_not_share_a_state(env):
    def chain(head, *memories):
        return TensorDictSequential(*memories, head(MLP(3, 2), env.action_spec))

    def critic(**keys):
        return TensorDictSequential(GRUModule(3, 3, **keys), ValueOperator(MLP(3, 1)))

    for kind, head in (ClipPPOLoss, StochasticActor), (DDPGLoss, Actor):
        kind(chain(head, GRUModule(3, 3)), critic(state_key="critic_state"))
        with pytest.raises(ValueError, match=r"recurrent_state.*state_key"):
            kind(chain(head, GRUModule(3, 3)), critic())
        with pytest.raises(ValueError, match="state_key"):
            kind(chain(head, GRUModule(3, 3), GRUModule(3, 3)), critic(state_key="critic_state"))


def test_drifting_noise_is_carried_within_episodes_only(env, collect):
    spec = env.action_spec
    policy = TensorDictSequential(Actor(MLP(3, 1), spec), OrnsteinUhlenbeckProcessModule(spec))
    batch = torch.cat(collect(policy), 1)
    carried = batch["next", "action_noise"].roll(1, 1) * ~batch["is_init"]
    assert carried.any()
    assert_close(batch["action_noise"], carried)


@pytest.mark.parametrize(("slice_len", "key"), [(None, "discount"), (2, "discount"), (2, "shrink")])
def test_an_n_step_target_remembers_the_steps_that_it_skips(env, slice_len, key):
    memory = GRUModule(3, 8)
    actor = TensorDictSequential(memory, Actor(MLP(8, 1), env.action_spec, in_keys=["features"]))
    head = ValueOperator(MLP(9, 1), in_keys=["features", "action"])
    batch = env.rollout(5, TensorDictSequential(actor, head))
    sampler = slice_len and SliceSampler(slice_len=slice_len)
    buffer = ReplayBuffer(LazyTensorStorage(10), sampler, 16, n_step=3, gamma=0.5)
    buffer.extend(batch)
    sample, q = buffer.sample(), batch["state_action_value"].squeeze(-1)
    sample["next", key] = sample.pop(("next", "discount"))
    loss = DDPGLoss(actor, TensorDictSequential(memory, head)).set_keys(discount=key)
    errors = loss(sample)["td_error"]
    rewards = batch["next", "reward"][:, :3, 0] @ torch.tensor([1.0, 0.5, 0.25])
    first = sample["is_init"].squeeze(-1)
    envs = (sample["observation"][first] == batch["observation"][1, 0]).all(-1).long()
    assert first.any()
    assert_close(errors[first], (rewards + q[:, 3] / 8 - q[:, 0]).abs()[envs])
