"""ParallelEnv beside TorchRL's, Gymnasium's AsyncVectorEnv and independent processes.

A round of a step benchmark is `STEPS` or `SLOW_STEPS` steps of the whole batch with random actions.
rlkit shares the envs among a worker for each core, and the peers start a process for each env.
"Grouped" is TorchRL's `ParallelEnv` of `SerialEnv`s, with as many workers as rlkit has.
"""

import math
import multiprocessing
import time
from functools import partial

import gymnasium
import numpy as np
import pytest

from benchmarks.harness import their_envs
from benchmarks.harness.conditions import sized
from rlkit.envs import GymEnv, ParallelEnv
from rlkit.envs.parallel import split

ENVS, STEPS, SLOW_STEPS = sized((8, 400, 500), (2, 3, 3))
WORKERS = math.gcd(ENVS, len(split(ENVS, None)))  # rlkit's default, if that divides the envs.


def our_pendulums():
    return ParallelEnv(ENVS, partial(GymEnv, "Pendulum-v1"), WORKERS)


def torchrl_pendulums():
    envs = pytest.importorskip("torchrl.envs")
    return envs.ParallelEnv(ENVS, partial(their_envs.gym_env, "Pendulum-v1"))


def grouped_pendulums():
    envs = pytest.importorskip("torchrl.envs")
    return envs.ParallelEnv(WORKERS, partial(their_envs.serial_env, "Pendulum-v1", ENVS // WORKERS))


def time_rollouts(benchmark, env, count=ENVS, steps=STEPS, rounds=10):
    try:
        rollout = partial(env.rollout, steps, break_when_any_done=False)
        data = benchmark.pedantic(rollout, rounds=rounds, warmup_rounds=1)
    finally:
        env.close()
    assert data.numel() == count * steps


@pytest.mark.benchmark(group="ParallelEnv, 8 Pendulums")
class TestPendulums:
    def test_rlkit(self, benchmark):
        time_rollouts(benchmark, our_pendulums())

    def test_torchrl(self, benchmark):
        time_rollouts(benchmark, torchrl_pendulums(), rounds=3)

    def test_grouped(self, benchmark):
        time_rollouts(benchmark, grouped_pendulums(), rounds=3)

    def test_async_vector_env(self, benchmark):
        env = gymnasium.make_vec("Pendulum-v1", ENVS, vectorization_mode="async")

        def rollout():
            env.reset()
            for _ in range(STEPS):
                env.step(env.action_space.sample())

        try:
            benchmark.pedantic(rollout, rounds=10, warmup_rounds=1)
        finally:
            env.close()


@pytest.mark.benchmark(group="ParallelEnv, start to first reset")
@pytest.mark.parametrize(
    "make",
    [our_pendulums, torchrl_pendulums, grouped_pendulums],
    ids=["rlkit", "torchrl", "grouped"],
)
def test_start(benchmark, make):
    started = []

    def start():
        started.append(make())
        started[-1].reset()

    def close():
        while started:
            started.pop().close()

    try:
        benchmark.pedantic(start, setup=close, rounds=3)
    finally:
        close()


class Millisecond(gymnasium.Env):
    """Each step takes a millisecond of processor time."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (3,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(3, np.float32), {}

    def step(self, action):
        end = time.thread_time() + 1e-3
        while time.thread_time() < end:
            pass
        return action, 0.0, False, False, {}


def run_alone(steps):
    env, action = Millisecond(), np.zeros(3, np.float32)
    for _ in range(steps):
        env.step(action)


@pytest.mark.benchmark(group="ParallelEnv, 2 workers, steps of 1 ms")
class TestSlowSteps:
    def test_rlkit(self, benchmark):
        time_rollouts(benchmark, ParallelEnv(2, lambda: GymEnv(Millisecond()), 2), 2, SLOW_STEPS)

    def test_independent_processes(self, benchmark):
        with multiprocessing.Pool(2) as pool:
            run = partial(pool.map, run_alone, [SLOW_STEPS] * 2, chunksize=1)
            benchmark.pedantic(run, rounds=10, warmup_rounds=1)
