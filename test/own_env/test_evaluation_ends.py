"""An evaluation ends on an env with no time limit, and cuts no episode that would end."""

from functools import partial

import pytest

from rlkit.cli import main
from rlkit.collectors import evaluate
from rlkit.envs import GymEnv
from rlkit.recipes import load_policy
from rlkit.testing import CountingEnv, CountingGymEnv
from rlkit.training import SavedRun
from rlkit.training.runs import scores

ENDLESS = 10**9


@pytest.fixture(autouse=True)
def _short_caps(monkeypatch):
    monkeypatch.setattr(scores, "_SHORTEST_CAP", 10)


@pytest.mark.parametrize("make", [CountingEnv, lambda length: GymEnv(CountingGymEnv(length))])
def test_evaluate_cuts_only_what_would_go_on(make):
    whole = evaluate(make((1, 9)), episodes=1, seed=3)["length"].item()
    assert not evaluate(make((1, 9)), episodes=1, seed=3, cut_at=whole)["cut"]
    result = evaluate(make((1, 9)), episodes=30, seed=0, cut_at=5)
    assert result["length"].max() == 5
    assert (result["length"][result["cut"]] == 5).all()
    assert 0 < result["cut"].sum() < (result["length"] == 5).sum()


def test_an_endless_env_is_cut_and_the_summary_says_so(train, capsys):
    summary = train("ppo", CountingGymEnv, env_kwargs={"length": ENDLESS}, eval_episodes=3)
    assert (summary["eval_cut"], summary["eval_length"]) == (3, 10)
    assert main(["eval", summary["out"]]) == 0
    assert "3 of 3 episodes did not end by themselves" in capsys.readouterr().out


def test_an_episode_that_outlasts_all_of_training_is_waited_for(train):
    summary = train("ppo", partial(CountingGymEnv, 45))
    assert (summary["eval_cut"], summary["eval_length"]) == (0, 45)


class Tiring(CountingGymEnv):
    """Its episodes have 13 steps in training. None ends in an evaluation."""

    def reset(self, *, seed=None, options=None):
        self.lengths = (13, 13) if Tiring.training else (ENDLESS, ENDLESS)
        return super().reset(seed=seed)


def test_the_cap_lies_far_above_the_longest_episode_of_training(train):
    Tiring.training = True
    summary = train("ppo", Tiring)
    Tiring.training = False
    policy, config = load_policy(summary["out"], env=Tiring)
    longest = SavedRun(summary["out"]).longest_episode()
    assert scores.play(config, policy, 1, 0, longest)["length"] == 130


def test_a_declared_time_limit_is_never_undercut(train):
    summary = train("ppo", partial(CountingGymEnv, ENDLESS), max_episode_steps=150)
    assert (summary["eval_cut"], summary["eval_length"]) == (0, 150)


def test_a_long_evaluation_shows_its_progress(capsys, monkeypatch):
    clock = iter(range(0, 10**6, 2))
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))
    evaluate(GymEnv(CountingGymEnv(ENDLESS)), episodes=2, cut_at=60, progress=True)
    assert "1/2" in capsys.readouterr().err
