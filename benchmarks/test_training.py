"""Whole training runs, beside Stable-Baselines3, Rejax, SBX and the scripts in baselines/.

All sides have the same networks and simulator, and are pinned to one core. Each case checks its
frames and updates. The time is that of training: compiling is reported apart, and evaluation is
left out. The cases that time a whole process leave out nothing.
"""

import json
import math
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from benchmarks.harness import conditions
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
PLAIN_SAC = {
    "num_envs": 1, "steps": 1, "n_step": 1, "updates_per_frame": 1, "anneal_lr": False,
    "backend": "gymnasium", "gamma": 0.99, "tau": 0.005, "alpha_init": 1.0,
}  # fmt: skip
LIBRARIES = ["rlkit", "sb3", "script"]
JAX_PYTHON = Path(__file__).parents[1] / ".venv" / "jax" / "bin" / "python"


@pytest.fixture(autouse=True)
def _one_core():
    """XLA and EnvPool start threads, which inherit it, as other processes do."""
    if conditions.tiny or not hasattr(os, "sched_setaffinity"):
        yield
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(cores)])
    yield
    os.sched_setaffinity(0, cores)


@contextmanager
def with_jax(name, **settings):
    """A function that trains once more in a process of the JAX peers."""
    if not JAX_PYTHON.exists():
        pytest.skip("needs make .venv/.jax")
    script = Path(__file__).with_name("baselines") / "with_jax.py"
    command = [JAX_PYTHON, script, name, json.dumps(settings)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        peer.stdout.readline()  # Its start must not share the core with another side's round.

        def train():
            print(file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        yield train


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


def ppo_work(settings):
    size = settings["num_envs"] * settings["steps"]
    frames = math.ceil(settings["frames"] / size) * size
    return frames, frames * settings["epochs"] // settings["minibatch_size"]


@pytest.mark.parametrize(
    ("env", "backend", "library"),
    [
        *((env, "envpool", library) for env in PPO for library in LIBRARIES),
        *(("CartPole-v1", "gymnasium", library) for library in ("rlkit", "sb3")),
        *(("CartPole-v1", "native", library) for library in ("rlkit", "rejax")),
    ],
)
def test_ppo(benchmark, env, backend, library, tmp_path_factory):
    benchmark.group = f"PPO on {env}, {backend}"
    pytest.importorskip("envpool" if backend == "envpool" else "gymnasium")
    settings, normalize = PPO[env], env != "CartPole-v1"
    if library == "rejax":
        with with_jax("ppo", **settings) as train:
            return time_training(benchmark, train, ppo_work(settings))

    def train():
        if library == "sb3":
            return stable_baselines().ppo(env, backend, **settings, normalize=normalize)
        if library == "script":
            from benchmarks.baselines.ppo import train

            return train(env, **settings, normalize=normalize)
        plain = {"recompute_advantage": False, "log_std_init": -0.5, "backend": backend}
        plain |= {"normalize_observations": normalize, "normalize_rewards": normalize}
        return ours(benchmark, tmp_path_factory, ppo, env, **settings, **plain)

    return time_training(benchmark, train, ppo_work(settings))


@pytest.mark.parametrize("library", [*LIBRARIES, "sbx"])
@pytest.mark.parametrize("width", [256, 64])
def test_sac(benchmark, width, library, tmp_path_factory):
    """One env, and an update after each step. The batch is as large as a layer is wide."""
    benchmark.group = f"SAC on Pendulum, 2x{width}"
    frames = sized(1100, 103)
    settings = {"frames": frames, "init_random_frames": 100, "batch_size": width, "lr": 1e-3}
    if library == "sbx":
        with with_jax("sac", **settings, width=width) as train:
            return time_training(benchmark, train, (frames, frames - 100))

    def train():
        if library == "sb3":
            return stable_baselines().sac("Pendulum-v1", **settings, width=width)
        if library == "script":
            from benchmarks.baselines.sac import train

            return train("Pendulum-v1", **settings, width=width)
        plain = PLAIN_SAC | {"hidden_sizes": (width, width)}
        return ours(benchmark, tmp_path_factory, sac, "Pendulum-v1", **settings, **plain)

    return time_training(benchmark, train, (frames, frames - 100))


def run_python(folder, *arguments, **variables):
    import rlkit

    paths = os.pathsep.join(str(Path(file).parents[1]) for file in (rlkit.__file__, __file__))
    # The peers were compiled to bytecode when they were installed, so a checkout may be too.
    variables = os.environ | {"PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": ""} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=folder, env=variables, check=True, capture_output=True
    ).stdout


@pytest.mark.parametrize(
    ("backend", "library"),
    [("gymnasium", "rlkit"), ("gymnasium", "sb3"), ("native", "rlkit"), ("native", "rejax")],
)
def test_process(benchmark, backend, library, tmp_path_factory):
    """From the command to its end: imports, compiling from empty caches, and 100 evaluations."""
    benchmark.group = f"PPO on CartPole as a whole process, {backend}"
    if library == "sb3":
        stable_baselines()

    def run():
        folder = tmp_path_factory.mktemp("process")
        if library == "rejax":
            with with_jax("ppo", **CARTPOLE, episodes=100) as train:
                return train()[:2]
        if library == "sb3":
            script = "from benchmarks.baselines.stable_baselines import ppo; "
            script += (
                f"print(list(ppo('CartPole-v1', {backend!r}, **{CARTPOLE}, episodes=100)[:2]))"
            )
            return json.loads(run_python(folder, "-c", script).splitlines()[-1])
        command = ["rlkit", "train", "ppo", "CartPole-v1"]
        command += [f"--{name.replace('_', '-')}={value}" for name, value in CARTPOLE.items()]
        command += ["--no-normalize-observations", "--no-normalize-rewards"]
        command += ["--backend", backend, "--out", "run"]
        run_python(folder, "-m", *command, NUMBA_CACHE_DIR=str(folder), TMPDIR=str(folder))
        summary = json.loads((folder / "run" / "summary.json").read_text())
        assert summary["compiled"]
        benchmark.extra_info["compile_seconds"] = summary["compile_seconds"]
        return [summary["frames"], summary["updates"]]

    assert tuple(benchmark.pedantic(run, rounds=3)) == ppo_work(CARTPOLE)


@pytest.mark.benchmark(group="Importing")
@pytest.mark.parametrize("modules", ["rlkit.envs,rlkit.objectives", "torch,tensordict"])
def test_import(benchmark, modules, tmp_path):
    script = f"import sys, {modules}; print('tensordict' in sys.modules)"
    output = benchmark.pedantic(run_python, (tmp_path, "-c", script), rounds=7, warmup_rounds=1)
    assert output.strip() == b"True"
