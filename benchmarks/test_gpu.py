"""The cases of `make gpu-check`. They run on a CPU too, where other files have better peers."""

from functools import partial

import pytest
import torch

from benchmarks.baselines import sac as script
from benchmarks.harness.conditions import now, sized
from benchmarks.test_losses import ACTIONS, OBSERVATIONS, RATE, make_step
from benchmarks.test_training import PLAIN_SAC, ours, ppo_work, time_training
from rlkit.recipes import ppo, sac

WIDTH = sized(256, 64)


@pytest.mark.parametrize("library", ["rlkit", "script"])
def test_sac_update(benchmark, library, device):
    """A round is 100 updates, so that the host may run ahead of the device, as in training."""
    benchmark.group = "SAC update"
    if library == "rlkit":
        step = make_step("SAC", WIDTH, "update", "rlkit", "captured", device)
    else:
        _, update = script.agent(OBSERVATIONS, ACTIONS, WIDTH, RATE, 0.99, 0.005, device)
        step = partial(update, torch.rand(WIDTH, 2 * OBSERVATIONS + ACTIONS + 2, device=device))
    start = now()
    step()
    benchmark.extra_info["compile_seconds"] = now() - start
    updates = benchmark.extra_info["per"] = sized(100, 1)
    benchmark.pedantic(lambda: [step() for _ in range(updates)], rounds=7, warmup_rounds=1)


@pytest.mark.parametrize("library", ["rlkit", "script"])
def test_sac_training(benchmark, library, device, tmp_path_factory):
    """One Gymnasium Pendulum on the host, and an update after each step."""
    benchmark.group = "SAC training"
    frames = benchmark.extra_info["per"] = sized(2100, 103)
    settings = {"frames": frames, "init_random_frames": 100, "batch_size": WIDTH, "lr": 1e-3}
    settings["device"] = str(device)
    if library == "rlkit":
        settings |= PLAIN_SAC | {"hidden_sizes": (WIDTH, WIDTH)}
        train = partial(ours, benchmark, tmp_path_factory, sac, "Pendulum-v1", **settings)
    else:
        train = partial(script.train, "Pendulum-v1", **settings, width=WIDTH)
    time_training(benchmark, train, (frames, frames - 100))


def test_ppo_training(benchmark, device, tmp_path_factory):
    """The native CartPole with 2x64 networks, and four epochs of four minibatches."""
    benchmark.group = "PPO training"
    envs, steps = sized(16_384, 4), sized(32, 4)
    settings = {"num_envs": envs, "steps": steps, "frames": sized(60, 2) * envs * steps}
    settings |= {"epochs": 4, "minibatch_size": envs * steps // 4, "hidden_sizes": (64, 64)}
    settings |= {"lr": 3e-3, "backend": "native", "device": str(device)}
    benchmark.extra_info["per"] = settings["frames"]
    train = partial(ours, benchmark, tmp_path_factory, ppo, "CartPole-v1", **settings)
    time_training(benchmark, train, ppo_work(settings))
