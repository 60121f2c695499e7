"""An observation named "action_mask" binds random actions as it binds actors."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlkit.collectors import Collector
from rlkit.envs import (
    ActionMask,
    CatTensors,
    Exclude,
    GymEnv,
    Rename,
    Select,
    TransformedEnv,
    check_env_specs,
)
from rlkit.modules import MLP, StochasticActor
from rlkit.recipes import ppo


class Strict(gymnasium.Env):
    """Two of five actions are legal, and any other raises."""

    def __init__(self, dtype=np.int8, key="action_mask", legal=1):
        self.dtype, self.key, self.legal = dtype, key, legal
        mask = spaces.Box(0, legal, (5,), dtype)
        self.observation_space = spaces.Dict({"observation": spaces.Box(0, 1, (2,)), key: mask})
        self.action_space = spaces.Discrete(5)

    def observe(self):
        self.mask = self.np_random.permutation([1, self.legal, 0, 0, 0]).astype(self.dtype)
        return {"observation": np.zeros(2, np.float32), self.key: self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        assert self.mask[action], "illegal"
        self.steps += 1
        return self.observe(), 1.0, self.steps == 4, False, {}


@pytest.mark.parametrize(
    "make",
    [
        lambda: GymEnv(Strict()),
        lambda: GymEnv(Strict(bool)),
        lambda: TransformedEnv(GymEnv(Strict()), Select("observation")),
        lambda: TransformedEnv(GymEnv(Strict()), CatTensors()),
        lambda: TransformedEnv(GymEnv(Strict(key="legal")), Rename("legal", "action_mask")),
    ],
)
def test_random_actions_are_legal_without_a_transform(make):
    check_env_specs(make())
    assert make().rollout(40, break_when_any_done=False).shape == (40,)


def test_random_frames_are_uniform_over_the_legal_actions():
    env = GymEnv(Strict(legal=3))
    env.set_seed(0)
    actor = StochasticActor(MLP(2, 5), env.action_spec)
    batch = next(iter(Collector(env, actor, frames_per_batch=200, init_random_frames=200)))
    assert torch.allclose(batch["action_log_prob"].exp(), torch.tensor(0.5))
    chosen = batch["action_mask"].gather(-1, batch["action"].unsqueeze(-1))
    assert 70 < (chosen == 1).sum() < 130


def test_a_policy_that_overlooks_a_mask_under_another_key_is_refused():
    env = TransformedEnv(GymEnv(Strict(key="legal")), ActionMask(mask_key="legal"))
    told = StochasticActor(MLP(2, 5), env.action_spec, action_mask_key="legal")
    assert next(iter(Collector(env, told, frames_per_batch=40))).shape == (40,)
    with pytest.raises(ValueError, match=r"action_mask_key=.legal."):
        Collector(env, StochasticActor(MLP(2, 5), env.action_spec), frames_per_batch=4)


class InInfo(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(Strict())
        self.observation_space = self.env.observation_space["observation"]

    def reset(self, **options):
        entries, _ = self.env.reset(**options)
        return entries.pop("observation"), entries

    def step(self, action):
        entries, *outcome, _ = self.env.step(action)
        return entries.pop("observation"), *outcome, entries


@pytest.mark.parametrize("make", [InInfo, lambda: gymnasium.vector.SyncVectorEnv([InInfo] * 3)])
def test_a_mask_in_info_binds_even_the_step_that_finds_the_specs(make):
    for _ in range(20):
        env = GymEnv(make(), info_keys=["action_mask"])
        assert env.rollout(9, break_when_any_done=False).shape[-1] == 9


def test_an_undeclared_mask_can_be_dropped():
    env = TransformedEnv(GymEnv(Strict()), Exclude("action_mask"))
    assert "action_mask" not in env.reset()


def test_a_recipe_does_not_normalise_a_mask_of_floats(tmp_path, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Strict-v0", lambda: Strict(np.float32))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    config = ppo.defaults(
        spec.id, frames=64, steps=8, num_envs=8, epochs=1, eval_episodes=2, compile=False
    )
    config.out = str(tmp_path / "run")
    assert ppo.train(config)["eval_return"] == 4
