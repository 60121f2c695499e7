"""`Run` around a recipe that has no collector."""

import csv
import json
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from rlkit.modules import MLP, QValueActor
from rlkit.recipes import load_policy
from rlkit.specs import Categorical
from rlkit.training import Learner, Run, RunConfig
from rlkit.training.run import score


@dataclass(kw_only=True)
class Config(RunConfig):
    algorithm = "bc"
    curve_points = 2

    updates: int = 10


class Imitate(nn.Module):
    """Push the cart the way that the pole falls."""

    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, td):
        expert = (td["observation"][:, 2:].sum(1) > 0).long()
        values = self.policy(td.copy())["action_value"]
        return TensorDict(loss=nn.functional.cross_entropy(values, expert))


def make_policy(config):
    return QValueActor(MLP(4, 2, []), Categorical(2))


def train(config, seen):
    with Run(config) as run:
        policy = make_policy(config)
        learner = Learner(Imitate(policy), torch.optim.Adam(policy.parameters(), 0.1))
        for number in run.updates(config.updates, learner, policy):
            seen.append((number, run.remaining))
            run.log(learner.step(TensorDict(observation=torch.randn(64, 4), batch_size=[64])))
        return run.finish(dataset="none")


def test_a_run_without_a_collector_counts_updates(tmp_path, monkeypatch):
    config = Config(env="CartPole-v1", backend="native", out=str(tmp_path), eval_episodes=3)
    summary = train(config, seen := [])
    assert seen == [(n, pytest.approx(1 - n / 10)) for n in range(10)]
    assert (summary["frames"], summary["updates"], summary["dataset"]) == (0, 10, "none")
    assert summary["eval_length"] == summary["eval_return"]  # CartPole pays 1 a step.
    assert not {"frames", "num_envs"} & set(json.loads((tmp_path / "config.json").read_text()))
    with (tmp_path / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["updates"]) for row in rows] == list(range(1, 11))
    assert [row["updates"] for row in rows if row["eval_return"]] == ["5", "10"]

    recipe = SimpleNamespace(Config=Config, make_policy=make_policy)
    monkeypatch.setattr("rlkit.recipes.registry.find_recipe", lambda name: recipe)
    policy, saved = load_policy(tmp_path)
    assert score(saved, policy, 3, saved.eval_seed).mean() == summary["eval_return"]
