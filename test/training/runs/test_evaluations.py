"""Keeping the best policy, and stopping at a return."""

from dataclasses import replace

import pytest
import torch

from rlkit.recipes import load_policy, ppo, ppo_lag
from rlkit.training import SavedRun, load
from rlkit.training.runs.evaluations import Evaluations
from rlkit.training.runs.history import History
from rlkit.training.runs.scores import play


def weights(policy):
    return torch.cat([weight.flatten() for weight in policy.parameters()])


@pytest.fixture
def script(monkeypatch):
    """`script(returns)` makes the evaluation after each batch of 16 frames give its return."""

    def install(returns):
        def scripted(self, policy, episodes, kind, act_by):
            value = returns[self._history.done // 16 - 1]
            return {"eval_return": value[episodes > 5] if isinstance(value, tuple) else value}

        monkeypatch.setattr(Evaluations, "_play", scripted)

    return install


def test_the_best_policy_is_kept_beside_the_last_through_a_crash(
    tiny, script, at_frame, assert_same_run
):
    script([1, 5, 5, 2, 4, 0, 0, 3])
    options = {"keep_best": True, "resume": True, "eval_episodes": 3}
    whole, parts, early, plain = (tiny(out=out, **options) for out in "abcd")
    summary = ppo.train(whole)
    ppo.train(replace(early, keep_best=False), lambda row: row["frames"] == 48)
    ppo.train(replace(plain, keep_best=False))
    best, config = load_policy(whole.out)
    assert summary["best_frames"] == 48
    assert weights(best).equal(weights(load_policy(early.out)[0]))
    assert summary["eval_return"] == play(config, best, 3, config.eval_seed)["return"].mean()
    load(SavedRun(whole.out).checkpoint, last_policy=best)
    assert weights(best).equal(weights(load_policy(plain.out)[0]))

    at_frame(96, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ppo.train(parts)
    assert weights(load_policy(parts.out)[0]).equal(weights(load_policy(early.out)[0]))
    ppo.train(parts)
    assert_same_run(whole.out, parts.out)


def test_the_best_policy_is_scored_on_other_episodes_than_chose_it(tiny):
    config, rows = tiny(env="Pendulum-v1", keep_best=True, frames=32, max_episode_steps=5), []
    summary = ppo.train(config, rows.append)
    best = max(rows, key=lambda row: row["eval_return"])
    assert summary["best_frames"] == best["frames"]
    assert summary["eval_return"] != best["eval_return"]


def test_a_run_stops_at_a_return_that_more_episodes_confirm(tiny, script):
    script([1, (9, 2), (7, 6), 1, 8, 1, 1, 1])
    config, rows = tiny(stop_at_return=6, resume=True, eval_episodes=6), []
    summary = ppo.train(config, rows.append)
    assert [row["eval_return"] for row in rows] == [1, 2, 6]
    assert (summary["frames"], summary["stopped_early"]) == (48, True)
    assert ppo.train(config, pytest.fail) == summary
    assert ppo.train(replace(config, stop_at_return=7))["frames"] == 80
    assert ppo.train(replace(config, stop_at_return=None))["frames"] == 128


def test_a_policy_within_the_cost_limit_beats_a_higher_return_beyond_it():
    config = ppo_lag.defaults("PointCircle-v0", cost_limit=10, keep_best=True, stop_at_return=5)
    evaluations, policy = Evaluations(config, History()), torch.nn.Linear(1, 1)
    scores = [{"eval_return": r, "eval_cost": c} for r, c in [(9, 30), (1, 20), (6, 9), (9, 11)]]
    assert [evaluations.keep_if_best(policy, each) for each in scores] == [True, True, True, False]
    assert list(map(evaluations.reaches_goal, scores)) == [False, False, True, False]
