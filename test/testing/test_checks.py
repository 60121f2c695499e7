"""The checks must fail on faults that are planted for them."""

import pytest
import torch

from rlkit.envs import Transform
from rlkit.specs import Composite, Unbounded
from rlkit.testing import CountingEnv, check_containers, check_rollout, check_transform


@pytest.mark.parametrize(
    ("key", "step", "message"),
    [
        (("team", "x"), 1, "not what the step before left"),
        (("is_init",), 3, "does not follow"),
        (("next", "truncated"), 0, "not the other two flags"),
        (("next", "team", "truncated"), 1, "not the other two flags|changed after"),
        (("team", "active"), 0, "is wrong"),
    ],
)
def test_a_damaged_rollout_is_caught(key, step, message):
    spec = Composite(team=Composite(x=Unbounded((2, 1)), shape=(2,)))
    env = CountingEnv(3, observation_spec=spec, done_groups=["team"])
    data = env.rollout(6, break_when_any_done=False)
    check_rollout(env, data)
    with pytest.raises(AssertionError, match='only one side has "stray"'):
        check_rollout(env, data.clone().set("stray", torch.zeros(6)))
    data[key][step] = data[key][step] == 0
    with pytest.raises(AssertionError, match=message):
        check_rollout(env, data)


def test_an_env_that_ignores_its_seed_is_caught():
    class Unseeded(CountingEnv):
        def _reset(self, mask):
            return super()._reset(mask) | {("observation",): torch.rand(1)}

    with pytest.raises(AssertionError, match='alone and in SerialEnv: "observation" differs'):
        check_containers(Unseeded, parallel=False)


def test_a_transform_that_ignores_partial_resets_is_caught():
    class Clock(Transform):
        native = False

        def on_reset(self, td, mask):
            self.steps = 0
            return td

        def on_step(self, next_td):
            self.steps += 1
            return next_td.set("reward", next_td["reward"] + self.steps)

    with pytest.raises(AssertionError, match="differs"):
        check_transform(Clock)


class Doubles(Transform):
    trusted = True

    def on_step(self, td):
        td["reward"].mul_(2)
        return td


class OnlySteps(Transform):
    trusted = True

    def on_step(self, td):
        return td.set("observation", td["observation"] + 1)


@pytest.mark.parametrize(("kind", "message"), [(Doubles, "in place"), (OnlySteps, "At inference")])
def test_a_transform_that_does_not_deserve_its_trust_is_caught(kind, message):
    with pytest.raises(AssertionError, match=message):
        check_transform(kind)
    check_transform(type("Modest", (kind,), {"trusted": False, "on_step": kind.on_step}))
