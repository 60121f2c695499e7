import csv
from statistics import median

import pytest

from rlkit.cli import main
from rlkit.collectors import evaluate
from rlkit.envs import PointCircleEnv
from rlkit.recipes import load_policy, ppo, ppo_lag

TINY = {"frames": 800, "num_envs": 2, "epochs": 1, "eval_episodes": 2, "compile": False}


@pytest.mark.parametrize("multiplier", ["pid", "gradient"])
def test_the_multiplier_rises_above_the_limit_and_costs_are_reported(multiplier, tmp_path, capsys):
    changes = {"multiplier": multiplier, "cost_limit": 0.0, "out": str(tmp_path)}
    summary = ppo_lag.train(ppo_lag.defaults("PointCircle-v0", **TINY, **changes))
    with (tmp_path / "metrics.csv").open() as file:
        first, *_, last = csv.DictReader(file)
    assert float(first["multiplier"]) == pytest.approx(0.001)
    assert float(last["multiplier"]) > 0.03
    assert first["train_cost"] == ""  # No episode has ended.
    assert float(last["train_cost"]) > 0
    policy, config = load_policy(tmp_path)
    again = evaluate(config.make_env(2), policy, 2, seed=config.eval_seed)
    assert summary["eval_cost"] == again["cost"].mean()
    assert summary["eval_return"] == again["return"].mean()
    assert "eval_reward" not in summary
    assert main(["eval", str(tmp_path)]) == 0
    assert f"Mean cost of 2 episodes: {summary['eval_cost']:.2f}" in capsys.readouterr().out


def test_an_env_without_a_cost_is_refused():
    with pytest.raises(ValueError, match="--speed-limit"):
        ppo_lag.make_collector(ppo_lag.defaults("Pendulum-v1"))


def medians(recipe, env, folder, **changes):
    summaries = [
        recipe.train(recipe.defaults(env, seed=seed, out=f"{folder}/{seed}", **changes))
        for seed in range(3)
    ]
    return [median(summary[name] for summary in summaries) for name in ("eval_return", "eval_cost")]


@pytest.mark.slow
def test_it_stays_between_the_walls_where_ppo_does_not(tmp_path):
    env, limit = PointCircleEnv(batch_size=20), ppo_lag.defaults("PointCircle-v0").cost_limit
    scripted = evaluate(env, env.scripted_policy, 100, seed=0)["return"].mean().item()
    reward, cost = medians(ppo_lag, "PointCircle-v0", tmp_path / "safe")
    assert cost <= 1.1 * limit
    assert reward >= 0.8 * scripted
    assert medians(ppo, "PointCircle-v0", tmp_path / "plain")[1] >= 3 * limit


@pytest.mark.slow
def test_the_cheetah_keeps_to_its_speed_limit_where_ppo_does_not(tmp_path):
    reward, cost = medians(ppo_lag, "HalfCheetah-v5", tmp_path / "safe")
    assert cost <= 27.5
    assert reward >= 2000
    assert medians(ppo, "HalfCheetah-v5", tmp_path / "plain", speed_limit=3.2)[1] >= 75
