import csv
from statistics import median

import pytest
import torch

from rlkit._workers.pool import Pool
from rlkit.cli import main
from rlkit.recipes import impala, load_policy

SMALL = {
    "frames": 96, "num_envs": 4, "steps": 4, "hidden_sizes": (8,), "eval_episodes": 2,
    "compile": False, "progress": False, "backend": "gymnasium", "start_method": "fork",
    "normalize_observations": True,
}  # fmt: skip


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_run_repeats_and_is_scored_without_workers(env, tmp_path, monkeypatch, capsys):
    runs = [tmp_path / name for name in "ab"]
    for run in runs:
        summary = impala.train(impala.defaults(env, **SMALL, queue_size=2, out=str(run)))
    assert (summary["frames"], summary["updates"]) == (96, 6)
    with (runs[0] / "metrics.csv").open() as file:
        assert [float(row["policy_lag"]) for row in csv.DictReader(file)] == [0, 1, 2, 2, 2, 2]

    monkeypatch.setattr(Pool, "__init__", None)
    first, second = (load_policy(run)[0] for run in runs)
    assert all(map(torch.equal, first.parameters(), second.parameters()))
    assert first.transform[-1].statistics().count >= 96 + 4
    main(["eval", str(runs[0])])
    assert capsys.readouterr().out.split()[-1] == f"{summary['eval_return']:.2f}"


def test_the_workers_get_equal_shares():
    with pytest.raises(ValueError, match="num_workers=3 must divide num_envs=64"):
        impala.defaults("CartPole-v1", num_workers=3)


@pytest.mark.slow
def test_it_learns_cartpole(tmp_path):
    returns = []
    for seed in range(3):
        config = impala.defaults("CartPole-v1", seed=seed, out=str(tmp_path / str(seed)))
        returns.append(impala.train(config)["eval_return"])
    assert median(returns) >= 475
