"""Every recipe in the registry, and each of its variants, on two ranks."""

import os
import signal
import traceback
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

from rlkit.data import save_dataset
from rlkit.envs import PendulumEnv
from rlkit.recipes import ALGORITHMS, observed
from rlkit.recipes.common.registry import find_recipe
from rlkit.training import Run, all_gather, read_checkpoint
from rlkit.training.checkpoints import folder as checkpoint_folder
from rlkit.training.distributed.ranks import join

ONLINE = [name for name in ALGORITHMS if hasattr(find_recipe(name), "make_collector")]
# A recipe has Pendulum and the tiny settings, unless it needs others.
NEEDS = {
    "dqn": {"env": "CartPole-v1"},
    "impala": {"start_method": "fork", "normalize_observations": False},
    "mappo": {"env": "Navigation-v0"},
    "ppo-lag": {"env": "PointCircle-v0", "cost_key": None, "cost_limit": 0.0, "window": 6},
    "pqn": {"env": "CartPole-v1"},
    "qmix": {"env": "mpe2/simple_spread_v4", "backend": "auto"},
}
VARIANTS = {
    "dqn noisy": {"noisy": True, "distribution": "c51", "prioritized": True, "dueling": True},
    "dqn recurrent": {"recurrent": "gru", "memory_size": 4, "seq_len": 4, "burn_in": 2},
    "ppo recurrent": {"recurrent": "lstm", "seq_len": 4},
    "ppo rnd": {"rnd": True},
    "sac droq": {"network": "droq"},
    "sac her": {"env": "Reach-v0", "backend": "gymnasium", "her": True, "goal_distance": 0.1},
    "sac prior-data": {"prior_data": "data"},
    "sac recurrent": {"recurrent": "lstm", "memory_size": 4, "seq_len": 4, "burn_in": 2},
    "sac simba": {"network": "simba"},
}
CASES = [*ONLINE, *VARIANTS]


class Reach(gymnasium.Env):
    box = gymnasium.spaces.Box(-9, 9, (1,), np.float64)
    observation_space = gymnasium.spaces.Dict(achieved_goal=box, desired_goal=box)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    replay_safe = True

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 1))
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place = self.place + action
        reward = float(abs(self.place - self.goal)[0] < 0.1) - 1
        return {"achieved_goal": self.place, "desired_goal": self.goal}, reward, False, False, {}


@pytest.fixture
def settings(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = gymnasium.envs.registration.EnvSpec("Reach-v0", Reach)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    save_dataset(PendulumEnv().rollout(20), "data")

    def make(case, out, **changes):
        name = case.split()[0]
        own = {"env": "Pendulum-v1", "max_episode_steps": 5, **NEEDS.get(name, {})}
        return tiny(name, out=out, **own | VARIANTS.get(case, {}) | changes)

    return make


def train(config, **changes):
    return find_recipe(config.algorithm).train(replace(config, **changes))


@pytest.fixture(scope="module")
def trained():
    """By case, its folder and any tracebacks. One job trains them all, for the first test."""
    return {}


def without_episodes(policy):
    return {key: value for key, value in policy.items() if "_extra" not in key}


@pytest.mark.parametrize("case", CASES)
def test_the_ranks_play_apart_and_stay_equal(case, trained, job, settings, run_contents):
    def batches(run, collector, *parts, known=Run.batches, **others):
        for turn, batch in enumerate(known(run, collector, *parts, **others)):
            if not turn:
                seen = [batch[key][:, 0].flatten() for key in observed(collector.env)]
                assert not torch.equal(*all_gather(torch.cat(seen))), "The envs have one seed."
            yield batch

    def work(rank):
        Run.batches = batches
        with join("cpu"):
            for each in CASES:
                try:
                    train(settings(each, each, frames=64))
                except Exception:
                    Path(f"{each} {rank}.txt").write_text(traceback.format_exc())

    if not trained:
        trained.update(outcomes=job(work), folder=Path.cwd())
    errors = [path.read_text() for path in trained["folder"].glob(f"{case} ?.txt")]
    assert not errors, errors[0]
    assert trained["outcomes"] == ["ok", "ok"]
    found = run_contents(folder := trained["folder"] / case)
    assert (found["summary"]["frames"], found["summary"]["updates"] > 0) == (64, True)
    assert found["checkpoint", "learner"] == found["1", "learner"]
    assert without_episodes(found["checkpoint", "policy"]) == without_episodes(found["1", "policy"])
    assert [row["episodes"] for row in found["metrics"]] == ["4", "8"]
    if case == "ppo-lag":
        assert read_checkpoint(folder / "checkpoint")["learner"]["loss"]["episodes"] == 12
    if case == "ppo rnd":
        first, second = (without_episodes(found[n, "bonus"]) for n in ("checkpoint", "1"))
        assert first == second


@pytest.mark.parametrize("name", sorted({*ALGORITHMS} - {*ONLINE}))
def test_a_recipe_that_learns_from_a_dataset_refuses(name, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "2")
    recipe = find_recipe(name)
    with pytest.raises(ValueError, match=f"{name} does not train on several ranks"):
        recipe.train(recipe.defaults("", dataset=str(tmp_path), out=str(tmp_path / "run")))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "case",
    [each if each == "ppo" else pytest.param(each, marks=pytest.mark.slow) for each in CASES],
)
def test_a_job_resumes_exactly_after_a_signal_and_after_a_kill(
    case, job, settings, at_frame, assert_same_run, run_contents
):
    options = {"frames": 192, "resume": True, "compile": case in ("crossq", "ppo rnd", "td3")}
    whole, parts = (settings(case, out, **options) for out in ("a", "b"))
    assert job(lambda rank: train(whole)) == ["ok", "ok"]

    def terminated(rank):
        if rank:
            at_frame(64, lambda: signal.raise_signal(signal.SIGTERM))
        train(parts)

    assert all("SystemExit: 143" in outcome for outcome in job(terminated))

    def killed_between_the_ranks_saves(rank):
        def die(*arguments):
            os.kill(os.getpid(), signal.SIGKILL)

        if not rank:
            at_frame(128, lambda: setattr(checkpoint_folder, "commit", die))
        train(parts, checkpoint_seconds=1e-9)

    first, second = job(killed_between_the_ranks_saves)
    assert (first, "Rank 1 lost contact" in second) == (-signal.SIGKILL, True)
    assert sorted(os.listdir(Path(parts.out, "ranks"))) == ["1-2", "1-3"]
    at_frame(96, lambda: 1 / 0)  # It must not go back further than it has to.
    assert job(lambda rank: train(parts)) == ["ok", "ok"]
    assert_same_run(whole.out, parts.out)
    found = run_contents(parts.out)
    assert found["checkpoint", "learner"] == found["1", "learner"]
