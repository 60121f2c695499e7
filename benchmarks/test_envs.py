"""Random-action rollouts and `step_mdp`, beside TorchRL and the bare simulators."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlkit.envs

STEPS = 500


@pytest.fixture(params=["rlkit", "torchrl"])
def envs(request):
    """The `envs` package of either library. They spell these cases alike."""
    return pytest.importorskip(f"{request.param}.envs")


def time_rollout(benchmark, env):
    def rollout():
        return env.rollout(STEPS, break_when_any_done=False)

    assert benchmark.pedantic(rollout, rounds=9, warmup_rounds=1).shape == (*env.batch_size, STEPS)
    env.close()


def time_steps(benchmark, env, actions):
    def steps():
        for action in actions:
            env.step(action)

    env.reset()
    benchmark.pedantic(steps, rounds=9, warmup_rounds=1)


@pytest.mark.benchmark(group="GymEnv, CartPole")
def test_gym_env(benchmark, envs):
    time_rollout(benchmark, envs.GymEnv("CartPole-v1"))


@pytest.mark.benchmark(group="GymEnv, CartPole")
def test_bare_simulator(benchmark):
    env = gym.wrappers.Autoreset(gym.make("CartPole-v1"))
    time_steps(benchmark, env, np.random.default_rng(0).integers(2, size=STEPS).tolist())


@pytest.mark.benchmark(group="GymEnv with StepCounter, RewardSum and VecNorm")
def test_transformed_env(benchmark, envs):
    norm = getattr(envs, "VecNormV2", envs.VecNorm)(in_keys=["observation"])
    transform = envs.Compose(envs.StepCounter(), envs.RewardSum(), norm)
    time_rollout(benchmark, envs.TransformedEnv(envs.GymEnv("CartPole-v1"), transform))


@pytest.mark.benchmark(group="SerialEnv, 8 CartPoles")
def test_serial_env(benchmark, envs):
    time_rollout(benchmark, envs.SerialEnv(8, lambda: envs.GymEnv("CartPole-v1")))


@pytest.mark.benchmark(group="SerialEnv, 8 CartPoles")
def test_sync_vector_env(benchmark):
    env = gym.make_vec("CartPole-v1", 8, vectorization_mode="sync")
    time_steps(benchmark, env, np.random.default_rng(0).integers(2, size=(STEPS, 8)))


@pytest.mark.benchmark(group="EnvPool, 16 HalfCheetahs")
def test_envpool_env(benchmark):
    pytest.importorskip("envpool")
    time_rollout(benchmark, rlkit.envs.EnvPoolEnv("HalfCheetah-v5", 16))


@pytest.mark.benchmark(group="EnvPool, 16 HalfCheetahs")
def test_raw_envpool(benchmark):
    pool = pytest.importorskip("envpool").make_gymnasium("HalfCheetah-v5", num_envs=16)
    time_steps(benchmark, pool, np.random.default_rng(0).uniform(-1, 1, (STEPS, 16, 6)))


@pytest.mark.parametrize("group", [(), ("agents",)], ids=["flat", "nested"])
def test_step_mdp(benchmark, envs, group):
    def key(name):
        return (*group, name) if group else name

    def entries(*names):
        return TensorDict({key(name): torch.zeros(8, 1) for name in names}, [8])

    flags = ("done", "terminated", "truncated")
    td = entries("observation", "action").set("next", entries("observation", "reward", *flags))
    keys = {"action_keys": key("action"), "reward_keys": key("reward")}
    keys = {**keys, "done_keys": list(map(key, flags))} if group else {}
    benchmark.group = f"step_mdp, {'nested' if group else 'flat'}"
    root = benchmark(envs.step_mdp, td, **keys)
    assert set(root.keys(True, True)) == set(map(key, ("observation", *flags)))
