"""A run that meets an env's error, a value that is not finite, or a full disk."""

import errno
import os
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

from rlkit.recipes import load_policy
from rlkit.recipes.common.registry import find_recipe
from rlkit.training import Learner, SavedRun, read_checkpoint
from rlkit.training.checkpoints import saving
from rlkit.training.runs.recovery import change_settings, stored_settings

pytestmark = pytest.mark.filterwarnings("ignore:.*new episodes start")


class Fragile(gymnasium.Env):
    """Its observations blow up from step 27 on, and the step after those fails."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, fault=None):
        self.fault, self.steps = fault, 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(2, "f4"), {}

    def step(self, action):
        self.steps += 1
        size = 1e15 if self.fault and self.steps >= 27 else 1
        if self.fault and self.steps == 30:
            size = {"nan": lambda: np.nan, "error": lambda: 1 / 0, "exit": lambda: os._exit(1)}
            size = size[self.fault]()
        return size * self.np_random.random(2, "f4"), float(action[0]), False, False, {}


def train(config, callback=None, **changes):
    return find_recipe(config.algorithm).train(replace(config, **changes), callback)


def tensors(folder, name):
    state = read_checkpoint(Path(folder, "checkpoint"), name)[name]
    return {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize(
    ("algorithm", "fault", "changes"),
    [
        ("ppo", "nan", {}),
        ("sac", "error", {}),
        pytest.param("ppo", "exit", {"num_workers": 2}, marks=pytest.mark.slow),
        ("impala", "exit", {"start_method": "fork"}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_an_envs_error_saves_the_state_after_the_last_whole_turn(tiny, algorithm, fault, changes):
    if "start_method" in changes and sys.platform != "linux":
        pytest.skip("forks")
    options = {"backend": "gymnasium", "max_episode_steps": 10, "resume": True, **changes}
    sound = tiny(algorithm, Fragile, "sound", **options)
    config = tiny(algorithm, Fragile, env_kwargs={"fault": fault}, **options)
    with pytest.raises((ValueError, ZeroDivisionError, RuntimeError)):
        train(config)
    done = SavedRun(config.out).state["done"]
    assert done == 48 or (algorithm == "impala" and done == 32)  # Its workers run ahead.
    train(sound, lambda row: row["frames"] == done)
    saved, expected = tensors(config.out, "policy"), tensors(sound.out, "policy")
    torch.testing.assert_close(saved, expected, rtol=0, atol=0)

    with pytest.raises(ValueError, match=r"seed is 0, not 1.*it may change lr"):
        train(config, seed=1)
    assert train(config, env_kwargs={})["frames"] == 128
    assert SavedRun(config.out).starts[-1]["changed"] == {"env_kwargs": [{"fault": fault}, {}]}


@pytest.mark.parametrize(("algorithm", "mended"), [("td3", "tau"), ("ppo", "entropy_coeff")])
def test_a_run_that_diverges_goes_back_to_good_weights_and_takes_a_lower_rate(
    tiny, algorithm, mended
):
    config = tiny(algorithm, "Pendulum-v1", lr=1e12, anneal_lr=False, checkpoint_seconds=1e-9)
    with pytest.raises(FloatingPointError):
        train(config)
    assert max(weight.abs().max() for weight in load_policy(config.out)[0].parameters()) < 10
    assert train(config, resume=True, lr=1e-3, **{mended: 0.25})["frames"] == 128
    state = read_checkpoint(Path(config.out, "checkpoint"), "learner")["learner"]
    assert state["optimizers"][0]["param_groups"][0]["lr"] == 1e-3
    assert (state["loss"] | state["target_updater"])[mended] == 0.25
    assert SavedRun(config.out).starts[-1]["changed"]["lr"] == [1e12, 1e-3]
    with pytest.raises(ValueError, match=r"lr is 0\.001, not 0\.1"):  # The failure is past.
        train(config, resume=True, lr=0.1, frames=256, **{mended: 0.25})


def test_a_value_that_is_not_finite_undoes_the_updates_of_its_turn(tiny, at_frame, monkeypatch):
    step, sound, config = Learner.step, tiny(out="sound"), tiny()
    train(sound, lambda row: row["frames"] == 48)

    def spoiled(self, batch):  # The second of the turn's two minibatches.
        return step(self, batch.set("advantage", batch["advantage"] / (self.updates != 7)))

    monkeypatch.setattr(Learner, "step", spoiled)
    with pytest.raises(FloatingPointError):
        train(config)
    torch.testing.assert_close(
        tensors(config.out, "policy"), tensors(sound.out, "policy"), rtol=0, atol=0
    )


def test_a_scheduler_goes_on_from_the_changed_rate():
    loss = torch.nn.Linear(1, 1)
    learner = Learner(loss, adam := torch.optim.Adam(loss.parameters(), 8.0))
    halving = torch.optim.lr_scheduler.LambdaLR(adam, lambda step: 0.5**step)
    change_settings(learner, {n: 1.0 for n in stored_settings(learner) if "lr" in n}, [halving])
    adam.step(), halving.step()
    assert adam.param_groups[0]["lr"] == 0.5


def test_a_callbacks_error_loses_nothing(tiny, assert_same_run, at_frame):
    whole, parts = tiny(out="whole"), tiny(out="parts")
    train(whole)
    with pytest.raises(ZeroDivisionError):
        train(parts, lambda row: 1 / (row["frames"] - 64))
    at_frame(64, pytest.fail)
    train(parts, resume=True)
    assert_same_run(whole.out, parts.out)


@pytest.mark.parametrize("room_until", [0, 32])
def test_a_buffer_that_does_not_fit_the_disk_costs_nothing_else(
    tiny, at_frame, monkeypatch, room_until
):
    write = saving.write_tensors

    def full(file, named):
        if any("buffer[" in name for name in named):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, named)

    options = {"n_step": 3, "buffer_size": 200, "frames": 64, "checkpoint_seconds": 1e-9}
    roomy, config = tiny("dqn", out="roomy", **options), tiny("dqn", **options)
    expected = train(roomy)["eval_return"]
    at_frame(room_until + 16, lambda: monkeypatch.setattr(saving, "write_tensors", full))
    with pytest.warns(UserWarning, match="has the policy and all else.*No space"):
        assert train(config)["eval_return"] == expected
    torch.testing.assert_close(tensors(config.out, "policy"), tensors(roomy.out, "policy"))

    monkeypatch.setattr(saving, "write_tensors", write)
    with pytest.warns(UserWarning, match="no room for the run's buffer"):
        train(config, resume=True, frames=96)
    buffer = read_checkpoint(Path(config.out, "checkpoint"), "buffer")["buffer"]
    assert buffer["contents"]["ring"]["written"] == room_until + 32
