import csv
import subprocess
import sys

import pytest

from rlkit.recipes import load_policy, ppo
from rlkit.training.runs.scores import play

TINY = {"frames": 32, "num_envs": 2, "steps": 8, "epochs": 2, "minibatch_size": 8}


@pytest.mark.parametrize(
    ("env", "backend"),
    [
        ("CartPole-v1", "native"),
        ("Hopper-v5", "gymnasium"),
        ("CheetahRun-v1", "envpool"),
        ("FrozenLake-v1", "gymnasium"),
        ("Blackjack-v1", "gymnasium"),
    ],
)
def test_any_kind_of_observation_trains_and_reloads(env, backend, tmp_path):
    config = ppo.defaults(
        env, **TINY, backend=backend, compile=False, out=str(tmp_path), eval_episodes=2
    )
    summary = ppo.train(config)
    assert (summary["frames"], summary["updates"]) == (32, 8)
    policy, saved = load_policy(tmp_path)
    assert saved == config
    assert play(saved, policy, 2, saved.eval_seed)["return"].mean() == summary["eval_return"]


def test_small_evaluations_score_the_policy_and_leave_training_as_it_is(tmp_path):
    settings = {**TINY, "compile": False, "eval_episodes": 2, "backend": "native"}
    plain = ppo.train(ppo.defaults("Pendulum-v1", **settings, out=str(tmp_path / "a")))
    watched = ppo.defaults("Pendulum-v1", **settings, curve_points=2, out=str(tmp_path / "b"))
    assert ppo.train(watched)["eval_return"] == plain["eval_return"]
    with (tmp_path / "b" / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["eval_return"]]
    assert [row["frames"] for row in rows] == ["16", "32"]
    last = play(watched, load_policy(tmp_path / "a")[0], 2, watched.eval_seed + 1)["return"].mean()
    assert float(rows[-1]["eval_return"]) == pytest.approx(last.item())


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("compile", [True, False])
def test_cartpole_is_solved(seed, compile, tmp_path):
    summary = ppo.train(ppo.defaults("CartPole-v1", seed=seed, compile=compile, out=str(tmp_path)))
    assert summary["compiled"] == compile
    assert summary["eval_return"] >= 475


@pytest.mark.slow
def test_halfcheetah_runs_fast_and_scores_the_same_in_a_new_process(tmp_path):
    summary = ppo.train(ppo.defaults("HalfCheetah-v5", out=str(tmp_path)))
    assert summary["backend"] == "envpool"
    assert summary["eval_return"] >= 4000
    command = [sys.executable, "-m", "rlkit", "eval", tmp_path, "--seed", "7"]
    last = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1]
    noise = summary["eval_return_std"] * (2 / summary["eval_episodes"]) ** 0.5
    assert float(last) == pytest.approx(summary["eval_return"], abs=3 * noise)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "reach"), [("HalfCheetah-v5", 4000), ("Hopper-v5", 2000), ("Walker2d-v5", 2800)]
)
def test_the_mean_of_three_seeds_runs_well(env, reach, tmp_path):
    configs = [ppo.defaults(env, seed=seed, out=str(tmp_path / str(seed))) for seed in range(3)]
    assert sum(ppo.train(config)["eval_return"] for config in configs) / 3 >= reach
