"""Single, synchronous and asynchronous collectors on HalfCheetah and on Pong's pixels.

Both libraries step the same 8 Gymnasium envs with the same network, in this process or in two
workers of one thread each. TorchRL's EnvPool wrapper needs the legacy `gym`, so Pong is a
Gymnasium env around a pool of one. A round is `BATCHES` batches of `STEPS` steps of every env.
"""

import time
from functools import partial
from itertools import islice

import gymnasium
import numpy as np
import pytest
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn

from benchmarks.harness.conditions import sized
from benchmarks.harness.their_envs import gym_env
from rlkit.collectors import Collector, MultiCollector
from rlkit.envs import GymEnv, SerialEnv
from rlkit.modules import MLP, ConvNet, StochasticActor

ENVS, WORKERS, BATCHES = sized((8, 2, 8), (2, 2, 1))
STEPS = {"HalfCheetah": sized(64, 2), "Pong": sized(16, 2)}
KINDS = ["single", "sync", "async"]
MODES = [("HalfCheetah", "compiled"), ("HalfCheetah", "eager"), ("Pong", "eager")]


class Pong(gymnasium.Env):
    """Stacks of four grey 84×84 frames, with each action repeated four times."""

    def __init__(self):
        import envpool

        self.pool = envpool.make_gymnasium("Pong-v5", num_envs=1, num_threads=1)
        self.observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        return self.pool.reset()[0][0], {}

    def step(self, action):
        frames, reward, terminated, truncated, _ = self.pool.step(np.array([int(action)]))
        return frames[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), {}


def simulator(task):
    return Pong() if task == "Pong" else gymnasium.make("HalfCheetah-v5")


def network(task):
    pytest.importorskip("envpool" if task == "Pong" else "mujoco")
    return ConvNet((4, 84, 84), 6, [512]) if task == "Pong" else MLP(17, 12)


def our_envs(task, n):
    return SerialEnv(n, lambda: GymEnv(simulator(task)))


def their_envs(task, n):
    from torchrl import envs

    return envs.SerialEnv(n, lambda: gym_env(simulator(task)))


def time_rounds(benchmark, task, gather):
    """The pause lets workers that ran ahead in an earlier round come to rest."""
    benchmark.group = f"Collectors, {task}"
    pause = partial(time.sleep, 0.2)
    frames = benchmark.pedantic(gather, setup=pause, rounds=3, warmup_rounds=1)
    assert frames == BATCHES * ENVS * STEPS[task]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("task", "mode"), MODES)
def test_rlkit(benchmark, task, mode, kind):
    net = network(task)
    with our_envs(task, 1) as env:
        actor = StochasticActor(net, env.action_spec)
    options = {"frames_per_batch": ENVS * STEPS[task], "compile": mode == "compiled" and "strict"}
    if kind == "single":
        collector = Collector(our_envs(task, ENVS), actor, **options)
    else:
        factory = partial(our_envs, task, ENVS // WORKERS)
        collector = MultiCollector(WORKERS, factory, actor, sync=kind == "sync", **options)

    def gather():
        # With an end in sight, no worker gets a head start on the next round.
        collector.total_frames = collector.frames + BATCHES * collector.frames_per_batch
        frames = 0
        for batch in collector:
            frames += batch.numel()
            next(net.parameters()).data.add_(1e-6)  # So that there are new weights to send.
        return frames

    with collector:
        time_rounds(benchmark, task, gather)
    benchmark.extra_info["compile_seconds"] = collector.compile_seconds


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("task", "mode"), MODES)
def test_torchrl(benchmark, task, mode, kind):
    pytest.importorskip("torchrl")
    if sized(False, True) and mode == "compiled" and kind != "single":
        pytest.skip("its workers would compile in earnest")
    from torch.distributions import Categorical
    from torchrl import collectors, modules

    net = network(task)
    keys, distribution = ["logits"], Categorical
    if task != "Pong":
        net = nn.Sequential(net, NormalParamExtractor())
        keys, distribution = ["loc", "scale"], modules.TanhNormal
    actor = modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], keys),
        in_keys=keys,
        distribution_class=distribution,
        return_log_prob=True,
    )
    # Its asynchronous batches come from one worker each, so a round has more of them.
    parts = WORKERS if kind == "async" else 1
    options = {"frames_per_batch": ENVS * STEPS[task] // parts, "total_frames": -1}
    options["compile_policy"] = mode == "compiled"
    if kind == "single":
        collector = collectors.Collector(their_envs(task, ENVS), actor, **options)
    else:
        make = collectors.MultiSyncCollector if kind == "sync" else collectors.MultiAsyncCollector
        collector = make([partial(their_envs, task, ENVS // WORKERS)] * WORKERS, actor, **options)
    batches = iter(collector)

    def gather():
        frames = 0
        for batch in islice(batches, BATCHES * parts):
            frames += batch.numel()
            next(net.parameters()).data.add_(1e-6)
            collector.update_policy_weights_()
        return frames

    try:
        time_rounds(benchmark, task, gather)
    finally:
        collector.shutdown()
