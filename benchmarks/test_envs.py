"""Random-action rollouts and `step_mdp`, beside TorchRL and the bare simulators."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlkit.envs
from benchmarks.harness import their_envs
from benchmarks.harness.conditions import sized
from rlkit.collectors import Collector

STEPS = sized(500, 3)
STEP_OPTIONS = {
    "default": {},
    "drop_other": {"keep_other": False},
    "keep_reward": {"exclude_reward": False},
    "drop_done": {"exclude_done": True},
    "keep_action": {"exclude_action": False},
}


@pytest.fixture(params=["rlkit", "torchrl"])
def envs(request):
    """The `envs` package of either library. They spell these cases alike."""
    return pytest.importorskip(f"{request.param}.envs")


def cartpole(envs):
    return (envs.GymEnv if envs is rlkit.envs else their_envs.gym_env)("CartPole-v1")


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
    time_rollout(benchmark, cartpole(envs))


@pytest.mark.benchmark(group="GymEnv, CartPole")
def test_bare_simulator(benchmark):
    env = gym.wrappers.Autoreset(gym.make("CartPole-v1"))
    time_steps(benchmark, env, np.random.default_rng(0).integers(2, size=STEPS).tolist())


@pytest.mark.benchmark(group="GymEnv, CartPole")
def test_gym_env_in_the_general_loop(benchmark):
    """A random rollout of a bare simulator stays in NumPy. This is the loop of all others."""
    time_rollout(benchmark, rlkit.envs.TransformedEnv(cartpole(rlkit.envs)))


def transformed(envs):
    norm = getattr(envs, "VecNormV2", envs.VecNorm)(in_keys=["observation"])
    transform = envs.Compose(envs.StepCounter(), envs.RewardSum(), norm)
    return envs.TransformedEnv(cartpole(envs), transform)


@pytest.mark.benchmark(group="GymEnv with StepCounter, RewardSum and VecNorm")
def test_transformed_env(benchmark, envs):
    time_rollout(benchmark, transformed(envs))


@pytest.mark.benchmark(group="GymEnv with StepCounter, RewardSum and VecNorm")
def test_transformed_env_in_a_compiled_collector(benchmark):
    def at_random(td):
        return td.set("action", torch.randint(2, ()))

    env = transformed(rlkit.envs)
    with Collector(env, at_random, frames_per_batch=STEPS, compile="strict") as collector:
        batch = benchmark.pedantic(next, [iter(collector)], rounds=9, warmup_rounds=1)
    assert batch.shape == (STEPS,)


@pytest.mark.benchmark(group="SerialEnv, 8 CartPoles")
def test_serial_env(benchmark, envs):
    time_rollout(benchmark, envs.SerialEnv(8, lambda: cartpole(envs)))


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


@pytest.mark.benchmark(group="Native, 1,024 Pendulums")
def test_native_env(benchmark, device):
    time_rollout(benchmark, rlkit.envs.PendulumEnv(batch_size=1024, device=device))


@pytest.mark.parametrize("option", STEP_OPTIONS)
@pytest.mark.parametrize("group", [(), ("agents",)], ids=["flat", "nested"])
def test_step_mdp(benchmark, envs, group, option, device):
    def key(name):
        return (*group, name) if group else name

    def entries(*names):
        return TensorDict({key(name): torch.zeros(8, 1, device=device) for name in names}, [8])

    flags = ("done", "terminated", "truncated")
    after = entries("observation", "reward", *flags)
    td = entries("observation", "action", "other").set("next", after)
    keys = {"action_keys": key("action"), "reward_keys": key("reward")}
    keys["done_keys"] = list(map(key, flags))  # TorchRL's default is "done" alone.
    keys = keys if group or option == "drop_done" else {}
    benchmark.group = f"step_mdp, {'nested' if group else 'flat'}, {option}"
    root = benchmark(envs.step_mdp, td, **keys, **STEP_OPTIONS[option])
    kept = {"observation", "other", *flags}
    kept ^= {"done", "terminated", "truncated"} if option == "drop_done" else set()
    kept ^= {option.partition("_")[2]} & {"other", "reward", "action"}
    assert set(root.keys(True, True)) == set(map(key, kept))
