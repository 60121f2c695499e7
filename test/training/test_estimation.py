"""`estimate_return` against values that dynamic programming gives."""

import numpy as np
import pytest
import torch

from rlkit.data import from_episodes
from rlkit.training import estimate_return
from rlkit.training.estimation import values
from rlkit.training.estimation.estimate import report

RNG = np.random.default_rng(0)
MOVES, PAY = RNG.dirichlet(np.ones(4), (4, 2)), RNG.uniform(0, 1, (4, 2))
ENDS = np.array([0.05, 0.3])  # The chance that each action ends an episode.
BEST = PAY.argmax(1)
QUICK = {"updates": 100, "compile": False}


def logged(episodes, limit=None, ends=(0, 0), terminated=False):
    """Episodes of random actions in the table's task."""
    rng = np.random.default_rng(1)
    for _ in range(episodes):
        states, actions, ended = [0], [], False
        while not ended and len(actions) != limit:
            actions.append(rng.integers(2))
            states.append(rng.choice(4, p=MOVES[states[-1], actions[-1]]))
            ended = rng.random() < ends[actions[-1]]
        rewards = PAY[states[:-1], actions]
        yield {
            "obs": states, "actions": actions, "rewards": rewards, "terminated": ended or terminated
        }  # fmt: skip


def exact(choices, gamma, steps, ends=(0, 0)):
    value, states = np.zeros(4), np.arange(4)
    for _ in range(steps):
        going = 1 - np.asarray(ends)[choices]
        value = PAY[states, choices] + gamma * going * (MOVES[states, choices] @ value)
    return value[0]


def table(choices):
    return lambda td: td.set("action", torch.as_tensor(choices)[td["observation"]])


@pytest.mark.parametrize(
    ("log", "gamma", "steps"),
    [
        ({"limit": 6}, 0.99, 6),
        ({"limit": 6, "terminated": True}, 1.0, 6),
        ({"ends": ENDS}, 0.9, 500),
        pytest.param({"limit": 2}, 0.0, 1, marks=pytest.mark.slow),
        ({"ends": ENDS, "limit": 6}, 0.99, 6),
    ],
    ids=["cut", "ended by the clock", "ended by chance", "a bandit", "both"],
)
def test_a_tabular_value_is_matched_over_the_logs_horizon(log, gamma, steps):
    episodes = list(logged(1200, **log))
    found = estimate_return(table(BEST), from_episodes(episodes), gamma=gamma, **QUICK)
    expected = exact(BEST, gamma, steps, log.get("ends", (0, 0)))
    assert found["estimated_return"] == pytest.approx(expected, rel=0.04)
    assert found["estimated_return_low"] < expected < found["estimated_return_high"]
    returns = [np.polyval(each["rewards"][::-1], gamma) for each in episodes]
    assert found["logged_return"] == pytest.approx(np.mean(returns))
    assert found["action_distance"] == pytest.approx(0.5, abs=0.03)
    assert "likely better than the log" in report(found)


@pytest.mark.parametrize("terminated", [True, False])
def test_pay_on_a_last_row_that_has_no_next_observation_counts(terminated):
    episodes = list(logged(300, limit=4))
    for each in episodes:
        each |= {"obs": each["obs"][:-1], "rewards": [1, 0, 0, 8.0]}
        each |= {"terminated": terminated, "truncated": not terminated}
    found = estimate_return(table(BEST), from_episodes(episodes), gamma=0.5, **QUICK)
    assert found["logged_return"] == 2
    assert found["estimated_return"] == pytest.approx(2, abs=0.05)


def test_a_policy_with_a_memory_is_judged_with_it():
    def first_step_only(td):
        td["next", "seen"] = torch.ones(len(td), 1)
        return td.set("action", td.get("seen", torch.zeros(len(td), 1))[:, 0].long())

    found = estimate_return(first_step_only, from_episodes(logged(1000, 4)), gamma=1, **QUICK)
    later = np.zeros(4)
    for _ in range(3):
        later = PAY[:, 1] + MOVES[:, 1] @ later
    assert found["estimated_return"] == pytest.approx(PAY[0, 0] + MOVES[0, 0] @ later, rel=0.04)


def controlled(episodes=40, seen=(1, 0), acted=(1, 0), paid=(1, 0)):
    """A controller that follows its observation closely, in units given as (factor, offset)."""
    rng = np.random.default_rng(0)
    states = rng.normal(size=(episodes, 11, 1))
    actions = states[:, :-1] + 0.1 * rng.normal(size=(episodes, 10, 1))
    columns = map(np.polyval, (seen, acted, paid), (states, actions, -(actions[..., 0] ** 2)))
    names = "obs", "actions", "rewards"
    return from_episodes(dict(zip(names, each, strict=True)) for each in zip(*columns, strict=True))


def following(gain=1.0, seen=(1, 0), acted=(1, 0)):
    def policy(td):
        state = (td["observation"] - seen[1]) / seen[0]
        return td.set("action", gain * state * acted[0] + acted[1])

    return policy


def test_units_change_nothing_but_the_unit_of_the_returns():
    units, few = {"seen": (1e-4, 1e-3), "acted": (500, 1500)}, {"updates": 20, "compile": False}
    plain = estimate_return(following(), controlled(), gamma=1, **few)
    other = estimate_return(
        following(**units), controlled(**units, paid=(1e3, 7e3)), gamma=1, **few
    )
    for name, value in plain.items():
        expected = 1e3 * value + 7e4 if "return" in name else value
        assert other[name] == pytest.approx(expected, rel=2e-3)


def test_a_policy_that_leaves_the_data_is_not_trusted():
    near, far = (estimate_return(following(gain), controlled(), **QUICK) for gain in (1, -1))
    assert near["action_distance"] == pytest.approx(0.1, abs=0.02)
    assert (near["estimate_trusted"], "cannot be trusted" in report(near)) == (True, False)
    # Its actions are in the log's range, but not in the states where it takes them.
    assert far["action_distance"] == pytest.approx(2, abs=0.1)
    assert not far["estimate_trusted"]
    assert "cannot be trusted. The policy leaves the data" in report(far)


@pytest.mark.parametrize("episodes", [1, 3])
def test_few_episodes_give_numbers_and_a_doubt(episodes):
    found = estimate_return(following(), controlled(episodes), updates=5, compile=False)
    assert f"the log has {episodes}" in found["estimate_doubts"][-1]
    assert -100 < found["estimated_return_low"] < found["estimated_return_high"] < 100


def test_a_fit_that_diverges_says_so(monkeypatch):
    monkeypatch.setattr(values, "_LR", 30.0)
    found = estimate_return(following(), controlled(), updates=5, compile=False)
    assert "diverged" in report(found)
    assert not found["estimate_trusted"]


def test_each_critic_is_fitted_to_whole_episodes_that_the_other_lacks(monkeypatch):
    fit, fitted = values._fit, []
    monkeypatch.setattr(values, "_fit", lambda data, *rest: fitted.append(data) or fit(data, *rest))
    before = torch.get_rng_state()
    estimate_return(following(), controlled(), updates=1, compile=False)
    assert torch.get_rng_state().equal(before)
    for half in fitted:
        assert half["next", "done"].flatten().tolist() == ([False] * 9 + [True]) * 20
    one, other = ({*half["state"][:, 0].tolist()} for half in fitted)
    assert not one & other


@pytest.mark.parametrize(
    ("policy", "change", "message"),
    [
        (following(), lambda data: data.reshape(4, -1), "needs a flat dataset"),
        (following(), lambda data: data.exclude("action"), "needs a flat dataset"),
        (lambda td: td, lambda data: data, 'must write "action"'),
        (lambda td: td.set("action", torch.zeros(len(td), 2)), lambda data: data, r"shape \(2,\)"),
    ],
)
def test_what_cannot_be_judged_is_refused(policy, change, message):
    with pytest.raises((ValueError, KeyError), match=message):
        estimate_return(policy, change(controlled()))
