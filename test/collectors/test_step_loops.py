"""A compiled collector's native loops against an eager collector."""

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn

from rlkit.collectors import Collector
from rlkit.envs import (
    CatFrames,
    ClipAction,
    GymEnv,
    RewardSum,
    StepCounter,
    TransformedEnv,
    VecNorm,
    make_env,
)
from rlkit.modules import MLP, StochasticActor

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TRANSFORMS = {
    "bare": list,
    "limit": lambda: [StepCounter(7), RewardSum(), ClipAction()],
    "statistics": lambda: [
        StepCounter(9),
        VecNorm(["observation", "reward"]),
        CatFrames(2, dim=-1),
    ],
}


def collector_of(backend, num_envs, steps, transforms, compile, name="Pendulum-v1"):
    torch.manual_seed(0)
    env = make_env(name, num_envs, backend)
    env = TransformedEnv(env, *TRANSFORMS[transforms]()) if transforms != "bare" else env
    env.set_seed(0)
    width = env.observation_spec["observation"].shape[-1]
    net = MLP(width, 2, [8])
    return Collector(
        env,
        StochasticActor(net, env.action_spec),
        frames_per_batch=num_envs * steps,
        compile=compile,
    )


def played(collector, batches, between=lambda collector: None):
    taken = []
    for _, batch in zip(range(batches), collector, strict=False):
        taken.append(batch)
        between(collector)
    return torch.cat(taken, -1).to_dict(), collector.env.state_dict().keys(), torch.rand(1)


def assert_alike(got, expected):
    torch.testing.assert_close((got[0], got[2]), (expected[0], expected[2]), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("transforms", TRANSFORMS)
@pytest.mark.parametrize(
    ("backend", "num_envs", "steps"), [("native", 3, 10), ("gymnasium", 3, 10), ("gymnasium", 1, 1)]
)
def test_loops_equal_eager_steps(backend, num_envs, steps, transforms, native_turns):
    made = [collector_of(backend, num_envs, steps, transforms, mode) for mode in (False, "strict")]
    results = []
    for collector in made:
        torch.manual_seed(1)
        results.append(played(collector, 40 // steps))
    assert_alike(*results)
    assert made[1].compiled is True
    assert sum(native_turns) >= 30
    assert (max(native_turns) == steps) or backend != "native"


@pytest.mark.parametrize("backend", ["native", "gymnasium"])
def test_episodes_that_end_at_their_own_times_and_batches_longer_than_a_loop(backend):
    results = []
    for mode in (False, "strict"):
        results.append(played(collector_of(backend, 4, 150, "bare", mode, "CartPole-v1"), 2))
    assert_alike(*results)
    assert results[0][0]["next"]["terminated"].sum() > 20


@pytest.mark.parametrize("backend", ["native", "gymnasium"])
def test_what_changes_between_batches_takes_effect_and_old_batches_keep_their_values(backend):
    def change(collector):
        layer = next(m for m in collector.policy.modules() if isinstance(m, nn.Linear))
        turn = collector.frames // collector.frames_per_batch
        if turn == 2:
            layer.weight.data = layer.weight.data * -2
        elif turn == 3:
            collector.env.eval()
        elif turn == 4:
            layer.register_forward_hook(lambda module, x, y: -y)
        elif turn == 5:
            collector.load_state_dict(collector.state_dict())

    eager, looped = (
        played(collector_of(backend, 2, 4, "statistics", mode), 7, change)
        for mode in (False, "strict")
    )
    assert_alike(looped, eager)


class Fragile(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, np.inf, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    steps = 0

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps, self.time = self.steps + 1, self.time + 1
        if self.steps == 11:
            raise KeyboardInterrupt
        return np.full(1, self.time, np.float32), 0.0, False, False, {}


def test_after_ctrl_c_within_a_loop_the_collector_starts_new_episodes(native_turns):
    policy = TensorDictModule(nn.Tanh(), ["observation"], ["action"])
    collector = Collector(GymEnv(Fragile()), policy, frames_per_batch=4, compile="strict")
    with pytest.raises(KeyboardInterrupt):
        list(collector)
    assert (collector.frames, bool(native_turns)) == (8, True)
    with pytest.warns(UserWarning, match="new episodes start"):
        batch = next(iter(collector))
    assert batch["observation"].flatten().tolist() == [0, 1, 2, 3]
    assert batch["is_init"].flatten().tolist() == [True, False, False, False]
