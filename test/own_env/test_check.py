"""`rlkit check` names what is wrong with an env, and passes a sound one."""

import random
import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rlkit.cli import main

from ..recipes.goal_envs import Rover


class Sound(gymnasium.Env):
    observation_space, action_space = spaces.Box(-99, 99, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.normal(size=1), 0
        return self.x, {}

    def step(self, action):
        self.x, self.time = self.x + action + self.push(), self.time + 1
        return self.x, -abs(self.x), False, self.time == 7, {"is_success": True}

    def push(self):
        return 0

    def state_dict(self):
        return {"x": self.x, "time": self.time}

    def load_state_dict(self, state):
        vars(self).update(state)


def changed(**step):
    def run(self, action):
        names = "observation", "reward", "terminated", "truncated", "info"
        return tuple((dict(zip(names, Sound.step(self, action), strict=True)) | step).values())

    return type("Changed", (Sound,), {"step": run})


class Blind(Sound):
    def reset(self, **options):
        return 0 * super().reset(**options)[0], {}

    step = changed(observation=[0]).step


class Deaf(Sound):
    def step(self, action):
        return super().step(0)


class Shared(Sound):
    log = []  # noqa: RUF012

    def reset(self, **options):
        self.log.clear()
        return super().reset(**options)

    def push(self):
        self.log.append(0)
        return len(self.log)


class Forgetful(Sound):
    def state_dict(self):
        return {**super().state_dict(), "time": 0}


class Timeless(Sound):
    def state_dict(self):
        return {"x": self.x}


class Unsafe(gymnasium.Env):
    replay_safe = True
    observation_space, action_space = Sound.observation_space, Sound.action_space
    step = Sound.step

    def reset(self, *, seed=None, options=None):
        self.x, self.time = np.zeros(1), 0
        return self.x, {}

    def push(self):
        return random.random()


class Reseeded(Sound):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=42)


def timed(make):
    return lambda: gymnasium.wrappers.TimeAwareObservation(gymnasium.wrappers.TimeLimit(make(), 9))


class Finite(Sound):
    def step(self, action):
        observation, reward, _, over, info = super().step(action)
        return observation, reward, over, False, info


def pushed(draw):
    return type("Pushed", (Sound,), {"push": lambda self: draw()})


CASES = {
    "sound": (Sound, 0, "It has is_success, which is scored"),
    "resumable": (Sound, 0, "Goes on exactly"),
    "endless": (changed(truncated=False), 1, "No episode ended"),
    "unpaid": (changed(reward=0), 1, "Every reward was 0"),
    "goals": (Rover, 0, "with --her"),
    "blind": (Blind, 1, "The observation never changed"),
    "deaf": (Deaf, 1, "Other actions gave the same"),
    "shared": (Shared, 1, "Stepping a second env changed the first"),
    "forgetful": (Forgetful, 1, "leaves something out"),
    "timeless": (Timeless, 1, "That was after a load"),
    "unsafe": (Unsafe, 1, "It is declared replay_safe, but"),
    "normalised": (lambda: gymnasium.wrappers.NormalizeObservation(Sound()), 1, "Take it out"),
    "diverging": (changed(reward=np.nan), 1, "not finite: it holds nan in env 0 at step 1"),
    "outside": (pushed(lambda: 50), 0, "which is outside its space"),
    "unseeded": (pushed(random.SystemRandom().random), 0, "--seed will not repeat a run"),
    "reseeded": (Reseeded, 0, "Other seeds gave the same"),
    "hidden end": (Finite, 0, "report it as truncated"),
    "shown end": (timed(Sound), 0, "report it as terminated"),
    "global": (pushed(random.random), 0, "It draws from a global generator"),
}


@pytest.mark.parametrize("name", CASES)
def test_it_says_what_it_finds(name, monkeypatch, capsys):
    make, status, expected = CASES[name]
    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(make=make))
    assert main(["check", "mine:make", "--steps", "100"]) == status
    assert expected in " ".join(" ".join(capsys.readouterr()).split())


@pytest.mark.parametrize(
    "env", ["own_envs:Workshop", "CartPole-v1", "Navigation-v0", "mpe2/simple_spread_v4"]
)
def test_a_sound_env_of_any_kind_passes(env, capsys):
    pytest.importorskip("mpe2" if "mpe2" in env else "torch")
    assert main(["check", env, "--steps", "60"]) == 0
    assert "PROBLEM" not in capsys.readouterr().out


@pytest.mark.parametrize("make", [Sound, timed(Finite)])
def test_a_random_env_that_ends_as_it_should_gets_no_note_on_either(make, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(make=make))
    assert main(["check", "mine:make", "--steps", "100"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "report it as" not in printed
    assert "Other seeds" not in printed


def test_state_that_a_reset_creates_resumes_exactly(train):
    settings = {"anneal_lr": False, "frames": 128}
    whole = train("ppo", Sound, **settings)
    train("ppo", Sound, **settings | {"frames": 64, "out": "cut"})
    resumed = train("ppo", Sound, **settings, out="cut", resume=True)
    assert resumed["eval_return"] == whole["eval_return"]


def test_a_run_that_fails_at_once_leaves_its_folder_free(train):
    with pytest.raises(ValueError, match="not finite"):
        train("ppo", changed(reward=np.nan), out="run")
    assert train("ppo", Sound, out="run")["frames"] == 64


def test_a_misspelt_metric_is_named_after_one_episode(train):
    with pytest.warns(UserWarning, match=r"had \['sucess'\] in its info.*had \['is_success'\]"):
        train("ppo", Sound, info_metrics=("sucess",))
