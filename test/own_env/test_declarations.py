"""An rlkit env is native only if it says so, and its checkpoint holds its changed settings."""

import pytest
import torch

from rlkit.collectors import Collector
from rlkit.envs import EnvBase, PendulumEnv, check_env_specs
from rlkit.specs import Categorical, Unbounded
from rlkit.testing import assert_same
from rlkit.training import load, save


class Walk(EnvBase):
    def __init__(self):
        super().__init__(Unbounded(1), Categorical(2))
        self.register_state("x", Unbounded(1))
        self.goal = torch.tensor([9.0])

    def _reset(self, mask):
        self.x = torch.zeros(1)
        return {"observation": self.x}

    def _step(self, td):
        self.x = self.x + 1
        return {"observation": self.x, "reward": self.pay(), "terminated": self.x >= self.goal}

    def pay(self):
        return self.goal - self.x


class NativeWalk(Walk):
    native = True


class Coin(NativeWalk):
    """It overrides a hook, so its parent's declaration does not hold for it."""

    def __init__(self):
        super().__init__()
        self.taken = set()

    def _reset(self, mask):
        self.taken.clear()
        return super()._reset(mask)

    def pay(self):
        new = self.x.item() >= 3 and not self.taken
        self.taken.update([3] * new)
        return torch.tensor([float(new)])


def stay(td):
    return td.set("action", torch.tensor(0))


def resumed(make, change=lambda env: None):
    first, second = (Collector(make(), frames_per_batch=4) for _ in range(2))
    next(iter(first))
    change(first.env)
    save("checkpoint", collector=first)
    load("checkpoint", collector=second)
    return first, second


def test_an_undeclared_env_is_reset_only_when_it_ends():
    assert Coin().rollout(6)["next", "reward"].flatten().tolist() == [0, 0, 1, 0, 0, 0]


@pytest.mark.filterwarnings("error")
def test_compiling_names_the_missing_declaration():
    with pytest.warns(UserWarning, match="`native = True` is missing from Walk"):
        undeclared = Collector(Walk(), stay, frames_per_batch=12, compile="strict")
    declared = Collector(NativeWalk(), stay, frames_per_batch=12, compile="strict")
    assert_same(next(iter(undeclared)), next(iter(declared)))
    assert [each._graphs["whole_step"].compiled for each in (undeclared, declared)] == [False, True]


@pytest.mark.filterwarnings("error")
def test_registered_state_is_saved_without_the_declaration():
    assert_same(*(next(iter(each)) for each in resumed(Walk)))


def test_what_a_checkpoint_cannot_hold_ends_the_episodes():
    _, second = resumed(Coin)
    assert second.env.x == 4
    with pytest.warns(UserWarning, match="new episodes.*Coin keeps taken outside register_state"):
        assert next(iter(second))["is_init"][0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("make", "change"),
    [
        (PendulumEnv, lambda env: setattr(env, "g", 2.0)),
        (PendulumEnv, lambda env: setattr(env, "mass", 3.0)),
        (PendulumEnv, lambda env: setattr(env, "max_episode_steps", 6)),
        (NativeWalk, lambda env: env.goal.fill_(6)),
    ],
)
def test_a_native_tasks_changed_settings_are_in_its_checkpoint(make, change):
    assert_same(*(next(iter(each)) for each in resumed(make, change)))


def test_settings_that_were_not_changed_stay_those_of_the_new_env():
    saved, other = PendulumEnv().state_dict(), PendulumEnv(g=1.0)
    other.mass = 5.0
    other.load_state_dict(saved)
    assert (other.g, other.mass) == (1.0, 1.0)


def test_a_false_declaration_is_found():
    class Counting(NativeWalk):
        def pay(self):
            self.calls = getattr(self, "calls", 0) + 1
            return self.x

    with pytest.raises(ValueError, match="declared native, but its steps or resets change calls"):
        check_env_specs(Counting())
