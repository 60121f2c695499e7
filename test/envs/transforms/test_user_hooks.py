"""A user's hooks mean the same on every backend, at any nesting, and at inference."""

from functools import partial

import pytest
import torch

from rlkit.collectors import Collector
from rlkit.envs import (
    FrameSkip,
    GymEnv,
    ObservationNorm,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
    check_env_specs,
)
from rlkit.specs import Unbounded
from rlkit.testing import CountingEnv, CountingGymEnv

raw = partial(CountingEnv, 9, start=1, echo=True, action_spec=Unbounded(1))


def copy_observation(td):
    return td.set("action", td["observation"].clone())


def inference(env):
    return Collector(env, copy_observation, frames_per_batch=2).inference_policy()


class Age(Transform):
    def on_reset(self, td, mask):
        self.age = 0
        return td

    def on_step(self, td):
        self.age += 1
        return td.set("truncated", torch.full_like(td["truncated"], self.age >= 2))


@pytest.mark.parametrize("make", [partial(CountingEnv, 4), lambda: GymEnv(CountingGymEnv(4))])
def test_plain_state_works_on_a_native_env_too(make):
    env = TransformedEnv(make(), Age())
    assert env.rollout(6, None, False)["next", "done"].flatten().tolist() == [False, True] * 3


def test_a_transform_that_keeps_a_native_env_out_of_the_graph_is_named(recwarn):
    check_env_specs(TransformedEnv(GymEnv(CountingGymEnv(4)), Age()))
    assert not recwarn
    with pytest.warns(UserWarning, match="`native = True` is missing from Age"):
        check_env_specs(TransformedEnv(CountingEnv(4), Age()))


class Residual(Transform):
    def on_action(self, td):
        return td.set("action", td["action"] + td["observation"])


@pytest.mark.parametrize(
    "make",
    [
        lambda *after: TransformedEnv(raw(), Residual(), *after),
        lambda *after: TransformedEnv(TransformedEnv(raw(), Residual()), *after),
        lambda *after: TransformedEnv(
            SerialEnv(2, lambda: TransformedEnv(raw(), Residual())), *after
        ),
    ],
)
def test_on_action_sees_the_observations_at_its_own_place(make):
    env = make(ObservationNorm(0, 10), FrameSkip(1))
    expected = pytest.approx([2.1, 3.2, 4.3])
    assert env.rollout(3, copy_observation)["next", "reward"].flatten().tolist()[:3] == expected
    assert raw().rollout(3, inference(env))["next", "reward"].flatten().tolist() == expected


def test_an_env_that_is_split_at_on_action_resumes():
    env, other = (TransformedEnv(raw(), Residual(), ObservationNorm(0, 10)) for _ in range(2))
    td = env.rollout(2, copy_observation)[-1].exclude("next")
    other.load_state_dict(env.state_dict())
    assert other.step(td)["next", "reward"].item() == pytest.approx(4.2)


class Halve(Transform):
    def on_step(self, td):
        return td.set("observation", td["observation"] / 2)


def test_a_hook_for_steps_alone_applies_at_inference_too():
    policy = inference(TransformedEnv(raw(), Halve()))
    assert raw().rollout(3, policy)["action"].flatten().tolist() == [1, 1, 1.5]


@pytest.mark.parametrize(("kind", "message"), [(Halve, "no on_reset"), (Residual, "on_action")])
def test_hooks_that_cannot_redo_a_sample_refuse_it(kind, message):
    with pytest.raises(ValueError, match=message):
        kind()(raw().rollout(3))


def test_observations_made_from_rewards_are_withheld_at_inference():
    class Leak(Transform):
        def on_step(self, td):
            return td.set("observation", td["reward"])

    env = TransformedEnv(raw(), Leak())
    with pytest.raises(KeyError, match='makes "observation" from rewards'):
        raw().rollout(2, inference(env))
    blind = Collector(env, lambda td: td.set("action", torch.ones(1)), frames_per_batch=2)
    assert raw().rollout(2, blind.inference_policy())["action"].tolist() == [[1], [1]]


def test_members_with_unlike_transforms_give_no_inference_policy():
    members = [lambda s=s: TransformedEnv(raw(), ObservationNorm(0, s)) for s in (1, 10)]
    with pytest.raises(ValueError, match="different transforms"):
        inference(SerialEnv(2, members))


class Peek(Transform):
    """Notes the reward tensors that it is given."""

    trusted = True

    def __init__(self):
        super().__init__()
        self.seen = []

    def on_step(self, td):
        self.seen.append(td["reward"])
        return td


class Heir(Peek):
    def on_step(self, td):
        return super().on_step(td)


@pytest.mark.parametrize(("kind", "copied"), [(Peek, False), (Heir, True)])
def test_only_a_hook_that_is_declared_trusted_is_spared_the_copy(kind, copied):
    first, second = Peek(), kind()
    TransformedEnv(raw(), first, second).rollout(1)
    assert (first.seen[0] is not second.seen[0]) == copied
    assert first.seen[0].equal(second.seen[0])


def test_a_trusted_hook_is_held_to_its_specs_on_the_first_step():
    class Careless(Transform):
        trusted = True

        def on_step(self, td):
            return td.set("reward", td["reward"].double())

    with pytest.raises(ValueError, match=r'"reward" from the transforms.* has dtype'):
        TransformedEnv(raw(), Careless()).rollout(1)


def test_a_hook_from_a_mixin_inherits_no_declaration():
    class InPlace:
        def on_reset(self, td, mask):
            td["observation"].mul_(0)
            return super().on_reset(td, mask)

    class Mixed(InPlace, StepCounter):
        pass

    assert (StepCounter.native, Mixed.native) == (True, None)
    env = TransformedEnv(inner := TransformedEnv(raw()), Mixed())
    assert env.reset()["observation"] == 0
    assert inner.reset(torch.tensor(False))["observation"] == 1
