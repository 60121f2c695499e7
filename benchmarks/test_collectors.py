"""Collecting with a 2×64 policy."""

import pytest
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn

from benchmarks.harness import their_envs
from benchmarks.harness.conditions import sized
from rlkit.collectors import Collector
from rlkit.envs import RewardSum, TransformedEnv, make_env
from rlkit.modules import MLP, StochasticActor

STEPS = sized(128, 4)


def time_batches(benchmark, collector, frames):
    batches = iter(collector)
    assert benchmark.pedantic(next, (batches,), rounds=15, warmup_rounds=2).numel() == frames


def time_ours(benchmark, env, net, frames, compile, **options):
    actor = StochasticActor(net, env.action_spec).to(env.device)
    with Collector(env, actor, frames_per_batch=frames, compile=compile, **options) as collector:
        time_batches(benchmark, collector, frames)
    benchmark.extra_info["compile_seconds"] = collector.compile_seconds


@pytest.mark.benchmark(group="Collector, 8 serial Pendulums")
@pytest.mark.parametrize("compile", ["strict", False], ids=["compiled", "eager"])
def test_rlkit(benchmark, compile, device):
    env = make_env("Pendulum-v1", 8, "gymnasium", device=device)
    time_ours(benchmark, env, MLP(3, 2), 8 * STEPS, compile)


@pytest.mark.benchmark(group="Collector, 8 serial Pendulums")
@pytest.mark.parametrize("compile", [True, False], ids=["compiled", "eager"])
def test_torchrl(benchmark, compile, device):
    pytest.importorskip("torchrl")
    from torchrl import collectors, modules

    env = their_envs.serial_env("Pendulum-v1", 8)
    net = nn.Sequential(MLP(3, 2), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=modules.TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 2.0},
        return_log_prob=True,
    ).to(device)
    options = {"total_frames": -1, "policy_device": device, "compile_policy": compile}
    collector = collectors.Collector(env, actor, frames_per_batch=8 * STEPS, **options)
    time_batches(benchmark, collector, 8 * STEPS)
    collector.shutdown()


@pytest.mark.benchmark(group="Compiled collector, 128 steps of one Pendulum")
@pytest.mark.parametrize("length", [STEPS, 1], ids=["one batch", "a batch a step"])
def test_short_batches(benchmark, length):
    env = TransformedEnv(make_env("Pendulum-v1", 1, "gymnasium"), RewardSum())
    actor = StochasticActor(MLP(3, 2), env.action_spec)
    with Collector(env, actor, frames_per_batch=length, compile="strict") as collector:
        batches = iter(collector)

        def collect():
            return sum(next(batches).numel() for _ in range(STEPS // length))

        assert benchmark.pedantic(collect, rounds=15, warmup_rounds=2) == STEPS


@pytest.mark.benchmark(group="Compiled collector, 32,768 frames of CartPole")
@pytest.mark.parametrize(("backend", "num_envs"), [("native", 1024), ("envpool", 16)])
def test_cartpole(benchmark, backend, num_envs, device):
    if backend == "envpool":
        pytest.importorskip("envpool")
    env = make_env("CartPole-v1", num_envs, backend, device=device)
    time_ours(benchmark, env, MLP(4, 2), sized(32_768, 2 * num_envs), "strict")


@pytest.mark.benchmark(group="Collector, 32 steps of 65,536 native CartPoles")
@pytest.mark.parametrize("mode", ["eager", "compiled", "captured"])
def test_many_native_envs(benchmark, mode, device):
    if mode == "captured" and device.type != "cuda":
        pytest.skip("needs a GPU")
    env = make_env("CartPole-v1", sized(65_536, 2), "native", device=device)
    frames, compile = sized(32, 2) * env.batch_size.numel(), mode != "eager" and "strict"
    time_ours(benchmark, env, MLP(4, 2), frames, compile, cudagraph=mode == "captured")
