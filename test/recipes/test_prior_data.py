"""`--prior-data`: a dataset as half of every batch."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rlkit.cli import main
from rlkit.data import save_dataset
from rlkit.envs import CartPoleEnv, GymEnv, NormalizeAction, PendulumEnv, TransformedEnv, VecNorm
from rlkit.recipes import load_policy, sac
from rlkit.recipes.common.registry import find_recipe
from rlkit.training import Learner

PENDULUM, CARTPOLE = "Pendulum-v1", "CartPole-v1"


class Dial(gymnasium.Env):
    """Three steps in large units. It shows the last action, and pays `prize` at a time limit."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = gymnasium.spaces.Box(1000, 2000, (1,), np.float32)

    def __init__(self, mark=0.0, prize=0.0, choices=0):
        self.mark, self.prize = mark, prize
        if choices:
            self.action_space = gymnasium.spaces.Discrete(choices)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([self.mark, 0, 0]), {}

    def step(self, action):
        self.time += 1
        seen = np.float32([self.mark, self.time, np.sum(action)])
        return seen, self.prize * (self.time == 3), False, self.time == 3, {}


@pytest.fixture
def updates(monkeypatch):
    """The loss and the batch of every update."""
    seen, step = [], Learner.step

    def spy(self, batch):
        seen.append((self.loss, batch))
        return step(self, batch)

    monkeypatch.setattr(Learner, "step", spy)
    return seen


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """Settings whose prior data comes from random actions in `source`."""
    monkeypatch.setattr("rlkit.training.runs.run.plot_curve", lambda *arguments: None)
    spec = gymnasium.envs.registration.EnvSpec("Dial-v0", Dial)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)

    def make(algorithm, env, source, **changes):
        save_dataset(source.rollout(30, break_when_any_done=False), tmp_path / "data")
        settings = {
            "frames": 48, "num_envs": 2, "steps": 8, "hidden_sizes": (8,), "batch_size": 32,
            "init_random_frames": 16, "updates_per_frame": 0.125, "eval_episodes": 1,
            "compile": False, "progress": False, "max_episode_steps": 5, "n_step": 1,
            "out": str(tmp_path / "run"), "prior_data": str(tmp_path / "data"),
        }  # fmt: skip
        return find_recipe(algorithm).defaults(env, **settings | changes)

    return make


def train(config):
    return find_recipe(config.algorithm).train(config)


def dial(**options):
    return GymEnv(Dial(**options))


@pytest.mark.parametrize("algorithm", ["sac", "td3", "ddpg", "redq", "tqc", "crossq", "dqn"])
def test_half_of_every_batch_is_prior_and_only_values_have_layer_norm(tiny, updates, algorithm):
    kind = {"choices": 2} if algorithm == "dqn" else {}
    source, changes = dial(mark=1.0, **kind), {"prioritized": algorithm == "td3"}
    train(tiny(algorithm, "Dial-v0", source, env_kwargs=kind, **changes))
    assert len(updates) == 4
    for _, batch in updates:
        assert batch["observation"][:, 0].tolist() == [0] * 16 + [1] * 16
    for name, network in updates[0][0].named_children():
        layers = [type(layer).__name__ for layer in network.modules()]
        normalised = "LayerNorm" in layers or "_MemberNorm" in layers
        assert normalised == ("critics" in name or "value_network" in name)


def test_both_halves_have_the_same_actions_stacks_and_flags(tiny, updates):
    train(tiny("sac", "Dial-v0", dial(), frame_stack=2, observe=(1, 2)))
    batch = torch.cat([batch for _, batch in updates])
    before, _, time, _ = batch["observation"].unbind(-1)
    *kept, next_time, taken = batch["next", "observation"].unbind(-1)
    assert_close(batch["action"][:, 0], (taken - 1500) / 500)
    assert (before.tolist(), next_time.tolist()) == (
        (time - 1).relu().tolist(),
        (time + 1).tolist(),
    )
    assert torch.stack(kept, -1).equal(batch["observation"][:, 2:])
    assert batch["next", "done"][:, 0].equal(next_time == 3)
    assert not batch["next", "terminated"].any()


def test_actions_that_were_stored_from_minus_one_to_one_keep_their_meaning(tiny, updates):
    source = TransformedEnv(dial(), NormalizeAction())
    train(tiny("sac", "Dial-v0", source, action_scale="unit"))
    batch = updates[-1][1]
    assert_close(batch["action"][:, 0], (batch["next", "observation"][:, 2] - 1500) / 500)


@pytest.mark.parametrize("clip_rewards", [False, True])
def test_both_halves_have_the_same_rewards(tiny, updates, clip_rewards):
    options = {"env_kwargs": {"prize": 50.0}, "clip_rewards": clip_rewards}
    train(tiny("sac", "Dial-v0", dial(prize=50.0), **options))
    own, prior = updates[-1][1]["next", "reward"].chunk(2)
    assert own.max() == prior.max() == pytest.approx(3**0.5, rel=0.25)


def test_what_only_the_prior_data_shows_is_learned_from(tiny, updates):
    """A sparse reward must not be scaled to zero, nor an observation be taken for a constant."""
    kind = {"choices": 2}
    source = dial(mark=1.0, prize=1e-3, **kind)
    config = tiny("dqn", "Dial-v0", source, env_kwargs=kind, distribution="c51")
    train(config)
    loss, batch = updates[-1]
    prize = batch["next", "reward"].max()
    assert prize == pytest.approx(6**0.5, rel=0.3)
    assert prize < loss.support[-1] < 1.2 * prize
    scaler = next(layer for layer in loss.modules() if hasattr(layer, "std"))
    assert (scaler.mean[0], scaler.std[0]) == (0.5, 0.5)


def test_the_command_trains_and_the_policy_does_not_need_the_data(tiny, tmp_path):
    config = tiny("sac", PENDULUM, PendulumEnv())
    flags = f"--prior-data {config.prior_data} --out {config.out} --frames 32 --no-compile"
    flags += " --init-random-frames 16 --eval-episodes 1 --max-episode-steps 5 --no-progress"
    assert main(["train", "sac", PENDULUM, *flags.split()]) == 0
    (tmp_path / "data").rename(tmp_path / "gone")
    assert load_policy(config.out)[0].predict(np.zeros(3, np.float32)).shape == (1,)


def test_a_run_does_not_resume_on_other_data(tiny, tmp_path):
    config = tiny("sac", PENDULUM, PendulumEnv())
    train(config)
    (tmp_path / "data").rename(tmp_path / "gone")
    save_dataset(PendulumEnv().rollout(31, break_when_any_done=False), config.prior_data)
    with pytest.raises(ValueError, match="prior data with the fingerprint"):
        train(replace(config, frames=64, resume=True))


@pytest.mark.parametrize(
    ("env", "source", "changes", "message"),
    [
        (PENDULUM, CartPoleEnv, {}, r'"observation".* shape \(4,\) in the dataset.* Pendulum-v1'),
        (CARTPOLE, PendulumEnv, {}, r'"observation".* shape \(3,\) in the dataset'),
        (PENDULUM, dial, {}, r'"action" is .* of the dataset.*--clip-actions'),
        (PENDULUM, PendulumEnv, {"batch_size": 7}, "must be even"),
        (PENDULUM, PendulumEnv, {"episodic_life": True}, "Turn episodic_life off"),
        (PENDULUM, PendulumEnv, {"prior_data": None, "clip_actions": True}, "describe prior_data"),
    ],
)
def test_data_that_does_not_fit_is_refused_before_a_folder_is_made(
    tiny, tmp_path, env, source, changes, message
):
    with pytest.raises(ValueError, match=message):
        train(tiny("sac", env, source(), **changes))
    assert not (tmp_path / "run").exists()


def test_a_normaliser_in_the_env_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(sac.Config, "make_transforms", lambda self, env: [VecNorm(["observation"])])
    with pytest.raises(ValueError, match="A VecNorm changes as the run goes on"):
        train(tiny("sac", PENDULUM, PendulumEnv()))
