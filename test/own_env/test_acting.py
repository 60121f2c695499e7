"""`predict` and an exported policy take and give the env's own values, as `evaluate` acts."""

import json
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlkit.data import save_dataset
from rlkit.envs import GymEnv
from rlkit.recipes import load_policy
from rlkit.training import export_policy

CHOICE = spaces.Discrete(3, start=-1)
ACTIONS = {
    "choice": CHOICE,
    "amounts": spaces.Box(0.1, 0.7, (2,), np.float64),
    "nested": spaces.Dict(
        gear=spaces.MultiDiscrete([2, 3], np.int32, start=[5, -1]),
        rest=spaces.Tuple([spaces.Box(0, 90, (1,), np.int16), spaces.MultiBinary(2)]),
    ),
}


class Recorder(gymnasium.Env):
    """It remembers the observations and the actions of each episode."""

    episodes = ()

    def __init__(self, action):
        self.action_space = ACTIONS[action]
        self.observation_space = spaces.Dict(
            hour=spaces.Discrete(4, start=20),
            done=spaces.Box(0, 1000, (), np.int64),
            gauges=spaces.Tuple([spaces.Box(-50, 50, (2,), np.float64), spaces.MultiBinary(2)]),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(999)))
        self.steps, self.seen = [], self.observation_space.sample()
        return self.seen, {}

    def step(self, action):
        self.steps.append((self.seen, action))
        self.seen = self.observation_space.sample()
        if ended := len(self.steps) == 5:
            Recorder.episodes += (self.steps,)
        return self.seen, self.np_random.normal(), ended, False, {}


@pytest.mark.parametrize(
    ("algorithm", "action", "changes"),
    [
        ("ppo", "nested", {"recurrent": "lstm", "frame_stack": 2}),
        ("ppo", "choice", {}),
        ("dqn", "choice", {"frame_stack": 3}),
        ("td3", "amounts", {"noise": "ou"}),
        ("bc", "choice", {}),
        ("iql", "amounts", {"frame_stack": 2}),
    ],
    ids=str,
)
def test_predict_repeats_the_actions_of_an_evaluation(algorithm, action, changes, train):
    if algorithm in ("bc", "iql"):
        save_dataset(GymEnv(Recorder(action)).rollout(20, break_when_any_done=False), "data")
        changes = {**changes, "dataset": "data"}
    summary = train(algorithm, partial(Recorder, action), lr=0.1, **changes)
    policy, space = load_policy(summary["out"])[0], ACTIONS[action]
    for episode in Recorder.episodes[-2:]:
        policy.reset()
        for observation, taken in episode:
            predicted = policy.predict(observation)
            assert space.contains(predicted)
            flat = (spaces.flatten(space, each) for each in (predicted, taken))
            np.testing.assert_allclose(*flat, atol=1e-5)


def test_an_exported_policy_takes_and_gives_the_envs_own_values(train):
    policy = load_policy(train("ppo", partial(Recorder, "choice"), lr=0.1)["out"])[0]
    description = export_policy(policy, "policy.pt2")
    assert "start" not in json.dumps(description)
    exported = torch.export.load("policy.pt2").module()
    for seen, taken in Recorder.episodes[-1]:
        values = {"observed_done": seen["done"], "hour": seen["hour"]}
        values["gauges_0"], values["gauges_1"] = seen["gauges"]
        ports = ((port, values[port["name"]]) for port in description["inputs"])
        given = {p["name"]: torch.tensor(v).to(getattr(torch, p["dtype"]))[None] for p, v in ports}
        assert exported(**given)["action"].item() == taken


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hour": None}, 'needs "hour"'),
        ({"hour": 3}, "outside Categorical.* holds 3"),
        ({"done": [1, 2]}, r"has shape \(2,\)"),
        ({"gauges": ([np.nan, 0], [0, 0])}, "not finite"),
    ],
)
def test_an_observation_that_does_not_fit_is_refused(change, message, train):
    policy = load_policy(train("a2c", partial(Recorder, "choice"))["out"])[0]
    with pytest.raises((KeyError, ValueError), match=message):
        policy.predict(Recorder("choice").reset()[0] | change)
