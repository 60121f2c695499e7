"""PPO on CartPole at the settings of rl-baselines3-zoo, beside Stable-Baselines3.

Both sides take 391 batches of 256 frames and make 7,820 updates of the same networks. The time is
that of training: compiling is reported apart, and imports and evaluation are left out.
"""

import time

import pytest

from rlkit.recipes import ppo

pytestmark = pytest.mark.benchmark(group="PPO, 100k frames of CartPole", timer=lambda: Clock.now())
FRAMES, UPDATES = 391 * 256, 391 * 20


class Clock:
    """The benchmark's timer. It can be set back by the time that is not training."""

    left_out = 0.0

    @classmethod
    def now(cls):
        return time.perf_counter() - cls.left_out


@pytest.mark.parametrize("backend", ["envpool", "gymnasium"])
def test_rlkit(benchmark, backend, tmp_path_factory, capsys):
    pytest.importorskip(backend)
    compiling = []

    def train():
        out, start = str(tmp_path_factory.mktemp("run")), time.perf_counter()
        config = ppo.defaults(
            "CartPole-v1", backend=backend, out=out, eval_episodes=1, progress=False
        )
        summary = ppo.train(config)
        Clock.left_out += time.perf_counter() - start - summary["train_seconds"]
        compiling.append(round(summary["compile_seconds"], 1))
        return summary

    summary = benchmark.pedantic(train, rounds=3)
    assert (summary["frames"], summary["updates"], summary["compiled"]) == (FRAMES, UPDATES, True)
    benchmark.extra_info["compile_seconds"] = compiling[0]
    with capsys.disabled():
        print(f" rlkit on {backend} compiled for {compiling} s in its rounds", end=" ")


def test_stable_baselines3(benchmark):
    sb3 = pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.env_util import make_vec_env

    def build():
        config = ppo.defaults("CartPole-v1")
        model = sb3.PPO(
            "MlpPolicy",
            make_vec_env("CartPole-v1", config.num_envs),
            n_steps=config.steps,
            batch_size=config.minibatch_size,
            n_epochs=config.epochs,
            gamma=config.gamma,
            gae_lambda=config.lmbda,
            learning_rate=lambda remaining: config.lr * remaining,
            clip_range=lambda remaining: config.clip_epsilon * remaining,
            device="cpu",
            seed=0,
        )
        return (model,), {}

    model = benchmark.pedantic(lambda model: model.learn(100_000), setup=build, rounds=3)
    assert (model.num_timesteps, model._n_updates) == (FRAMES, UPDATES)
