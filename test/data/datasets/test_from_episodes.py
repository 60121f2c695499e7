"""Episodes in the forms that people hold them in."""

import numpy as np
import pytest
import torch

from rlkit.data import from_episodes
from rlkit.envs import GymEnv

from .four_episodes import (
    assert_same,
    edit,
    episodes,
    marks,
    transitions,
    wide,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

streamed = pytest.mark.usefixtures("_streamed")


EPISODES = {
    "arrays": lambda e: e,
    "lists": lambda e: {name: values.tolist() for name, values in e.items()},
    "tuples of tensors": lambda e: {name: torch.tensor(v).unbind() for name, v in e.items()},
    "one flag": lambda e: edit(e, ["terminations", "truncations"], terminal=e["terminations"][-1]),
    "pairs": lambda e: edit(e, observations=e["observations"][:-1], obs2=e["observations"][1:]),
    "infos": lambda e: edit(e, infos=[{"a": object()}, {}, None], seed=None, source="lab"),
}


@streamed
@pytest.mark.parametrize("variant", EPISODES)
def test_episodes_in_any_form_give_the_same_transitions(variant):
    assert_same(from_episodes(map(EPISODES[variant], episodes())), transitions())


def test_an_episode_without_flags_is_truncated_and_owns_its_memory():
    observations = np.arange(4, dtype=np.float32)
    data = from_episodes([{"obs": observations, "acts": [0, 1, 0], "rews": [1] * 3, "source": 4}])
    observations[:] = 9
    pairs = torch.cat([data["observation"], data["next", "observation"]], 1)
    assert pairs.tolist() == [[0, 1], [1, 2], [2, 3]]
    assert data["next", "truncated"][:, 0].tolist() == [False, False, True]
    assert not data["next", "terminated"].any()
    assert (data["action"].tolist(), data["source"].tolist()) == ([0, 1, 0], [4, 4, 4])


def test_a_time_limit_that_episodes_call_terminal_can_be_corrected():
    data = from_episodes(
        [edit(e, ["terminations", "truncations"], terminal=True) for e in episodes()],
        max_episode_steps=4,
    )
    assert data["next", "truncated"][:, 0].nonzero().tolist() == [[6]]


def test_rollouts_and_lists_of_dicts_are_episodes():
    rollout = GymEnv("CartPole-v1").rollout(100)
    assert_same(from_episodes([rollout]).exclude("episode"), rollout)
    steps = [{"x": [step, 0.0], "held": step % 2} for step in range(3)]
    data = from_episodes([{"obs": steps, "actions": [0, 1], "rewards": [0, 0]}])
    assert data["next", "x"].tolist() == [[1, 0], [2, 0]]
    assert data["held"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("Episode 1 has nan in 'rewards' at row 2", {"rewards": [0, 0, np.nan, 0]}),
        ("Episode 1 has 4 rows of 'actions', but 3 of 'rewards'", {"rewards": [0] * 3}),
        ("Episode 1 has 6 rows of 'observations'", {"observations": wide(range(6))}),
        ("Episode 1 has 4 steps, but .* at row 1", {"terminations": marks([1], 4)}),
        ('Episode 1 has "action" of shape', {"actions": wide(range(4))}),
        ("Episode 1 has 'actions' whose steps differ", {"actions": [[0], [0], [0], [0, 1]]}),
        ('Episode 1 differs .* "cost"', {"costs": [0] * 4}),
    ],
)
def test_a_faulty_episode_is_named(message, change):
    given = list(episodes())
    given[1] |= change
    with pytest.raises(ValueError, match=message):
        from_episodes(given)


def test_what_is_not_episodes_is_refused():
    with pytest.raises(TypeError, match=r"as \[episode\]"):
        from_episodes(next(episodes()))
    with pytest.raises(TypeError, match="Episode 0 is a tuple"):
        from_episodes([([0, 1], [0], [0])])
    with pytest.raises(ValueError, match="no transitions"):
        from_episodes([])
