"""`Run` around a recipe that has no collector."""

import csv
import json
import signal
from dataclasses import dataclass, replace

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from rlkit.modules import MLP, QValueActor
from rlkit.specs import Categorical
from rlkit.training import Learner, Run, RunConfig, SavedRun, load
from rlkit.training.runs.scores import play

SHORT = {"env": "CartPole-v1", "backend": "native", "max_episode_steps": 60}


@dataclass(kw_only=True)
class Config(RunConfig):
    algorithm = "bc"

    curve_points: int = 2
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


def train(config, seen, stop_at=None, callback=None, judge=None):
    with Run(config, callback=callback) as run:
        policy = make_policy(config)
        learner = Learner(Imitate(policy), torch.optim.Adam(policy.parameters(), 0.1))
        for number in run.updates(config.updates, learner, policy):
            seen.append((number, run.remaining))
            run.log(learner.step(TensorDict(observation=torch.randn(64, 4), batch_size=[64])))
            if number == stop_at:
                signal.raise_signal(signal.SIGTERM)
        return run.finish(judge, dataset="none")


@pytest.mark.usefixtures("tiny")
def test_a_run_without_a_collector_counts_updates(tmp_path):
    config = Config(**SHORT, out=str(tmp_path), eval_episodes=3)
    summary = train(config, seen := [])
    assert seen == [(n, pytest.approx(1 - n / 10)) for n in range(10)]
    assert (summary["frames"], summary["updates"], summary["dataset"]) == (0, 10, "none")
    assert summary["eval_length"] == summary["eval_return"]  # CartPole pays 1 a step.
    assert not {"frames", "num_envs"} & set(json.loads((tmp_path / "config.json").read_text()))
    with (tmp_path / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["updates"]) for row in rows] == list(range(1, 11))
    assert [row["updates"] for row in rows if row["eval_return"]] == ["5", "10"]

    saved = SavedRun(tmp_path)
    assert (saved.algorithm, saved.world_size, saved.summary()) == ("bc", 1, summary)
    assert saved.config(Config) == config
    assert saved.specs() is None  # It was written before any env had been made.
    load(saved.checkpoint, policy=(policy := make_policy(config)))
    assert play(config, policy, 3, config.eval_seed)["return"].mean() == summary["eval_return"]


@pytest.mark.usefixtures("tiny")
def test_it_resumes_exactly_and_can_be_extended(tmp_path, assert_same_run):
    whole = Config(**SHORT, out=str(tmp_path / "a"), eval_episodes=1)
    train(whole, expected := [])
    parts = replace(whole, out=str(tmp_path / "b"), resume=True)
    with pytest.raises(SystemExit):
        train(parts, seen := [], stop_at=6)
    train(parts, seen)
    assert seen == expected
    assert_same_run(whole.out, parts.out)
    seen.clear()
    assert train(replace(parts, updates=12), seen)["updates"] == 12
    assert [number for number, _ in seen] == [10, 11]


@pytest.mark.usefixtures("tiny")
def test_rows_and_evaluations_are_evenly_spaced_in_a_long_run(tmp_path):
    config = Config(**SHORT, out=str(tmp_path), eval_episodes=1)
    with Run(replace(config, curve_points=3)) as run:
        policy = make_policy(config)
        learner = Learner(Imitate(policy), torch.optim.SGD(policy.parameters()))
        run.note_longest(7)
        for number in run.updates(1000, learner, policy):
            run.log({"number": number})
        run.finish()
    with (tmp_path / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    steps = [*range(5, 331, 5), *range(334, 665, 5), *range(667, 998, 5), 1000]
    assert [(int(row["updates"]), float(row["number"])) for row in rows] == [
        (step, step - 1) for step in steps
    ]
    assert [row["updates"] for row in rows if row["eval_return"]] == ["334", "667", "1000"]
    assert SavedRun(tmp_path).longest_episode() == 7


@pytest.mark.usefixtures("tiny")
def test_a_callback_sees_each_row_and_ends_the_run_as_finished(tmp_path):
    config, rows = Config(**SHORT, out=str(tmp_path), eval_episodes=1, resume=True), []

    def callback(row):
        rows.append(row)
        return torch.tensor(row["updates"]) == 6

    def judge(policy):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(config, seen := [], callback=callback, judge=judge)
    summary = train(config, seen)
    assert [row["updates"] for row in rows] == [number + 1 for number, _ in seen] == [*range(1, 7)]
    assert (summary["updates"], summary["stopped_early"]) == (6, True)
    assert train(config, seen) == summary
    longer = train(replace(config, updates=12), seen, callback=len)
    assert (longer["updates"], "stopped_early" in longer) == (12, False)


def test_a_run_with_no_env_is_scored_by_its_judge_alone(tmp_path):
    def judge(policy):
        load(tmp_path / "checkpoint", policy=(saved := make_policy(None)))
        same = all(map(torch.equal, saved.parameters(), policy.parameters()))
        return {"estimated_return": 1.5, "doubts": ["few episodes"], "same": same}

    summary = train(Config(env="", out=str(tmp_path)), [], judge=judge)
    assert summary.items() >= {"estimated_return": 1.5, "same": True}.items()
    assert "eval_return" not in [*summary, *(tmp_path / "metrics.csv").read_text().split(",")]
    with pytest.raises(ValueError, match="go by evaluations on an env"):
        Run(Config(env="", keep_best=True))
