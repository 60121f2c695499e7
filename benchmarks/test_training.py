"""Whole training runs, beside Stable-Baselines3 and the hand-written scripts in baselines/.

All sides have the same networks and simulator: EnvPool for PPO, with a thread for each core on
HalfCheetah, and Gymnasium for SAC. Each case checks its frames and updates. The time is that of
training: compiling is reported apart, and evaluation is left out. The cases that time a whole
process leave out nothing.
"""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness.conditions import count_only, now, sized
from rlkit.recipes import ppo, sac

CARTPOLE = {  # As in rl-baselines3-zoo.
    "frames": sized(100_000, 256), "num_envs": 8, "steps": 32, "epochs": 20, "minibatch_size": 256,
    "lr": 1e-3, "gamma": 0.98, "lmbda": 0.8, "anneal_clip": True,
}  # fmt: skip
CHEETAH = {
    "frames": sized(20_480, 64), "num_envs": 8, "steps": sized(256, 8), "epochs": 10,
    "minibatch_size": 64, "lr": 3e-4, "gamma": 0.99, "lmbda": 0.95, "anneal_clip": False,
}  # fmt: skip
PPO = {"CartPole-v1": CARTPOLE, "HalfCheetah-v5": CHEETAH}
LIBRARIES = ["rlkit", "sb3", "script"]


def stable_baselines():
    pytest.importorskip("stable_baselines3")
    from benchmarks.baselines import stable_baselines

    return stable_baselines


def time_training(benchmark, train, work):
    """`train()` returns the frames, the updates and the seconds of training."""

    def one_run():
        start = now()
        frames, updates, seconds, *_ = train()
        count_only(seconds, since=start)
        return frames, updates

    assert benchmark.pedantic(one_run, rounds=3) == work


def ours(benchmark, folders, recipe, env, **settings):
    out = str(folders.mktemp("run"))
    summary = recipe.train(
        recipe.defaults(env, out=out, eval_episodes=1, progress=False, **settings)
    )
    assert summary["compiled"]
    benchmark.extra_info.setdefault("compile_seconds", summary["compile_seconds"])
    return summary["frames"], summary["updates"], summary["train_seconds"]


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("env", PPO)
def test_ppo(benchmark, env, library, tmp_path_factory):
    benchmark.group = f"PPO on {env}"
    pytest.importorskip("envpool")
    settings, normalize = PPO[env], env != "CartPole-v1"

    def train():
        if library == "sb3":
            return stable_baselines().ppo(env, **settings, normalize=normalize)
        if library == "script":
            from benchmarks.baselines.ppo import train

            return train(env, **settings, normalize=normalize)
        plain = {"recompute_advantage": False, "log_std_init": -0.5, "backend": "envpool"}
        return ours(benchmark, tmp_path_factory, ppo, env, **settings, **plain)

    size = settings["num_envs"] * settings["steps"]
    frames = math.ceil(settings["frames"] / size) * size
    time_training(
        benchmark, train, (frames, frames * settings["epochs"] // settings["minibatch_size"])
    )


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("width", [256, 64])
def test_sac(benchmark, width, library, tmp_path_factory):
    """One env, and an update after each step. The batch is as large as a layer is wide."""
    benchmark.group = f"SAC on Pendulum, 2x{width}"
    frames = sized(1100, 103)
    settings = {"frames": frames, "init_random_frames": 100, "batch_size": width, "lr": 1e-3}

    def train():
        if library == "sb3":
            return stable_baselines().sac("Pendulum-v1", **settings, width=width)
        if library == "script":
            from benchmarks.baselines.sac import train

            return train("Pendulum-v1", **settings, width=width)
        plain = {"num_envs": 1, "steps": 1, "n_step": 1, "updates_per_frame": 1, "anneal_lr": False}
        plain |= {
            "hidden_sizes": (width, width),
            "backend": "gymnasium",
            "gamma": 0.99,
            "tau": 0.005,
        }
        return ours(benchmark, tmp_path_factory, sac, "Pendulum-v1", **settings, **plain)

    time_training(benchmark, train, (frames, frames - 100))


def run_python(folder, *arguments, **variables):
    import rlkit

    paths = os.pathsep.join(str(Path(file).parents[1]) for file in (rlkit.__file__, __file__))
    # The peers were compiled to bytecode when they were installed, so a checkout may be too.
    variables = os.environ | {"PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": ""} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=folder, env=variables, check=True, capture_output=True
    ).stdout


@pytest.mark.benchmark(group="PPO on CartPole as a whole process")
@pytest.mark.parametrize("way", ["warm", "cold", "sb3"])
def test_process(benchmark, way, tmp_path_factory):
    """From the command to its end, with imports, compiling and 100 episodes of evaluation."""
    pytest.importorskip("envpool")
    if way == "sb3":
        stable_baselines()

    def run():
        folder = tmp_path_factory.mktemp("process")
        if way == "sb3":
            script = "from benchmarks.baselines.stable_baselines import ppo; "
            script += f"print(list(ppo('CartPole-v1', **{CARTPOLE}, episodes=100)[:2]))"
            return json.loads(run_python(folder, "-c", script).splitlines()[-1])
        caches = ["TORCHINDUCTOR_CACHE_DIR", "NUMBA_CACHE_DIR", "TMPDIR"] if way == "cold" else []
        command = "rlkit", "train", "ppo", "CartPole-v1", "--frames", str(CARTPOLE["frames"])
        run_python(folder, "-m", *command, "--out", "run", **dict.fromkeys(caches, str(folder)))
        summary = json.loads((folder / "run" / "summary.json").read_text())
        assert summary["compiled"]
        benchmark.extra_info["compile_seconds"] = summary["compile_seconds"]
        return [summary["frames"], summary["updates"]]

    work = benchmark.pedantic(run, rounds=2, warmup_rounds=int(way == "warm"))
    batches = math.ceil(CARTPOLE["frames"] / 256)
    assert work == [batches * 256, batches * CARTPOLE["epochs"]]


@pytest.mark.benchmark(group="Importing")
@pytest.mark.parametrize("modules", ["rlkit.envs,rlkit.objectives", "torch,tensordict"])
def test_import(benchmark, modules, tmp_path):
    script = f"import sys, {modules}; print('tensordict' in sys.modules)"
    output = benchmark.pedantic(run_python, (tmp_path, "-c", script), rounds=7, warmup_rounds=1)
    assert output.strip() == b"True"
