"""What a policy carries from step to step reaches the losses intact."""

import pytest
import torch
from tensordict.nn import TensorDictSequential
from torch.testing import assert_close

from rlkit.collectors import Collector
from rlkit.data import minibatches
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
from rlkit.objectives import GAE, ClipPPOLoss


@pytest.fixture
def env():
    with TransformedEnv(SerialEnv(2, lambda: GymEnv("Pendulum-v1")), StepCounter(5)) as env:
        env.set_seed(0)
        yield env


@pytest.fixture(params=[False, "strict"])
def collect(request, env, monkeypatch):
    monkeypatch.setenv("RLKIT_BACKEND", "trace")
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


def test_drifting_noise_is_carried_within_episodes_only(env, collect):
    spec = env.action_spec
    policy = TensorDictSequential(Actor(MLP(3, 1), spec), OrnsteinUhlenbeckProcessModule(spec))
    batch = torch.cat(collect(policy), 1)
    carried = batch["next", "action_noise"].roll(1, 1) * ~batch["is_init"]
    assert carried.any()
    assert_close(batch["action_noise"], carried)
